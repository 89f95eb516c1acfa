"""The vocabulary of plans, and their encoding as the records of engine.h."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

_LOCAL = -1
EVERY_RANK = -1


class Port(NamedTuple):
    peer: int
    number: int
    part: int
    parts: int


def local(view: int, part: int = 0, parts: int = 1) -> Port:
    """Piece `part` of `parts` of one of the call's arrays."""
    return Port(_LOCAL, view, part, parts)


def remote(peer: int, channel: int = 0) -> Port:
    """A stream to or from a member. A plan may use a channel once in each direction per peer."""
    return Port(peer, channel, 0, 1)


class Step(NamedTuple):
    """Folds its inputs, from left to right, into each of its outputs, a chunk at a time.

    It has at least one local port, and at most one on each side.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    after: int = -1  # The number of a step that must stay ahead of this one.


class Shortcut(NamedTuple):
    """How to finish from view 0 of each rank, when that was small enough to ride on the opening."""

    uses: range = range(0)  # The ranks whose data this rank needs.
    output: int = 0
    reduces: bool = False  # Or else joins.
    part: int = 0  # Of each rank's data, counted in the length that the output takes from it.
    root: int = EVERY_RANK  # Who contributes.


def encode(steps: Sequence[Step], shortcut: Shortcut | None) -> bytes:
    uses, output, reduces, part, root = shortcut or Shortcut()
    ports = [port for step in steps for port in (*step.inputs, *step.outputs)]
    words = [shortcut is not None, root, uses.start, uses.stop - 1, part, reduces, output]
    words += [len(steps), len(ports)]
    first_port = 0
    for inputs, outputs, after in steps:
        extent = next(port for port in (*inputs, *outputs) if port.peer == _LOCAL)
        words += [*extent, first_port, len(inputs), len(outputs), after]
        first_port += len(inputs) + len(outputs)
    return array("i", words + [word for port in ports for word in port]).tobytes()
