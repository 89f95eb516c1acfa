"""Damaged handshakes and frames. tests/sanitize runs these too; FUZZ_ROUNDS asks for more.

Damage to a payload gives a wrong answer, as it would under any library, so only what precedes the
payloads is damaged. No rank may crash or hang.
"""

import asyncio
import contextlib
import os
import random
import socket
import struct
import threading

import numpy as np
import pytest
from aiocoll.transports.tcp import _connector
from support import TINY, until

import aiocoll
from aiocoll._world import runtime, service
from aiocoll.testing import local_groups

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
PREFIX_BYTES = 48
WAYS = range(8)  # To harm a frame: cut it short, send it twice, or else damage a field.
# The offset and size of each field of a prefix: the link's two, and then the engine's header.
FIELDS = [(0, 4), (4, 4), (8, 1), (9, 1), (10, 2), (12, 4), (16, 8), (24, 8), (32, 8), (40, 8)]


def damaged(prefix, rng):
    offset, size = rng.choice(FIELDS)
    old = int.from_bytes(prefix[offset : offset + size], "little")
    flipped = old ^ 1 << rng.randrange(8 * size)
    new = rng.choice(
        [0, -1, old + 1, old - 1, old // 2, flipped, rng.randrange(20), rng.getrandbits(64)]
    )
    return prefix[:offset] + (new % 256**size).to_bytes(size, "little") + prefix[offset + size :]


def relay(source, target, rng, odds):
    """Some frames are damaged, cut short, sent twice, or sent in two parts."""
    with contextlib.suppress(OSError), source.makefile("rb") as stream:
        while len(prefix := stream.read(PREFIX_BYTES)) == PREFIX_BYTES:
            payload = stream.read(struct.unpack_from("I", prefix, 4)[0])
            frame, way = prefix + payload, rng.choice(WAYS) if rng.random() < odds else None
            if way == 0:
                length = rng.randrange(len(payload) + 1)
                frame = prefix[:4] + struct.pack("I", length) + prefix[8:] + payload[:length]
            elif way == 1:
                frame *= 2
            elif way is not None:
                wrong = damaged(prefix, rng)
                length = struct.unpack_from("I", wrong, 4)[0]
                frame = wrong + (payload if length > 1 << 20 else payload[:length].ljust(length))
            cut = rng.randrange(len(frame))
            target.sendall(frame[:cut])
            target.sendall(frame[cut:])
    for end in (source, target):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def damaging_links(seed, odds):
    take, relays, ends = _connector.TcpLink._take, [], []

    def take_through_relays(link, peer, connection, *, has_dialled):
        if not has_dialled:
            wire = socket.socket(fileno=connection.detach())
            wire.setblocking(True)
            with socket.create_server(("127.0.0.1", 0)) as server:
                connection, inner = (
                    socket.create_connection(server.getsockname()),
                    server.accept()[0],
                )
            for end in (connection, inner):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ends.extend([wire, inner])
            for way, pair in enumerate([(wire, inner), (inner, wire)]):
                rng = random.Random(f"{seed} {link._rank} {peer} {way}")
                relays.append(threading.Thread(target=relay, args=(*pair, rng, odds), daemon=True))
                relays[-1].start()
        take(link, peer, connection, has_dialled=has_dialled)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_connector.TcpLink, "_take", take_through_relays)
        yield
    for thread in relays:
        thread.join(20)
    for end in ends:
        end.close()


def everything(world, length):
    right, left = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    for count in (3, length):
        yield world.all_reduce(np.ones(count))
        yield world.broadcast(np.ones(count), 0, name="named")
        yield world.all_gather(np.ones(count, "float16"))
        yield world.all_gather_v(np.ones(count + world.rank))
        yield world.send(np.ones(count), right)
        yield world.recv(np.empty(count), left)


async def survive(seed, odds, length):
    """Whether every operation succeeded. Its groups are aborted whatever is left."""
    with (
        damaging_links(seed, odds),
        contextlib.suppress(InterruptedError),
        local_groups(3, transport="tcp", timeout=20) as groups,
    ):
        works = [work for world in groups for work in everything(world, length)]
        waits = asyncio.gather(*works, return_exceptions=True)
        await asyncio.wait([waits], timeout=0.05 if odds else 20)
        raise InterruptedError
    outcomes = await asyncio.wait_for(waits, 20)
    await until(lambda: not runtime.running() and not service.closing_links())
    errors = [each for each in outcomes if isinstance(each, BaseException)]
    odd = [e for e in errors if not isinstance(e, aiocoll.CommunicationError | MemoryError)]
    assert not odd, repr(odd)
    return not errors


@pytest.mark.parametrize(("tuning", "length"), [("", 70_000), (TINY, 1500)], ids=["long", "tiny"])
@pytest.mark.parametrize("turn", range(ROUNDS))
async def test_damaged_frames_are_errors(monkeypatch, tuning, length, turn):
    monkeypatch.setenv("_AIOCOLL_TUNING", tuning)
    assert await survive(0, 0, length)
    assert not all([await survive(20 * turn + seed, 0.04, length) for seed in range(20)])


async def test_a_host_message_that_claims_to_be_on_a_device(monkeypatch):
    def on_a_device(prefix, _):
        is_long_rts = prefix[8] == 5 and not prefix[9] & 1
        return prefix[:9] + bytes([prefix[9] | 2 * is_long_rts]) + prefix[10:]

    monkeypatch.setitem(globals(), "damaged", on_a_device)
    monkeypatch.setitem(globals(), "WAYS", [2])
    assert not await survive(0, 1, 70_000)


@pytest.mark.parametrize("turn", range(ROUNDS))
async def test_damaged_handshakes_get_nobody_in(turn):
    rng = random.Random(turn)
    greeting = b"aiocoll\n\0\1\0\2" + bytes(32)

    def try_one(port):
        data = bytearray(greeting + rng.randbytes(rng.choice([0, 31, 32, 36, 5000])))
        for _ in range(rng.randrange(3)):
            data[rng.randrange(len(greeting))] = rng.randrange(256)
        with (
            contextlib.suppress(ConnectionError),
            socket.create_connection(("127.0.0.1", port), 20) as stranger,
        ):
            stranger.sendall(data[: rng.choice([len(data), rng.randrange(len(data))])])
            with contextlib.suppress(OSError):
                stranger.shutdown(socket.SHUT_WR)
            answer = b"".join(iter(lambda: stranger.recv(100), b""))
            assert answer[len(greeting) :] in (b"", bytes(32))  # Never a proof.

    with aiocoll.listen("127.0.0.1:0", secret="s") as listener, local_groups(1) as (member,):
        for _ in range(500):
            try_one(int(listener.address.split(":")[1]))
        assert listener.waiting == 0
        joining = aiocoll.connect(listener.address, secret="s")
        for world in await asyncio.gather(member.accept(listener, wait=20), joining):
            assert world.size == 2
            world.close()
