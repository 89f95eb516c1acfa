"""Each collective as NCCL calls. What NCCL lacks is made of sends, receives and CuPy kernels."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from aiocoll._arrays import Descriptor, dtypes, trees
from aiocoll._arrays.dtypes import Dtype
from aiocoll._core.call import Command, CommandKind
from aiocoll._core.native import DeviceCall
from aiocoll._cuda.program import Program
from aiocoll._cuda.seam import CupyArray
from aiocoll._optypes import ReduceOp

# In the order of ncclDataType_t and ncclRedOp_t.
NCCL_TYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "bfloat16"),
)
NCCL_OPS = ("sum", "prod", "max", "min", "avg")
_BYTE = NCCL_TYPES.index("uint8")
_ON_BOOL = {"sum": "max", "max": "max", "bor": "max", "prod": "min", "min": "min", "band": "min"}
_ON_BOOL |= {"any": "max", "all": "min"}
_UFUNCS = {
    "sum": "add",
    "avg": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "band": "bitwise_and",
    "bor": "bitwise_or",
    "bxor": "bitwise_xor",
    "any": "bitwise_or",
    "all": "bitwise_and",
}


class Span(NamedTuple):
    pointer: int
    nbytes: int

    def piece(self, index: int, pieces: int, itemsize: int) -> "Span":
        count = self.nbytes // itemsize
        start, stop = (count * i // pieces * itemsize for i in (index, index + 1))
        return Span(self.pointer + start, stop - start)


def _as_nccl(dtype: Dtype, op: str) -> tuple[int, int, int] | None:
    """The type, op and element size with which NCCL gives NumPy's answer, if there are any."""
    name, itemsize = dtypes.name_of(dtype), dtype.itemsize
    if name == "bool":
        name, op = "uint8", _ON_BOOL.get(op, op)
    elif name.startswith("complex") and op != "prod":
        name, itemsize = f"float{4 * itemsize}", itemsize // 2
    if name not in NCCL_TYPES or op not in NCCL_OPS:
        return None
    return NCCL_TYPES.index(name), NCCL_OPS.index(op), itemsize


def one_command(call: DeviceCall, x: Descriptor | None, size: int) -> tuple[Command, int] | None:
    """If one call of NCCL does it all: that call, and the bytes of input for each of its count."""
    name = call.op_type.pattern
    if name in ("broadcast", "all_gather"):
        return Command(CommandKind[name.upper()], datatype=_BYTE, peer=call.peer), 1
    if name not in ("all_reduce", "reduce", "reduce_scatter"):
        return None
    assert x is not None
    if (spelled := _as_nccl(x.dtype, call.request.reduce_op.value)) is None:
        return None
    datatype, op, itemsize = spelled
    command = Command(CommandKind[name.upper()], datatype=datatype, reduction=op, peer=call.peer)
    return command, itemsize * (size if call.op_type.deals else 1)


def send(pointer: int, nbytes: int, peer: int) -> Command:
    return Command(CommandKind.SEND, pointer, pointer, nbytes, _BYTE, peer=peer)


def must_copy_input(call: DeviceCall, rank: int) -> bool:
    """NCCL allows just one way of working in place. An array with gaps is copied in any case."""
    op_type, x, out = call.op_type, call.source, call.target
    if x is None or out is None or not (x.is_dense and out.is_dense and x.overlaps(out)):
        return False
    if op_type.deals:
        return op_type.gathers or out.address != x.address + rank * out.nbytes
    return x.address != out.address + rank * x.nbytes * op_type.gathers


def _known(dtype: Dtype) -> Dtype:
    """From torch, bfloat16 has only a stand-in."""
    is_bfloat16 = dtypes.name_of(dtype) == "bfloat16"
    return np.dtype(importlib.import_module("ml_dtypes").bfloat16) if is_bfloat16 else dtype


def _accumulate(xp: Any, rows: CupyArray, wide: CupyArray, op: ReduceOp) -> None:
    """Each row becomes the reduction of the rows up to it."""
    if wide is not rows:
        xp.copyto(wide, rows, casting="unsafe")
    combine = getattr(xp, _UFUNCS[op.value])
    for rank in range(1, len(rows)):
        combine(wide[rank - 1], wide[rank], out=wide[rank])
    for rank in range(1, len(rows) if op is ReduceOp.AVG else 0):
        xp.divide(wide[rank], rank + 1, out=wide[rank])
    if wide is not rows:
        xp.copyto(rows, wide, casting="unsafe")


class Lowering:
    """One rank's part in one launch."""

    def __init__(self, program: Program, rank: int, size: int) -> None:
        self._program, self._rank, self._size = program, rank, size
        self._everyone = range(size)

    def _spans(
        self, call: DeviceCall, source: Descriptor | None, target: Descriptor | None, copy: bool
    ) -> tuple[Span, Span]:
        """Where NCCL reads the input, which is a `copy` if asked, and writes the output."""
        program = self._program
        x = out = Span(0, 0)
        if source is not None:
            is_read = call.op_type.name != "broadcast" or target is None
            x = Span((program.packed if is_read else program.room_for)(source), source.nbytes)
        if target is not None:
            out = x if target is source else Span(program.room_for(target), target.nbytes)
        if copy:
            original, x = x, Span(program.new(x.nbytes), x.nbytes)
            program.copy(x.pointer, *original)
        return x, out

    def _add_one_command(
        self, call: DeviceCall, source: Descriptor | None, x: Span, out: Span
    ) -> bool:
        if (found := one_command(call, source, self._size)) is not None:
            ends = {"source": x.pointer, "target": out.pointer or x.pointer}
            self._program.commands.append(found[0]._replace(count=x.nbytes // found[1], **ends))
        return found is not None

    def dense(self, call: DeviceCall) -> None:
        source, target = call.source, call.target
        x, out = self._spans(call, source, target, must_copy_input(call, self._rank))
        if not (x.nbytes or out.nbytes):
            return
        if call.op_type.name in ("gather", "scatter", "all_to_all"):
            self._deal(call, x, out)
        elif not self._add_one_command(call, source, x, out):
            assert source is not None
            self._reduce_by_pieces(call, source.dtype, x, out)
        if target is not None:
            self._program.unpack(target, out.pointer)

    def tree(self, call: DeviceCall) -> None:
        """One group of NCCL's calls. The reductions that NCCL lacks follow it."""
        assert call.source is not None
        sources = targets = trees.join_small(call.source)
        if call.target is not None and call.target is not call.source:
            targets = trees.join_small(call.target)
        pieces = [
            (source, *self._spans(call, source, call.target and target, call.overlaps))
            for source, target in zip(sources, targets, strict=True)
        ]
        self._program.commands.append(Command(CommandKind.GROUP_START))
        left = [piece for piece in pieces if not self._add_one_command(call, *piece)]
        self._program.commands.append(Command(CommandKind.GROUP_END))
        for source, x, out in left:
            self._reduce_by_pieces(call, source.dtype, x, out)
        for target, (_, _, out) in zip(targets if call.target else (), pieces, strict=False):
            self._program.unpack(target, out.pointer)

    def uneven(
        self, sources: Mapping[int, Descriptor], targets: Mapping[int, Descriptor], copy: bool
    ) -> None:
        """`copy` if a source and a target overlap."""
        program, packed = self._program, dict[int, Span]()  # One array may go to many.
        for array in sources.values():
            if id(array) not in packed:
                pointer = program.new(array.nbytes) if copy else program.packed(array)
                if copy:
                    program.pack(array, pointer)
                packed[id(array)] = Span(pointer, array.nbytes)
        rooms = {peer: Span(program.room_for(to), to.nbytes) for peer, to in targets.items()}
        self._exchange({peer: packed[id(array)] for peer, array in sources.items()}, rooms)
        for peer, target in targets.items():
            program.unpack(target, rooms[peer].pointer)

    def _exchange(self, sends: Mapping[int, Span], receives: Mapping[int, Span]) -> None:
        if self._rank in sends:
            self._program.copy(receives[self._rank].pointer, *sends[self._rank])
        transfers = [
            send(pointer, nbytes, peer)._replace(kind=kind)
            for spans, kind in ((sends, CommandKind.SEND), (receives, CommandKind.RECEIVE))
            for peer, (pointer, nbytes) in spans.items()
            if nbytes and peer != self._rank
        ]
        start, end = Command(CommandKind.GROUP_START), Command(CommandKind.GROUP_END)
        self._program.commands += [start, *transfers, end]

    def _pieces(self, whole: Span, itemsize: int = 1) -> dict[int, Span]:
        return {peer: whole.piece(peer, self._size, itemsize) for peer in self._everyone}

    def _deal(self, call: DeviceCall, x: Span, out: Span) -> None:
        root, is_root = call.peer, self._rank == call.peer
        if call.op_type.name == "gather":
            self._exchange({root: x}, self._pieces(out) if is_root else {})
        elif call.op_type.name == "scatter":
            self._exchange(self._pieces(x) if is_root else {}, {root: out})
        else:
            self._exchange(self._pieces(x), self._pieces(out))

    def _reduce_by_pieces(self, call: DeviceCall, dtype: Dtype, x: Span, out: Span) -> None:
        """Each rank gets one piece of every rank's input, folds those, and hands on the result."""
        program, name = self._program, call.op_type.name
        pieces = self._pieces(x, dtype.itemsize)
        table_bytes = self._size * pieces[self._rank].nbytes
        table = Span(program.new(table_bytes), table_bytes)
        rows = self._pieces(table)
        self._exchange(pieces, rows)
        if table.nbytes:
            self._fold(table, dtype, call.request.reduce_op)
        total, results = rows[self._size - 1], self._pieces(out, dtype.itemsize)
        if name == "reduce_scatter":
            program.copy(out.pointer, *total)
        elif name == "reduce":
            self._exchange({call.peer: total}, results if self._rank == call.peer else {})
        elif name == "scan":
            self._exchange(rows, results)
        elif name == "exclusive_scan":
            earlier = {peer: rows[peer - 1] for peer in self._everyone[1:]}
            self._exchange(earlier, results if self._rank else {})
            if not self._rank:
                array = program.dense(out.pointer, [out.nbytes // dtype.itemsize], _known(dtype))
                identity = dtypes.identity(dtype, call.request.reduce_op).item()
                program.add_kernel(functools.partial(array.fill, identity))
        else:
            self._exchange(dict.fromkeys(self._everyone, total), results)

    def _fold(self, table: Span, dtype: Dtype, op: ReduceOp) -> None:
        program, name, dtype = self._program, dtypes.name_of(dtype), _known(dtype)
        shape = [self._size, table.nbytes // self._size // dtype.itemsize]
        rows = wide = program.dense(table.pointer, shape, dtype)
        if name in ("float16", "bfloat16"):
            wide = program.dense(program.new(2 * table.nbytes), shape, np.dtype(np.float32))
        program.add_kernel(functools.partial(_accumulate, program.gpu.xp, rows, wide, op))
