"""Both ends of a connection prove that they know the secret, before either reads anything else.

    caller:  "aiocoll\\n", version, purpose, nonce
    callee:  the same
    caller:  HMAC(secret, "caller" + both greetings)
    callee:  HMAC(secret, "callee" + both greetings), or zeros if the caller's was wrong

The caller goes first, so a stranger gets nothing from a listener to try guesses on. Every version
must keep the greeting as it is.
"""

import asyncio
import enum
import hmac
import os
import secrets
import socket
import struct
from typing import Any

from aiocoll._errors import CommunicationError

# Of all that ranks say to each other: start-up, frames, notices and the codes of op types.
PROTOCOL_VERSION = 1
_MAGIC = b"aiocoll\n"
_GREETING = struct.Struct("!8sHH32s")
_PROOF_BYTES = 32


class Purpose(enum.IntEnum):
    RENDEZVOUS = 1
    LISTENER = 2
    LINK = 3
    DOCTOR = 4


WHAT_IS_THERE = {
    Purpose.RENDEZVOUS: "rank 0 of an init(address=...)",
    Purpose.LISTENER: "a listen(), which is for connect()",
    Purpose.LINK: "a rank's port for its own job",
    Purpose.DOCTOR: "an aiocoll doctor --listen",
}


class RefusedError(CommunicationError):
    """The two ends differ in secret or version, so trying again is no use."""


class StrangerError(OSError):
    """Something else is at the other end."""

    purpose: Purpose | None = None  # If it is aiocoll, after all.


def find_secret(given: Any) -> bytes:
    """Empty if there is none. A secret that comes from a file often ends in a line break."""
    secret = os.environ.get("AIOCOLL_SECRET", "") if given is None else given
    if not isinstance(secret, str | bytes):
        raise TypeError(f"secret must be a string or bytes, not {type(secret).__name__}")
    return os.fsencode(secret.strip()) if isinstance(secret, str) else secret


def require_secret(given: Any, who: str) -> bytes:
    if secret := find_secret(given):
        return secret
    raise ValueError(
        f"{who} needs secret=, or AIOCOLL_SECRET, the same on every rank: whoever gets in can run "
        "code. Make one with secrets.token_hex()"
    )


def derive(secret: bytes, use: bytes) -> bytes:
    return hmac.digest(secret, use, "sha256")


async def read_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, count - len(data))):
            raise ConnectionResetError("the other end closed the connection")
        data += more
    return data


async def _read_greeting(connection: socket.socket) -> bytes:
    if await read_exactly(connection, len(_MAGIC)) != _MAGIC:
        raise StrangerError("what listens there is not aiocoll")
    return _MAGIC + await read_exactly(connection, _GREETING.size - len(_MAGIC))


def _new_greeting(purpose: Purpose) -> bytes:
    return _GREETING.pack(_MAGIC, PROTOCOL_VERSION, purpose, secrets.token_bytes(32))


def _check_greeting(greeting: bytes, purpose: Purpose) -> None:
    _, version, theirs, _ = _GREETING.unpack(greeting)
    if version != PROTOCOL_VERSION:
        raise RefusedError(
            f"it speaks version {version} of aiocoll's protocol, and this process version "
            f"{PROTOCOL_VERSION}. Install the same aiocoll on both"
        )
    if theirs != purpose:
        error = StrangerError(f"it is {WHAT_IS_THERE.get(theirs, 'something else')}")
        error.purpose = Purpose(theirs) if theirs in WHAT_IS_THERE else None
        raise error


def _check_proof(proof: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(proof, expected):
        raise RefusedError(
            "it has another secret. Give every process the same secret=, or AIOCOLL_SECRET"
        )


# Each message is far smaller than a new socket's buffer, so `send` takes it whole.
# Both functions return 32 bytes that only the two ends know.


async def prove_as_caller(connection: socket.socket, secret: bytes, purpose: Purpose) -> bytes:
    connection.send(own := _new_greeting(purpose), socket.MSG_NOSIGNAL)
    _check_greeting(other := await _read_greeting(connection), purpose)
    connection.send(derive(secret, b"caller" + own + other), socket.MSG_NOSIGNAL)
    proof = await read_exactly(connection, _PROOF_BYTES)
    _check_proof(proof, derive(secret, b"callee" + own + other))
    return derive(secret, b"shared" + own + other)


async def prove_as_callee(connection: socket.socket, secret: bytes, purpose: Purpose) -> bytes:
    other = await _read_greeting(connection)
    connection.send(own := _new_greeting(purpose), socket.MSG_NOSIGNAL)
    _check_greeting(other, purpose)
    proof = await read_exactly(connection, _PROOF_BYTES)
    try:
        _check_proof(proof, derive(secret, b"caller" + other + own))
    except RefusedError:
        connection.send(bytes(_PROOF_BYTES), socket.MSG_NOSIGNAL)
        raise
    connection.send(derive(secret, b"callee" + other + own), socket.MSG_NOSIGNAL)
    return derive(secret, b"shared" + other + own)
