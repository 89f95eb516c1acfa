import asyncio
from collections.abc import Callable, Coroutine, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from contextvars import Context
from types import CodeType
from typing import Any, Final, Generic, Self, TypeAlias, TypeVar, Unpack, final, overload

from aiocoll._arrays.dtypes import Array, Dtype
from aiocoll._device.side import DeviceSide
from aiocoll._device.transfers import Uneven
from aiocoll._group.objects import Serializer
from aiocoll._group.process_group import ProcessGroup
from aiocoll._optypes import AnySource, Call, CollectiveOptions, MessageOptions, ReduceOp, Request
from aiocoll._plans.select import Topology
from aiocoll._world.routing import Network
from aiocoll.contract import Link

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)
_Op: TypeAlias = ReduceOp | str

RECORD_BYTES: int
MAX_OPERATIONS: int
REGION_OVERHEAD: int

def select_kernels(name: str | None = None) -> str | None: ...
def parse_integer(value: object, role: str) -> int: ...
def parse_rank(value: object, size: int, role: str) -> int: ...
def parse_duration(value: object) -> int: ...
def service_waker() -> Waker: ...
def pack_object(obj: object) -> Array: ...
def unpack_object(packet: memoryview) -> Any: ...
def join_memory(file: int, identity: int, local_rank: int, process: int) -> None: ...
def forget_freed_memory() -> None: ...
def note_cupy_type(kind: type) -> None: ...
def address_of(array: Array) -> int: ...
def make_shadow(
    owner: object,
    pointer: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: Dtype,
) -> Array: ...

@final
class DeviceCall:
    work: Final[Work[Any]]
    side: Final[DeviceSide]
    stream: Final[Any]
    owner: Final[Any]
    source: Final[Array | None]
    target: Final[Array | None]
    uneven: Final[Uneven | None]
    ticket: Final[Array]
    overlaps: Final[bool]
    on_calc_stream: Final[bool]
    is_submitted: Final[bool]
    value: Final[Any]
    deadline: Final[float]
    name: Final[bytes | None]
    op_type: Final[str]
    peer: Final[int]
    reduce_op: Final[ReduceOp]
    kind: Final[int]
    def submit(self) -> None: ...
    def release_arrays(self) -> None: ...

class DirectLaunches:
    _kinds: Final[dict[object, Any]]
    _count: int
    _communicator: Final[Any]
    _backlog: Final[set[Any]]
    def __init__(
        self, communicator: Any, backlog: set[Any], lock: Any, gpu: Any, work_type: type
    ) -> None: ...
    def start(self, call: DeviceCall) -> Any: ...

@final
class SharedMemory:
    def __init__(self, file: int, length: int, identity: int) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    @property
    def mapper_count(self) -> int: ...

@final
class Waker:
    def ring(self) -> None: ...
    def sleep(self, seconds: float) -> bool: ...
    def dispatch(self) -> None: ...

@final
class Frame:
    def __init__(self, nbytes: int) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Engine:
    drowsy: bool
    def __init__(
        self,
        network: Network,
        link: Link | None,
        history_file: int,
        history_bytes: int,
        trace: Callable[[ProcessGroup, Call], None] | None,
    ) -> None: ...
    @property
    def link(self) -> Link | None: ...
    @property
    def in_flight(self) -> int: ...
    def stop(self) -> None: ...
    def pump_unattended(self) -> bool: ...
    def deliver(self, peer: int, frame: Frame) -> None: ...
    def lose(self, peer: int) -> None: ...
    def notify(self, peer: int, payload: bytes) -> None: ...
    def next_notice(self) -> tuple[int, bytes] | None: ...
    def next_failure(self) -> Work[Any] | None: ...
    def has_called(self, context: int, key: int, turn: int) -> bool: ...
    def is_lost(self, peer: int) -> bool: ...

class Work(Generic[_T_co]):
    def __await__(self) -> Generator[Any, None, _T_co]: ...
    def wait(self, timeout: float | None = None) -> _T_co: ...
    def result(self) -> _T_co: ...
    @overload
    def then(self, fn: Callable[[_T_co], Work[_T]]) -> Work[_T]: ...
    @overload
    def then(self, fn: Callable[[_T_co], Coroutine[Any, Any, _T]]) -> Work[_T]: ...
    @overload
    def then(self, fn: Callable[[_T_co], _T]) -> Work[_T]: ...
    def synchronize(self) -> None: ...
    def is_completed(self) -> bool: ...
    def is_sync(self) -> bool: ...
    def exception(self) -> BaseException | None: ...
    def cancel(self, msg: object = None) -> bool: ...
    @property
    def source(self) -> int | None: ...
    def done(self) -> bool: ...
    def cancelled(self) -> bool: ...
    def add_done_callback(
        self, callback: Callable[[Self], object], *, context: Context | None = None
    ) -> None: ...
    def remove_done_callback(self, callback: Callable[[Self], object]) -> int: ...
    def get_loop(self) -> asyncio.AbstractEventLoop: ...
    @property
    def _group(self) -> ProcessGroup: ...
    def _call(self) -> Call: ...
    def _set_site(self, code: CodeType, instruction: int) -> None: ...
    def _is_over(self) -> bool: ...
    def _when_finished(self, callback: Callable[[], object]) -> None: ...
    def _follow(self, callback: Callable[[], object]) -> None: ...
    def _setting(self) -> Callable[[], AbstractContextManager[Any]]: ...
    def _settle_unobserved(self) -> None: ...
    def _conclude(self, value: object = None, error: BaseException | None = None) -> None: ...
    def _warn_unawaited(self) -> None: ...

class Group:
    _closed: bool
    _topology: Topology
    _serializer: Serializer | None
    _side: DeviceSide | None
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @overload
    def all_reduce(
        self,
        x: _T,
        op: _Op = "sum",
        *,
        out: None = None,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[_T]: ...
    @overload
    def all_reduce(
        self,
        x: Any,
        op: _Op = "sum",
        *,
        out: _T,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[_T]: ...
    def reduce(
        self,
        x: _T,
        dst: int,
        op: _Op = "sum",
        *,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[_T]: ...
    def broadcast(
        self,
        x: _T,
        src: int,
        *,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[_T]: ...
    def all_gather(
        self,
        x: Any,
        *,
        out: Any = None,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[Any]: ...
    def gather(
        self,
        x: Any,
        dst: int,
        *,
        out: Any = None,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[Any]: ...
    def scatter(
        self,
        x: Any,
        src: int,
        *,
        out: _T,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[_T]: ...
    def reduce_scatter(
        self,
        x: Any,
        op: _Op = "sum",
        *,
        out: Any = None,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[Any]: ...
    def all_to_all(
        self,
        x: Any,
        *,
        out: Any = None,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[Any]: ...
    def scan(
        self,
        x: _T,
        op: _Op = "sum",
        *,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[_T]: ...
    def barrier(
        self,
        *,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[None]: ...
    def broadcast_object(
        self,
        obj: Any,
        src: int,
        *,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        name: str | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[Any]: ...
    def send(
        self,
        x: Any,
        dst: int | None,
        tag: int = 0,
        *,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[None]: ...
    def recv(
        self,
        out: _T,
        src: int | AnySource | None = ...,
        tag: int = 0,
        *,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[_T]: ...
    def sendrecv(
        self,
        x: Any,
        dst: int | None,
        out: _T,
        src: int | AnySource | None,
        tag: int = 0,
        *,
        sync_op: bool | None = None,
        use_calc_stream: bool = False,
        timeout: float | None = None,
        stream: Any = None,
    ) -> Work[_T]: ...
    def _open(
        self,
        engine: Engine,
        context: int,
        members: Sequence[int],
        topology: Topology,
        radix: int,
        inline_bytes: int,
        timeout: float,
        sync_op: bool | None,
    ) -> None: ...
    def _collective(
        self, op_type: str, build: Callable[[], Request], **options: Unpack[CollectiveOptions]
    ) -> Work[Any]: ...
    def _send_packet(
        self,
        pack: Callable[[], Array],
        dst: int | None,
        tag: int,
        **options: Unpack[MessageOptions],
    ) -> Work[None]: ...
    def _recv_packet(
        self,
        finish: Callable[[list[memoryview]], _T],
        src: int | AnySource | None,
        tag: int,
        **options: Unpack[MessageOptions],
    ) -> Work[_T]: ...
    def _manual(
        self,
        op_type: str,
        start: Callable[[Work[Any], float], None],
        **options: Unpack[MessageOptions],
    ) -> Work[Any]: ...
    def _leave(self, timeout: float) -> Work[None]: ...
    def _abort(self, reason: bytes) -> None: ...
    def _is_inherited(self) -> bool: ...
    def _presence(self, member: int) -> tuple[int, str]: ...
    def _unfinished(self, kinds: Iterable[int]) -> list[Work[Any]]: ...
