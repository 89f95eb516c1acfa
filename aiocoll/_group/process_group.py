"""ProcessGroup: who is in a group, how groups are made from it, and how it ends."""

import functools
import itertools
import logging
import math
import secrets
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from aiocoll._arrays.dtypes import Array
from aiocoll._core.native import Work, parse_integer, parse_rank
from aiocoll._core.promises import Promise
from aiocoll._cuda import choice
from aiocoll._errors import CommunicationError, GroupClosedError, name_ranks
from aiocoll._faults import error_text
from aiocoll._group import shared
from aiocoll._group.objects import ObjectOperations
from aiocoll._group.uneven import UnevenOperations
from aiocoll._optypes import (
    RECEIVES,
    Call,
    CollectiveOptions,
    Presence,
    Request,
)
from aiocoll._plans.select import Topology, plan_for
from aiocoll._world import service, shutdown
from aiocoll._world.options import GroupOptions, Options
from aiocoll._world.runtime import Runtime

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

    from aiocoll._device.side import DeviceSide

_logger = logging.getLogger("aiocoll")
_WORLD_CONTEXT = 1
_GOODBYE_SECONDS = 1.0  # How long an abort keeps trying to tell a peer that is not reading.
# Between hosts a message costs more than one more round does.
_RADIX_ON_ONE_HOST, _RADIX_ACROSS_HOSTS = 8, 4


class ProcessGroup(ObjectOperations, UnevenOperations):
    """Ranks that communicate. Get one from `aiocoll.run`, `aiocoll.init` or `from_mpi`.

    Every operation starts when it is called, and returns a `Work`. Any thread, task or loop may
    use a group.
    """

    __module__ = "aiocoll"

    _runtime: Runtime
    _options: Options
    _context: int
    _members: tuple[int, ...]  # World ranks.
    _label: str
    _hidden: bool  # It serves another group, which closes it.
    _closer: "Work[None] | None"
    _unsettled: "set[Work[Any]]"
    _last_missing: Sequence[int]
    _warned_until: int
    _subgroup_numbers: "itertools.count[int]"
    _shrink_numbers: "itertools.count[int]"

    def __init__(self) -> None:
        raise TypeError("get a ProcessGroup from aiocoll.run, aiocoll.init or from_mpi")

    @classmethod
    def _make(
        cls,
        runtime: Runtime,
        options: Options,
        context: int,
        members: Sequence[int],
        label: str,
        *,
        hidden: bool = False,
    ) -> Self:
        network, group = runtime.network, cls.__new__(cls)
        group._closed = True  # Until it is whole.
        group._runtime, group._options, group._serializer = runtime, options, options.serializer
        group._context, group._members, group._label = context, tuple(members), label
        group._closer, group._last_missing, group._warned_until = None, (), 0
        group._unsettled, group._hidden = set(), hidden
        group._subgroup_numbers, group._shrink_numbers = itertools.count(1), itertools.count()
        tuning, hosts = network.tuning, tuple(network.hosts_for_plans[peer] for peer in members)
        spans_hosts = len(set(hosts)) > 1
        radix = tuning.radix or (_RADIX_ACROSS_HOSTS if spans_hosts else _RADIX_ON_ONE_HOST)
        topology = Topology(
            members.index(network.rank), len(members), hosts if spans_hosts else None
        )
        group._open(
            runtime.engine,
            context,
            members,
            topology,
            radix,
            tuning.inline_bytes,
            options.timeout,
            options.sync_op,
        )
        runtime.add_group(group, is_world=context == _WORLD_CONTEXT)
        group._closed = False
        return group

    @classmethod
    def _world(cls, runtime: Runtime, options: Options) -> Self:
        everyone = range(len(runtime.network.routes))
        return cls._make(runtime, options, _WORLD_CONTEXT, everyone, "world")

    def _subgroup(self, context: int, members: Sequence[int]) -> Self:
        label = f"{self._label}/{next(self._subgroup_numbers)}"
        return self._make(self._runtime, self._options, context, members, label)

    @classmethod
    def from_mpi(cls, comm: "Intracomm", **options: Unpack[GroupOptions]) -> "ProcessGroup":
        """A world over the ranks of `comm`, which all must call this. `comm` is left as it is."""
        from aiocoll._init import join_communicator  # It builds on this module.

        return join_communicator(comm, Options(**options))

    @property
    def ranks(self) -> list[int]:
        """The world rank of each member."""
        return list(self._members)

    @property
    def local_rank(self) -> int:
        """This rank's place among the members on its host."""
        hosts = [self._runtime.network.hosts[peer] for peer in self._members]
        return hosts[: self.rank].count(hosts[self.rank])

    @property
    def failed_ranks(self) -> list[int]:
        """The other members that are known to have raised, aborted or died."""
        if self._is_inherited():
            raise self._closed_error()
        others = (member for member in range(self.size) if member != self.rank)
        return [member for member in others if self._presence(member)[0] >= Presence.FAILED]

    @property
    def device(self) -> Any:
        """The `cupy.cuda.Device` that the group's device arrays are on; None without a GPU."""
        try:
            return choice.gpu_for(self._options.device, self._runtime.network).device
        except CommunicationError:
            return None

    @property
    def stream(self) -> Any:
        """The group's own CUDA stream; None without a GPU."""
        if self._side is None and (self._closed or self.device is None):
            return None
        return self._open_side().stream

    def _open_side(self) -> "DeviceSide":
        from aiocoll._device.side import DeviceSide  # Programs without a GPU need none of it.

        with self._runtime.lock:
            if self._side is None:
                self._side = DeviceSide(self)
            return self._side

    def _may_be_sent_device_arrays(self) -> bool:
        return self._side is not None or (choice.program_uses_cuda() and self.device is not None)

    @property
    def _title(self) -> str:
        if self._context == _WORLD_CONTEXT:
            return 'group "world"'
        return f'group "{self._label}" (world {name_ranks(self._members)})'

    def __repr__(self) -> str:
        state = ", closed" if self._closed else ""
        return f"<ProcessGroup {self._label}, rank {self.rank} of {self.size}{state}>"

    def empty(
        self, shape: int | Sequence[int], dtype: Any, **options: Unpack[CollectiveOptions]
    ) -> "Work[Array]":
        """A NumPy array of this rank's own, which the ranks of its host reach without a copy.

        Every member calls, each with any shape. The array outlives the group, and works in any.
        """
        build = functools.partial(shared.request_array, self, shape, dtype)
        return self._eager_collective("empty", build, options)

    def split(
        self, color: int | None, key: int = 0, **options: Unpack[CollectiveOptions]
    ) -> "Work[Self | None]":
        """A group of the members with this `color`, in order of `key`; None if `color` is None."""

        def choose(table: Array) -> list[int]:
            alike = np.flatnonzero((table[:, 0] == 1) & (table[:, 1] == color)).tolist()
            return sorted(alike, key=lambda member: table[member, 2]) if color is not None else []

        def build() -> Request:
            row = [color is not None, 0 if color is None else parse_integer(color, "color")]
            return self._regrouping("", [*row, parse_integer(key, "key")], choose)

        return self._eager_collective("split", build, options)

    def new_group(
        self, ranks: Iterable[int], **options: Unpack[CollectiveOptions]
    ) -> "Work[Self | None]":
        """A group of these members, in this order; None on the others. All pass the same list."""

        def build() -> Request:
            chosen = [parse_rank(rank, self.size, "each of ranks") for rank in ranks]
            if len(set(chosen)) < len(chosen):
                raise ValueError(f"ranks names a rank twice: {chosen}")
            return self._regrouping(str(chosen), [], lambda _table: chosen)

        return self._eager_collective("new_group", build, options)

    def _regrouping(
        self, signature: str, row: list[int], choose: Callable[[Array], list[int]]
    ) -> Request:
        """Gathers each member's `row`, and a random number: the first member's names the group."""
        if any(not -(2**63) <= number < 2**63 for number in row):
            raise ValueError("color and key must fit in 64 bits")
        own = np.array([*row, secrets.randbits(62) + 2], np.int64)
        table = np.empty((self.size, own.size), np.int64)

        def finish(_payloads: object) -> ProcessGroup | None:
            if self.rank not in (chosen := choose(table)):
                return None
            return self._subgroup(int(table[chosen[0], -1]), [self._members[m] for m in chosen])

        plan = plan_for("all_gather", self._topology)
        return Request(signature, None, [own], [table], plan, finish)

    def _eager_collective(
        self, op_type: str, build: Callable[[], Request], options: CollectiveOptions
    ) -> "Work[Any]":
        """One whose `finish` has effects, which must come about whether or not it is awaited."""
        work = self._collective(op_type, build, **options)
        if isinstance(work, Promise):  # The device side sees to that.
            return work

        def settle() -> None:
            work._settle_unobserved()
            self._unsettled.discard(work)

        self._unsettled.add(work)
        work._when_finished(settle)
        return work

    def shrink(
        self,
        *,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        timeout: float | None = None,
        stream: Any = None,
    ) -> "Work[Self]":
        """A group of the members that are still there, the same on each. All of them must call.

        It works on a group whose collectives have failed, and drops members that have not called
        within the timeout.
        """

        def start(work: "Work[Any]", seconds: float) -> None:
            self._runtime.shrinking.begin(work, next(self._shrink_numbers), seconds)

        return self._manual(
            "shrink", start, sync_op=sync_op, use_calc_stream=use_calc_stream, timeout=timeout
        )

    def close(self) -> None:
        """Let started operations finish, withdraw unmatched receives, and free everything.

        Not collective. Subgroups stay open. Closing twice is harmless.
        """
        if not self._is_inherited():
            try:
                self._start_closing().wait()
                if self._side is not None:
                    self._side.closed.block(math.inf)
                    self._side.conductor.join_if_idle()
            except BaseException as error:
                self._abort_for(error)
                raise
            self._finish_closing()
            service.join_if_idle()

    async def aclose(self) -> None:
        """`close` without blocking the loop. If this is cancelled, the closing goes on."""
        if not self._is_inherited():
            await self._start_closing()
            if self._side is not None:
                await self._side.closed
            self._finish_closing()

    def abort(self) -> None:
        """Leave at once. Pending operations raise `GroupClosedError` here, and peers that need
        this rank get `PeerFailedError`."""
        self._abort_for(None)

    def _start_closing(self, timeout: float = math.inf) -> "Work[None]":
        if (closer := self._closer) is None:
            closer = self._closer = self._leave(timeout)
            if self._side is None:
                closer._when_finished(self._finish_closing)
            else:
                self._side.close(closer)
                self._side.closed.when_open(self._finish_closing)
        return closer

    def _finish_closing(self) -> None:
        for work in list(self._unsettled):
            work._settle_unobserved()
        self._runtime.remove_group(self)

    def _abort_for(self, error: BaseException | None) -> None:
        if self._is_inherited():
            return
        if self._closer is None or not self._closer._is_over():
            self._closer = None  # Aborting finishes it, perhaps with the goodbye still to be sent.
            self._abort(error_text.goodbye_for(error).encode())
        if self._side is not None:
            self._side.abort(error)
        self._start_closing(_GOODBYE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if shutdown.is_failure(error):
            self._abort_for(error)
        else:
            self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if shutdown.is_failure(error):
            self._abort_for(error)
        else:
            await self.aclose()

    def __del__(self) -> None:
        # A finalizer can run in the middle of anything, so the service thread does the closing.
        if hasattr(self, "_closer") and not self._closed and not self._is_inherited():
            service.call_soon(self._start_closing)

    # The compiled base calls these.

    def _explain(self, call: Call) -> Exception:
        return error_text.explain(self, call)

    def _wait_timed_out(self, call: Call, seconds: float) -> Exception:
        return error_text.wait_timeout(self, call, seconds)

    def _closed_error(self) -> Exception:
        if self._is_inherited():
            return GroupClosedError(
                f"{self._title} belongs to the parent of this forked process, and works only there"
            )
        return GroupClosedError(f"{self._title} is closed on rank {self.rank}")

    def _warn_unawaited(self, call: Call) -> None:
        consequence = ", so it was withdrawn" if call.op_type in RECEIVES else ""
        message = f"{call} was never awaited or waited for{consequence}"
        warnings.warn_explicit(message, RuntimeWarning, call.file, call.line)

    def _report_lost_send(self, call: Call) -> None:
        _logger.warning("nobody waited for a send that failed: %s", self._explain(call))

    def _note_missing(self, call: Call, missing: Sequence[int]) -> None:
        if call.name is None and not self._last_missing:
            self._last_missing = missing
