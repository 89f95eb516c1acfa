"""The internal thresholds. Tests shrink them, so that small arrays take the large paths."""

import os
from dataclasses import dataclass

KIB, MIB = 1024, 1024 * 1024
VARIABLE = "_AIOCOLL_TUNING"


@dataclass(frozen=True)
class Tuning:
    chunk_bytes: int = 512 * KIB  # At most; a link may need less. A multiple of 64.
    inline_bytes: int = 64 * KIB  # All ranks' data together, to travel with the handshake.
    eager_bytes: int = 64 * KIB  # The largest send that need not wait for its receive.
    credit_bytes: int = 0  # Of such sends, per peer. 0: by the size of the job.
    frame_bytes: int = 0  # In shared memory; a multiple of 64. 0: by the ranks on the host.
    radix: int = 0  # Of the handshake. 0: by whether the group spans hosts.
    uncached_bytes: int = 16 * MIB  # An output of this size is written past the cache.
    placement: int = (
        0  # Its digits, over and over, are the hosts that plans take the ranks to have.
    )
    pairing_milliseconds: int = 20  # How long a half of a device sendrecv waits for the other.
    ranks_per_host: int = 0  # Pretends that there are several hosts.

    def shared(self) -> str:
        """Those that choose plans and frames, and so must be the same on every rank."""
        return f"thresholds {self.inline_bytes} {self.credit_bytes} {self.radix} {self.placement}"


def current() -> Tuning:
    settings = (item.split("=") for item in os.environ.get(VARIABLE, "").split(",") if item)
    return Tuning(**{name: int(value) for name, value in settings})
