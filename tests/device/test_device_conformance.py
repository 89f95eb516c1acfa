"""The conformance suite on device arrays: over NCCL, with and without checks, and staged."""

import pytest

from aiocoll.testing import conformance
from aiocoll.testing.conformance import *  # noqa: F403

pytestmark = pytest.mark.gpu
# Without checks, only unnamed collectives change, and agreement and order are up to the caller.
UNCHECKED = ("test_reductions", "test_moves", "test_uneven_arrays", "test_an_abort")
# These crowd the matching, which staging shares. test_device_messages.py shuffles staged calls.
CROWDS = ("test_names_match", "test_a_backlog")
OPTIONS = {
    "nccl": {"transport": "nccl"},
    "unchecked": {"transport": "nccl", "check": False},
    "nccl-beside-tcp": {"transport": "auto"},  # Its id and its order then travel over TCP.
    "staged": {"transport": "shm"},
}


def pytest_generate_tests(metafunc):
    name, modes = metafunc.function.__name__, ["nccl"]
    if name.startswith(UNCHECKED):
        modes.append("unchecked")
    if name in ("test_reductions", "test_moves"):
        modes.append("nccl-beside-tcp")
    if "place" in metafunc.fixturenames and not name.startswith(CROWDS):
        modes.append("staged")
    metafunc.parametrize("world_options", modes, indirect=True)


@pytest.fixture
def place(cupy):
    return cupy.asarray


@pytest.fixture
def world_options(request, cupy, monkeypatch):
    if request.param == "nccl-beside-tcp":
        monkeypatch.setenv("_AIOCOLL_TUNING", "ranks_per_host=1")
        return OPTIONS[request.param] | {"device": cupy.cuda.Device()}
    return OPTIONS[request.param]


@pytest.mark.ranks(3)  # Its thousand operations are slow here, and two ranks would show no more.
@pytest.mark.thorough
async def test_names_match_in_any_order(world, place):
    await conformance.test_names_match_in_any_order(world, place)
