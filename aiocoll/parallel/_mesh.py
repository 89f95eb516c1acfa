"""A group's ranks laid out on named axes."""

import math
import operator
from collections.abc import Iterator, Mapping

from aiocoll import ProcessGroup, Work
from aiocoll._lowlevel import name_group, parse_integer, refuse
from aiocoll.parallel._together import Agreement, after_all, require_group


class Mesh(Mapping[str, ProcessGroup]):
    """This rank's group along each axis, as `mesh["tp"]` or `mesh.tp`.

    Its rank in that group is its position on the axis. `mesh` makes the `groups`, and returns this.
    """

    __module__ = "aiocoll.parallel"

    def __init__(self, groups: Mapping[str, ProcessGroup]) -> None:
        self._groups = dict(groups)

    @property
    def coords(self) -> dict[str, int]:
        """This rank's position on each axis."""
        return {axis: group.rank for axis, group in self._groups.items()}

    def shift(
        self, axis: str, step: int = 1, periodic: bool = False
    ) -> tuple[int | None, int | None]:
        """Find this rank's partners when all pass something along an axis. It sends nothing.

        Args:
            axis: The axis's name.
            step: How many positions the data moves. A negative one moves it towards position 0.
            periodic: Whether the axis is a ring.

        Returns:
            `(src, dst)`, as ranks of the group that the mesh was made from. Past an edge there is
            None, which `send`, `recv` and `sendrecv` take for no peer.

        Raises:
            TypeError, ValueError: `step` is no integer, or the mesh has no such axis.
        """
        if axis not in self._groups:
            raise ValueError(f"this mesh has no axis {axis!r}, only {', '.join(self._groups)}")
        step = parse_integer(step, "step")
        position, length = self._groups[axis].rank, self._groups[axis].size

        def rank_at(moved: int) -> int | None:
            if not (periodic or 0 <= moved < length):
                return None
            rank = 0
            for name, group in self._groups.items():
                rank = rank * group.size + (moved % length if name == axis else group.rank)
            return rank

        return rank_at(position - step), rank_at(position + step)

    def __getitem__(self, axis: str) -> ProcessGroup:
        return self._groups[axis]

    def __getattr__(self, axis: str) -> ProcessGroup:
        groups: dict[str, ProcessGroup] = vars(self).get("_groups", {})
        if axis not in groups:
            raise AttributeError(f"this mesh has no axis {axis!r}, only {', '.join(groups)}")
        return groups[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        axes = (f"{axis} {group.rank} of {group.size}" for axis, group in self._groups.items())
        return f"<Mesh {', '.join(axes)}>"


def mesh(group: ProcessGroup, /, **axes: int) -> Work[Mesh]:
    """Lay a group's ranks out on named axes. All of them must call.

    Args:
        group: Its ranks fill the axes in C order, so neighbours share a group along the last one.
        axes: The length of each. One may be -1, for whatever the others leave.

    Returns:
        A Work for the `Mesh`.

    Raises:
        TypeError, ValueError: The ranks do not fill the axes. The others get a `MismatchError`.
        MismatchError: From the Work, if the ranks gave different axes.

    Cancelling ends only the wait.
    """
    require_group(group)
    try:
        lengths = _lengths(axes, group.size)
    except (TypeError, ValueError) as error:
        for _ in range(1 + len(axes)):  # As many turns as the other ranks take.
            refuse(group, "split", error)
        raise
    agreement = Agreement(group, lengths)
    splits, stride = {}, group.size
    for axis, length in lengths.items():
        stride //= length
        position = group.rank // stride % length
        splits[axis] = group.split(group.rank - position * stride, position, sync_op=False)

    def finish() -> Mesh:
        agreement.require(f"mesh({_spelled(lengths)})", "Give all the same axes in the same order.")
        groups = {axis: own for axis, split in splits.items() if (own := split.result())}
        for axis, own in groups.items():
            name_group(own, axis)
        return Mesh(groups)

    return after_all(group, [agreement.work, *splits.values()], finish)


def _spelled(axes: Mapping[str, int]) -> str:
    return ", ".join(f"{axis}={length}" for axis, length in axes.items())


def _lengths(axes: Mapping[str, int], size: int) -> dict[str, int]:
    if not axes:
        raise TypeError("mesh needs the length of each axis, as in mesh(world, dp=2, tp=2)")
    lengths = {axis: operator.index(length) for axis, length in axes.items()}
    unknown = [axis for axis, length in lengths.items() if length < 1]
    if len(unknown) > 1 or any(lengths[axis] != -1 for axis in unknown):
        raise ValueError(f"lengths must be positive, or -1 for one axis; not {_spelled(axes)}")
    for axis in unknown:
        lengths[axis] = size // -math.prod(lengths.values())
    if math.prod(lengths.values()) != size:
        raise ValueError(f"{size} ranks do not fill a mesh of {_spelled(axes)}")
    return lengths
