"""All that graph, parallel, torch and testing may use beyond the public names.

It is private too: it marks what those layers depend on, so that the rest is free to change.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from types import CodeType
from typing import Any, cast

from aiocoll._arrays import Descriptor, describe, joined
from aiocoll._arrays.adapters import converter_to_kind_of, locate
from aiocoll._arrays.descriptor import at_address
from aiocoll._arrays.dtypes import name_of as name_of_dtype
from aiocoll._arrays.parts import one_per_rank, require_alike, split_rows
from aiocoll._arrays.torch_tensors import is_tensor
from aiocoll._core.native import (
    Work,
    all_settled,
    call_in_default_float_mode,
    can_reduce,
    future_of,
    parse_integer,
    skip_call_sites_in,
)
from aiocoll._cuda import seam
from aiocoll._cuda.arrays import device_of, empty_like
from aiocoll._cuda.choice import parse_device
from aiocoll._errors import CommandError, CommunicationError, name_ranks
from aiocoll._group.membership import new_context
from aiocoll._group.process_group import ProcessGroup
from aiocoll._launch.job import Job, RankExit
from aiocoll._launch.mpirun import find_mpirun
from aiocoll._optypes import OP_TYPES, Kind, OpType, OwnTag, check_keywords
from aiocoll._os import fork, memory_files, sockets
from aiocoll._os.threads import Housekeeper
from aiocoll._rendezvous.bootstrap import Deadline
from aiocoll._world import launchers, place, runtime, service, shutdown, trace
from aiocoll._world.init import restart_world_numbers
from aiocoll._world.meetings import hosts_at_store
from aiocoll._world.options import GroupOptions
from aiocoll._world.shutdown import close_all
from aiocoll.transports.mpi._library import abandoned_collectives as abandoned_mpi_collectives
from aiocoll.transports.mpi._library import world_size as mpi_world_size

SERVICE_FILE = service.__file__  # A stack with a frame from it is the service thread's.


def refusing(group: ProcessGroup, op_type: str) -> AbstractContextManager[None, None]:
    """A context for making a collective's arguments. An exception there refuses the call."""
    return group._refusing(op_type)


def refuse(
    group: ProcessGroup, op_type: str, error: BaseException, name: str | None = None
) -> None:
    """In place of a collective that this rank will not call. The peers' errors quote `error`."""
    with suppress(TypeError, ValueError, CommunicationError):  # The call had no turn to take.
        group._refuse(op_type, error, name=name)


def is_over(work: "Work[Any]") -> bool:
    """Unlike `is_completed`, it neither moves data nor copies a message."""
    return future_of(work).is_done


def follow(work: "Work[Any]", callback: Callable[[], object]) -> None:
    """Call back once it is over, well or not, on whichever thread finds it so."""
    future_of(work).follow(callback)


def set_site(work: "Work[Any]", code: CodeType, instruction: int) -> None:
    """Show this place as the line of its call."""
    future_of(work).set_site(code, instruction)


def subgroup(parent: ProcessGroup, context: int, members: Sequence[int]) -> ProcessGroup:
    """With no collective. Each member gives the same ranks of `parent`, and one `new_context()`."""
    return parent._subgroup(context, [parent._members[member] for member in members])


def name_group(group: ProcessGroup, name: str) -> None:
    """Errors, traces and `aiocoll status` show it after the group's number."""
    group._runtime.relabel(group, f"{group._label}:{name}")


def spans_hosts(world: ProcessGroup) -> bool:
    return len(world._neighbours) < world.size


def open_groups(world: ProcessGroup | None = None) -> list[ProcessGroup]:
    """Those of one world, or of the whole process."""
    groups = shutdown.open_groups() if world is None else world._runtime.groups()
    return cast(list[ProcessGroup], groups)


def abort(group: ProcessGroup, error: BaseException) -> None:
    """The peers' errors quote `error`."""
    group._abort_for(error)


def unfinished_calls(group: ProcessGroup) -> list[str]:
    """The oldest few, as text."""
    kinds = [Kind.COLLECTIVE, Kind.SEND, Kind.RECEIVE, Kind.MANUAL]
    return [f"{operation.call()} in {group._title}" for operation in group._unfinished(kinds)]


def hide_from_stream(world: ProcessGroup) -> None:
    """It will not be the default group of `aiocoll.stream`."""
    runtime.pass_over(world)
