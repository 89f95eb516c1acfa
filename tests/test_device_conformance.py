"""The conformance suite on device arrays: over NCCL, with and without checks, and staged."""

import pytest

from aiocoll.testing.conformance import *  # noqa: F403

pytestmark = pytest.mark.gpu
# Without checks, only unnamed collectives change, and agreement and order are up to the caller.
UNCHECKED = ("test_reductions", "test_moves", "test_uneven_arrays", "test_an_abort")
OPTIONS = {
    "nccl": {"transport": "nccl"},
    "unchecked": {"transport": "nccl", "check": False},
    "staged": {"transport": "shm"},
}


def pytest_generate_tests(metafunc):
    modes = list(OPTIONS) if "place" in metafunc.fixturenames else ["nccl"]
    if not metafunc.function.__name__.startswith(UNCHECKED):
        modes = [mode for mode in modes if mode != "unchecked"]
    metafunc.parametrize("world_options", modes, indirect=True)


@pytest.fixture
def place(cupy):
    return cupy.asarray


@pytest.fixture
def world_options(request, cupy):
    return OPTIONS[request.param]
