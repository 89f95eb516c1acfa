"""Each collective as NCCL calls. What NCCL lacks is made of sends, receives and CuPy kernels."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from aiocoll._arrays import Descriptor, dtypes
from aiocoll._arrays.dtypes import Dtype
from aiocoll._cuda import seam
from aiocoll._cuda.packing import Scratch
from aiocoll._device.transfers import Even
from aiocoll._optypes import OP_TYPES, ReduceOp

# NcclCommunicator, input, output, bytes of the input, stream.
NativeCall = Callable[[Any, int, int, int, int], None]

_NCCL_TYPES = {
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
}
_NCCL_OPS = ("sum", "prod", "max", "min", "avg")
_ON_BOOL = {"sum": "max", "max": "max", "bor": "max", "prod": "min", "min": "min", "band": "min"}
_UFUNCS = {
    "sum": "add",
    "avg": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "band": "bitwise_and",
    "bor": "bitwise_or",
    "bxor": "bitwise_xor",
}


class Span(NamedTuple):
    pointer: int
    nbytes: int

    def piece(self, index: int, pieces: int, itemsize: int) -> "Span":
        count = self.nbytes // itemsize
        start, stop = (count * i // pieces * itemsize for i in (index, index + 1))
        return Span(self.pointer + start, stop - start)


def _as_nccl(dtype: Dtype, op: str) -> tuple[str, str, int] | None:
    """The type, op and element size with which NCCL gives NumPy's answer, if there are any."""
    name, itemsize = dtypes.name_of(dtype), dtype.itemsize
    if name == "bool":
        name, op = "uint8", _ON_BOOL.get(op, op)
    elif name.startswith("complex") and op != "prod":
        name, itemsize = f"float{4 * itemsize}", itemsize // 2
    return (name, op, itemsize) if name in _NCCL_TYPES and op in _NCCL_OPS else None


def native_call(call: Even, size: int) -> NativeCall | None:
    """For dense arrays, if one call of NCCL does it all."""
    nccl, op_type, root = seam.nccl(), call.op_type, call.root
    byte = nccl.NCCL_UINT8
    if op_type == "broadcast":
        return lambda comm, x, out, n, stream: comm.broadcast(x, x, n, byte, root, stream)
    if op_type == "all_gather":
        return lambda comm, x, out, n, stream: comm.allGather(x, out, n, byte, stream)
    if op_type not in ("all_reduce", "reduce", "reduce_scatter"):
        return None
    assert call.source is not None
    if (spelled := _as_nccl(call.source.dtype, call.op.value)) is None:
        return None
    kind, op = (getattr(nccl, f"NCCL_{name.upper()}") for name in spelled[:2])
    item = spelled[2]
    if op_type == "all_reduce":
        return lambda comm, x, out, n, stream: comm.allReduce(x, out, n // item, kind, op, stream)
    if op_type == "reduce":
        return lambda comm, x, out, n, stream: comm.reduce(
            x, out or x, n // item, kind, op, root, stream
        )
    share = item * size
    return lambda comm, x, out, n, stream: comm.reduceScatter(x, out, n // share, kind, op, stream)


def must_copy_input(call: Even, rank: int) -> bool:
    """NCCL allows just one way of working in place. An array with gaps is copied in any case."""
    op_type, x, out = OP_TYPES[call.op_type], call.source, call.target
    if x is None or out is None or not (x.is_dense and out.is_dense and x.overlaps(out)):
        return False
    if op_type.deals:
        return op_type.gathers or out.address != x.address + rank * out.nbytes
    return x.address != out.address + rank * x.nbytes * op_type.gathers


class Lowering:
    """One rank's part in one launch."""

    def __init__(self, comm: Any, rank: int, size: int, scratch: Scratch) -> None:
        self._comm, self._rank, self._size, self._scratch = comm, rank, size, scratch
        self._everyone = range(size)

    def even(self, call: Even) -> None:
        scratch, (op_type, source, target, _, _) = self._scratch, call
        x = out = Span(0, 0)
        if source is not None:
            is_read = op_type != "broadcast" or target is None
            x = Span((scratch.packed if is_read else scratch.room_for)(source), source.nbytes)
        if target is not None:
            out = x if target is source else Span(scratch.room_for(target), target.nbytes)
        if not (x.nbytes or out.nbytes):
            return
        if must_copy_input(call, self._rank):
            original, x = x, Span(scratch.new(x.nbytes), x.nbytes)
            scratch.copy(x.pointer, *original)
        if (native := native_call(call, self._size)) is not None:
            native(self._comm, x.pointer, out.pointer, x.nbytes, scratch.stream.ptr)
        elif op_type in ("gather", "scatter", "all_to_all"):
            self._deal(call, x, out)
        else:
            self._reduce_by_pieces(call, x, out)
        if target is not None:
            scratch.unpack(target, out.pointer)

    def uneven(
        self, sources: Mapping[int, Descriptor], targets: Mapping[int, Descriptor], copy: bool
    ) -> None:
        """`copy` if a source and a target overlap."""
        scratch, packed = self._scratch, dict[int, Span]()  # One array may go to many.
        for array in sources.values():
            if id(array) not in packed:
                pointer = scratch.new(array.nbytes) if copy else scratch.packed(array)
                if copy:
                    scratch.pack(array, pointer)
                packed[id(array)] = Span(pointer, array.nbytes)
        rooms = {peer: Span(scratch.room_for(to), to.nbytes) for peer, to in targets.items()}
        self._exchange({peer: packed[id(array)] for peer, array in sources.items()}, rooms)
        for peer, target in targets.items():
            scratch.unpack(target, rooms[peer].pointer)

    def _exchange(self, sends: Mapping[int, Span], receives: Mapping[int, Span]) -> None:
        nccl, comm, stream = seam.nccl(), self._comm, self._scratch.stream.ptr
        if self._rank in sends:
            self._scratch.copy(receives[self._rank].pointer, *sends[self._rank])
        nccl.groupStart()
        try:
            for spans, move in ((sends, comm.send), (receives, comm.recv)):
                for peer, (pointer, nbytes) in spans.items():
                    if nbytes and peer != self._rank:
                        move(pointer, nbytes, nccl.NCCL_UINT8, peer, stream)
        finally:
            nccl.groupEnd()

    def _pieces(self, whole: Span, itemsize: int = 1) -> dict[int, Span]:
        return {peer: whole.piece(peer, self._size, itemsize) for peer in self._everyone}

    def _deal(self, call: Even, x: Span, out: Span) -> None:
        is_root = self._rank == call.root
        if call.op_type == "gather":
            self._exchange({call.root: x}, self._pieces(out) if is_root else {})
        elif call.op_type == "scatter":
            self._exchange(self._pieces(x) if is_root else {}, {call.root: out})
        else:
            self._exchange(self._pieces(x), self._pieces(out))

    def _reduce_by_pieces(self, call: Even, x: Span, out: Span) -> None:
        """Each rank gets one piece of every rank's input, folds those, and hands on the result."""
        assert call.source is not None
        dtype, scratch = call.source.dtype, self._scratch
        pieces = self._pieces(x, dtype.itemsize)
        table_bytes = self._size * pieces[self._rank].nbytes
        table = Span(scratch.new(table_bytes), table_bytes)
        rows = self._pieces(table)
        self._exchange(pieces, rows)
        if table.nbytes:
            self._accumulate(table, dtype, call.op)
        total, results = rows[self._size - 1], self._pieces(out, dtype.itemsize)
        if call.op_type == "reduce_scatter":
            scratch.copy(out.pointer, *total)
        elif call.op_type == "reduce":
            self._exchange({call.root: total}, results if self._rank == call.root else {})
        elif call.op_type == "scan":
            self._exchange(rows, results)
        else:
            self._exchange(dict.fromkeys(self._everyone, total), results)

    def _accumulate(self, table: Span, dtype: Dtype, op: ReduceOp) -> None:
        """Each row becomes the reduction of the rows up to it."""
        xp, name = self._scratch.gpu.xp, dtypes.name_of(dtype)
        if name == "bfloat16":  # From torch, it has only a stand-in.
            dtype = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
        shape = [self._size, table.nbytes // self._size // dtype.itemsize]
        rows = self._scratch.dense(table.pointer, shape, dtype)
        wide = rows.astype(np.float32) if name in ("float16", "bfloat16") else rows
        self._scratch.temporaries.append(wide)
        combine = getattr(xp, _UFUNCS[op.value])
        for rank in range(1, self._size):
            combine(wide[rank - 1], wide[rank], out=wide[rank])
        for rank in range(1, self._size if op is ReduceOp.AVG else 0):
            xp.divide(wide[rank], rank + 1, out=wide[rank])
        if wide is not rows:
            xp.copyto(rows, wide, casting="unsafe")
