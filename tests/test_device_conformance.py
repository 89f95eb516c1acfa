"""The conformance suite on device arrays: over NCCL, with and without checks, and staged."""

import pytest

from aiocoll.testing import conformance
from aiocoll.testing.conformance import *  # noqa: F403

pytestmark = pytest.mark.gpu
# These have no arrays.
del test_objects, test_each_source_keeps_its_order, test_a_timeout_names_the_absent_rank  # noqa: F821


@pytest.fixture
def place(cupy):
    return cupy.asarray


@pytest.fixture(params=["nccl", "unchecked", "staged"])
def world_options(request, cupy):
    if request.param == "unchecked" and request.function in (
        conformance.test_a_disagreement_changes_nothing,
        conformance.test_subgroups_do_not_mix,
    ):
        pytest.skip("with check=False, agreement and order are up to the caller")
    if request.param == "staged":
        return {"transport": "shm"}
    return {"transport": "nccl", "check": request.param == "nccl"}
