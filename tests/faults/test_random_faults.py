import pytest
from faults.drive import drive


@pytest.mark.parametrize("faults", [40, pytest.param(200, marks=pytest.mark.thorough)])
def test_survivors_get_the_right_answer_or_an_error(faults):
    counts = drive(faults)
    assert all(counts[kind] for kind in ("kill", "stop", "delay", "cancel", "PeerFailedError"))


@pytest.mark.parametrize("faults", [20, pytest.param(300, marks=pytest.mark.thorough)])
def test_the_same_around_device_operations(faults):
    counts = drive(faults, on_device=True)
    assert all(counts[kind] for kind in ("kill", "stop", "PeerFailedError"))


@pytest.mark.mpi
@pytest.mark.openmpi_will_do  # Only there do survivors outlive a kill.
def test_the_same_between_hosts():
    counts = drive(20, over_mpi=True)
    if not (counts["stop"] and counts["delay"]):  # Timing decides which faults get to strike.
        counts += drive(40, seed=100, over_mpi=True)
    assert counts["stop"] and counts["delay"]
