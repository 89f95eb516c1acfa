import pytest
from faults.drive import drive


def test_survivors_get_the_right_answer_or_an_error():
    counts = drive(100)
    assert all(counts[kind] for kind in ("kill", "stop", "delay", "cancel", "PeerFailedError"))


@pytest.mark.mpi
def test_the_same_between_hosts():
    counts = drive(20, over_mpi=True)
    assert counts["stop"] and counts["delay"]
