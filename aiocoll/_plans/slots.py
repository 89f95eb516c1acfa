"""An all_to_all of packets across hosts, without a message from every rank to every rank.

Slots of one size go round in logarithmically many rounds. Each holds a small packet, or else says
that its packet follows by itself.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from aiocoll._arrays import adapters
from aiocoll._arrays.dtypes import Array
from aiocoll._optypes import Request
from aiocoll._plans.multi_host import bruck
from aiocoll._plans.one_host import others
from aiocoll._plans.select import Topology
from aiocoll._plans.steps import INPUT, Phases, Step, encode, local, remote

_ROOM = 254
_SLOT = np.dtype([("follows", "?"), ("length", "u1"), ("packet", "u1", _ROOM)])
_DIRECT = 32  # A channel above those of the rounds.


def phases(rank: int, size: int) -> Phases:
    """The inputs are the slots, and then a packet for each rank; so are the outputs."""
    arrived, direct = 1 + size, []
    for peer in [*others(rank, size), rank]:
        packet, target = local(1 + peer), local(arrived + 1 + peer)
        follows = peer * _SLOT.itemsize
        if peer == rank:
            direct.append(Step([packet], [target], guard=(INPUT, follows)))
        else:
            direct.append(Step([packet], [remote(peer, _DIRECT)], guard=(INPUT, follows)))
            direct.append(Step([remote(peer, _DIRECT)], [target], guard=(arrived, follows)))
    return [*bruck(rank, size, arrived), direct]


@lru_cache(16)
def _plan(rank: int, size: int) -> bytes:
    return encode(phases(rank, size), None)


def all_to_all(
    signature: str,
    topology: Topology,
    packets: Sequence[Array],
    finish: Callable[[list[memoryview]], Any],
) -> Request:
    sent, arrived = np.zeros(topology.size, _SLOT), np.empty(topology.size, _SLOT)
    sent["follows"] = [packet.size > _ROOM for packet in packets]
    for target in np.flatnonzero(~sent["follows"]).tolist():
        data = np.frombuffer(adapters.as_bytes(packets[target]), np.uint8)
        sent["length"][target], sent["packet"][target, : data.size] = data.size, data
    own = np.empty(packets[topology.rank].size, np.uint8)

    def unpack(direct: list[memoryview]) -> Any:
        direct = [*direct[: topology.rank], own.data, *direct[topology.rank :]]
        # Copies, which are aligned for any dtype.
        return finish(
            [
                packet if slot["follows"] else slot["packet"][: slot["length"]].copy().data
                for slot, packet in zip(arrived, direct, strict=True)
            ]
        )

    outputs = [own if source == topology.rank else None for source in range(topology.size)]
    inputs, plan = [sent.view(np.uint8), *packets], _plan(topology.rank, topology.size)
    return Request(signature, None, inputs, [arrived.view(np.uint8), *outputs], plan, unpack)
