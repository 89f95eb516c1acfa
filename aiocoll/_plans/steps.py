"""The vocabulary of plans, and their encoding as the records of engine.h."""

import enum
from array import array
from collections.abc import Sequence
from typing import NamedTuple

_LOCAL = -1
_PARTIAL, _ANSWERED = 1, 2
EVERY_RANK = -1
INPUT, OUTPUT = 0, 1
SCRATCH = -1  # A view as large as the input, for plans of small collectives.


class Topology(NamedTuple):
    """A rank's place in its group."""

    rank: int
    size: int
    hosts: tuple[int, ...] | None = None  # Each member's, if the group has several.


class Port(NamedTuple):
    peer: int
    number: int
    part: int = 0
    span: int = 1
    parts: int = 1
    flags: int = 0


def local(view: int, part: int = 0, parts: int = 1, span: int = 1) -> Port:
    """`span` pieces of one of the call's arrays, from piece `part` of `parts` on."""
    return Port(_LOCAL, view, part, span, parts)


def remote(peer: int, channel: int = 0, *, partial: bool = False, answered: bool = False) -> Port:
    """A stream to or from a member. A plan may use a channel once in each direction per peer.

    A `partial` one carries an unfinished reduction: not yet divided, nor rounded to 16 bits. An
    `answered` one comes from the piece that the peer's result is to replace.
    """
    return Port(peer, channel, flags=_PARTIAL * partial | _ANSWERED * answered)


class Action(enum.IntEnum):
    """What a step with no ports does, in an uneven collective."""

    NONE = 0
    CHECK_LABELS = 1
    SIZE_OUTPUTS = 2


class Step(NamedTuple):
    """Folds its inputs, from left to right, into each of its outputs, a chunk at a time.

    It has one local port, or one on each side. It has at most one output for a peer, and at most
    one partial output.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    terms: int = 0  # The ranks that its result covers, if some input is partial.
    trails: bool = False  # It overwrites what the step before it sends, so it stays behind that.
    guard: tuple[int, int] = (0, -1)  # A view and an offset: it is skipped if that byte is 0.
    action: Action = Action.NONE


class Inlining(NamedTuple):
    """How to finish from view 0 of each rank, when that travelled with the handshake."""

    uses: range = range(0)  # The ranks whose data this rank needs.
    output: int = 0
    reduces: bool = False  # Or else joins.
    part: int = 0  # Of each rank's data, counted in the length that the output takes from it.
    root: int = EVERY_RANK  # Who contributes.


Phases = Sequence[Sequence[Step]]  # The steps of one run together, once the last has finished.


def into_output(phases: Phases) -> Phases:
    """From a plan that works in place, one that writes the output view and leaves the input."""
    in_place = _LOCAL, INPUT

    def redirected(step: Step) -> Step:
        outputs = [p._replace(number=OUTPUT) if p[:2] == in_place else p for p in step.outputs]
        return step._replace(outputs=[p._replace(flags=p.flags & ~_ANSWERED) for p in outputs])

    return [[*map(redirected, phase)] for phase in phases]


def encode(phases: Phases, inlining: Inlining, *, has_partials: bool = False) -> bytes:
    """`has_partials` sets the size of chunks, so it must be the same on every rank."""
    uses, output, reduces, part, root = inlining
    steps = [(step, index == 0) for phase in phases for index, step in enumerate(phase)]
    ports = [port for step, _ in steps for port in (*step.inputs, *step.outputs)]
    has_scratch = any(port[:2] == (_LOCAL, SCRATCH) for port in ports)
    words = [root, uses.start, uses.stop - 1, part, reduces, output]
    words += [has_partials, has_scratch, len(steps), len(ports)]
    first_port = 0
    for (inputs, outputs, terms, trails, guard, action), begins_phase in steps:
        words += [first_port, len(inputs), len(outputs), terms or len(inputs), trails, begins_phase]
        words += [*guard, action]
        first_port += len(inputs) + len(outputs)
    return array("i", words + [word for port in ports for word in port]).tobytes()
