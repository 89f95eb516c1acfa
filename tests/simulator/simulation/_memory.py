"""Device and pinned memory: addresses, the pool, poison, and the check for races."""

import bisect
import collections
from typing import NamedTuple

import numpy as np

from simulation import _process, _streams
from simulation._process import lock

POISON = 0xFF  # NaN in every float type, and -1 or the largest value in every integer type.
_FIRST_ADDRESS = 0xDE << 48  # Above all that Linux maps, so the host cannot touch it.
_GRAIN = 512

_next_address = _FIRST_ADDRESS
_addresses = []  # Sorted.
_blocks = {}
_free_lists = collections.defaultdict(list)  # By queue and capacity.


def address_of(array):
    return array.__array_interface__["data"][0]


class Access(NamedTuple):
    """It holds the bytes, but not the allocation: pending work keeps no array alive."""

    block: "Block"
    generation: int
    view: np.ndarray
    is_write: bool


class Block:
    """Pinned memory has no `home`, and its address is real."""

    def __init__(self, capacity, device, home=None):
        global _next_address
        self.bytes = np.full(capacity, POISON, np.uint8)
        self.host_address = self.address = address_of(self.bytes)
        if home is not None:
            self.address, _next_address = _next_address, _next_address + capacity + _GRAIN
        self.size, self.device, self.home = capacity, device, home
        self.generation = 0  # How often it has been freed.
        self.is_free = False
        self._history = {}  # The last access of each queue to each region, if not known to be over.
        bisect.insort(_addresses, self.address)
        _blocks[self.address] = self

    def __str__(self):
        kind = "pinned" if self.home is None else "device"
        return f"the {self.size} bytes of {kind} memory at {self.address:#x}"

    def _forget_known(self):
        self._history = {key: seen for key, seen in self._history.items() if not seen[0].is_known}

    @property
    def is_idle(self):
        return all(operation.is_known for operation, _, _ in self._history.values())

    def admit(self, access, operation):
        """Notes the access, and returns the violation that it is, if any."""
        if access.generation != self.generation:
            return "freed", f"{operation} uses {self}, which were freed"
        self._forget_known()
        view, fault = access.view, None
        for other, other_view, other_writes in self._history.values():
            conflicts = (access.is_write or other_writes) and not other.precedes(operation.clock)
            if conflicts and np.shares_memory(view, other_view):
                verbs = ("reads", "writes")
                fault = (
                    "race",
                    f"{operation} {verbs[access.is_write]} what {other} {verbs[other_writes]}, "
                    f"with no event between them, in {self}",
                )
                break
        region = address_of(view), view.shape, view.strides, view.itemsize
        self._history[operation.queue, region, access.is_write] = operation, view, access.is_write
        return fault

    def free(self):
        self._forget_known()
        self.generation += 1
        self.is_free = True
        users = {}
        for operation, _, _ in sorted(self._history.values(), key=lambda seen: seen[0].tick):
            users[operation.queue] = operation
        clock = {} if self.home is None else _streams.clock_after(_streams.frontier(self.home))
        if early := [user for user in users.values() if not user.precedes(clock)]:
            _process.note("freed", f"{self} were freed, though {early[0]} may still use them")
            users = {}
        # The next owner must come after these, whichever bytes it uses.
        self._history = {queue: (user, self.bytes, True) for queue, user in users.items()}
        self._poison_after({user for user in users.values() if not user.is_done})
        if self.home is None:
            self.unmap()
        else:
            _free_lists[self.home, len(self.bytes)].append(self)

    def _poison_after(self, users):
        def leave(user):
            users.discard(user)
            if not users:
                self.bytes.fill(POISON)

        for user in users:
            user.when_done.append(lambda user=user: leave(user))
        leave(None)

    def unmap(self):
        del _addresses[bisect.bisect_left(_addresses, self.address)], _blocks[self.address]

    def view(self, address, shape, dtype, strides=None):
        try:
            return np.ndarray(
                shape, dtype, self.bytes[: self.size], address - self.address, strides
            )
        except (TypeError, ValueError):
            what = f"{np.dtype(dtype)}{list(shape)} at {address:#x}"
            site = _process.call_site()
            raise _process.fatal("pointer", f"{what} reaches outside {self}, at {site}") from None


def allocate(size, queue):
    capacity = -(-size // _GRAIN) * _GRAIN
    with lock:
        _process.settle()
        spare = _free_lists.get((queue, capacity))
        block = spare.pop() if spare else Block(capacity, queue.device, queue)
        block.size, block.is_free = size, False
        return block


def allocate_pinned(size, device):
    with lock:
        _process.settle()
        return Block(size, device)


def find(address):
    with lock:
        _process.settle()
        index = bisect.bisect_right(_addresses, address) - 1
        block = _blocks[_addresses[index]] if index >= 0 else None
        return block if block and address < block.address + len(block.bytes) else None


def live_block(address, name):
    block = find(address)
    if block is None:
        text = f"{name} got {address:#x}, which is neither device nor pinned memory"
        raise _process.fatal("pointer", f"{text}, at {_process.call_site()}")
    if block.is_free:
        raise _process.fatal(
            "freed", f"{name} got {block}, which are free, at {_process.call_site()}"
        )
    return block


def check_alignment(address, dtype, name):
    if address % dtype.itemsize:
        raise _process.fatal("pointer", f"{name} got {dtype} at the misaligned {address:#x}")


def access_at(address, count, dtype, name, *, is_write):
    block = live_block(address, name)
    check_alignment(address, dtype, name)
    return Access(block, block.generation, block.view(address, (count,), dtype), is_write)


def used_bytes():
    with lock:
        _process.settle()
        return sum(len(b.bytes) for b in _blocks.values() if b.home is not None and not b.is_free)


def reset():
    """Live blocks stay: a fixture of wider scope may hold them."""
    for blocks in _free_lists.values():
        for block in blocks:
            block.unmap()
    _free_lists.clear()
