from operator import index

from simulation import _communicators, _errors, _launches, _process, _streams
from simulation._errors import NcclError
from simulation._process import lock, state, thread
from simulation._transfers import Signature, Transfer

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)
NCCL_CHAR, NCCL_INT = NCCL_INT8, NCCL_INT32
NCCL_HALF, NCCL_FLOAT, NCCL_DOUBLE = NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64

__all__ = [
    "NcclCommunicator",
    "NcclError",
    "get_unique_id",
    "get_version",
    "groupEnd",
    "groupStart",
]
__all__ += [name for name in dir() if name.startswith("NCCL_")]


def get_version():
    return 23207


def get_unique_id():
    _process.log("get_unique_id", thread.device)
    return _communicators.new_id()


def groupStart():
    _process.log("groupStart", thread.device)
    thread.group_depth += 1


def groupEnd():
    if not thread.group_depth:
        _process.note("usage", f"groupEnd with no groupStart on its thread: {_process.call_site()}")
        raise NcclError(_errors.NCCL_USAGE)
    thread.group_depth -= 1
    transfers = []
    if not thread.group_depth:
        transfers, thread.group = thread.group, []
    _process.log("groupEnd", thread.device)
    _launches.launch(transfers, "groupEnd")


def _hang_if_told(name, communicator=None):
    if gate := state.hangs.get(name):
        with _communicators.inside_nccl([], name, [communicator] if communicator else []), lock:
            _process.progress.wait_for(lambda: gate.is_released)


class NcclCommunicator:
    _inner = None
    _deferred = _process.deferred  # Globals are gone late in the interpreter's exit.

    def __init__(self, ndev, commId, rank, config=None):
        ndev, rank, device = index(ndev), index(rank), thread.device
        if type(commId) is not bytes:
            raise TypeError(f"commId must be bytes, not {type(commId).__name__}")
        if config is not None:
            raise TypeError("the simulator has no NcclConfig")
        _process.log("NcclCommunicator", device, size=ndev, rank=rank)
        if not 0 <= rank < ndev:
            raise NcclError(_errors.NCCL_ARGUMENT)
        if thread.group_depth:
            raise _process.fatal("usage", "a communicator was made inside a group")
        _process.about_to_block("NcclCommunicator")
        _hang_if_told("NcclCommunicator")
        self._is_aiocolls = _process.is_called_by_aiocoll()
        with _communicators.inside_nccl([device], "NcclCommunicator"):
            self._inner = _communicators.Communicator(ndev, commId, rank, device)

    def __del__(self):
        inner = self._inner
        if inner is None or inner.has_ended:
            return
        is_aiocolls = self._is_aiocolls

        def collect():
            if is_aiocolls and not inner.has_ended:
                _process.note("usage", "an open communicator was collected, which may block")
            if inner.last is None or inner.last.is_done:
                inner.end()
            else:
                inner.last.when_done.append(inner.end)

        self._deferred.append(collect)

    @property
    def comm(self):
        return 0 if self._inner.has_ended else id(self._inner)

    def device_id(self):
        return self._inner.device

    def rank_id(self):
        return self._inner.rank

    def size(self):
        return self._inner.size

    def _call(self, kind, source, target, count, datatype, stream, **others):
        inner = self._inner
        source, target, count, datatype, stream = map(
            index, (source, target, count, datatype, stream)
        )
        others = {name: index(value) for name, value in others.items()}
        if count < 0:
            raise OverflowError("can't convert negative value to size_t")
        queue = _streams.queue_of(stream, inner.device)
        details = {"communicator": id(inner), "count": count, "datatype": datatype, **others}
        _process.log(kind, inner.device, queue.handle, source=source, target=target, **details)
        if kind in ("send", "recv"):
            _hang_if_told(kind, inner)
        inner.check_usable()
        if queue.device != inner.device or inner.device in state.device_errors:
            raise NcclError(_errors.NCCL_CUDA)
        peer = others.pop("peer", None)
        signature = Signature(kind, count, datatype, **others)
        transfer = Transfer(inner, signature, queue, source, target, peer)
        if thread.group_depth:
            thread.group.append(transfer)
        else:
            _launches.launch([transfer], kind)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        self._call("allReduce", sendbuf, recvbuf, count, datatype, stream, op=op)

    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        self._call("reduce", sendbuf, recvbuf, count, datatype, stream, op=op, root=root)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._call("broadcast", sendbuff, recvbuff, count, datatype, stream, root=root)

    def bcast(self, buff, count, datatype, root, stream):
        self._call("broadcast", buff, buff, count, datatype, stream, root=root)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        self._call("reduceScatter", sendbuf, recvbuf, recvcount, datatype, stream, op=op)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._call("allGather", sendbuf, recvbuf, count, datatype, stream)

    def send(self, sendbuf, count, datatype, peer, stream):
        self._call("send", sendbuf, 0, count, datatype, stream, peer=peer)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._call("recv", 0, recvbuf, count, datatype, stream, peer=peer)

    def check_async_error(self):
        _process.count("check_async_error")
        if self._inner.mismatch is not None:
            raise NcclError(_errors.NCCL_USAGE)
        self._inner.check_usable()

    def abort(self):
        if not self._inner.has_ended:
            _process.log("abort", self._inner.device, communicator=id(self._inner))
            _hang_if_told("abort")
            self._inner.abort()

    def _revoke(self):
        """CuPy lacks it."""
        _process.log("revoke", self._inner.device, communicator=id(self._inner))
        self._inner.revoke()

    def destroy(self):
        inner = self._inner
        if inner.has_ended:
            return
        _process.log("destroy", inner.device, communicator=id(inner))
        _process.about_to_block("destroy")
        if inner.callers:
            _process.violate("concurrent", f"destroy frees a communicator while {inner.callers[0]}")
        _hang_if_told("destroy")
        inner.destroy()
