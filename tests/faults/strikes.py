"""The faults that the ranks of `rank.py` bring on themselves."""

import asyncio
import contextlib
import ctypes
import json
import os
import signal
import sys
import threading
import time

import numpy as np

import aiocoll

TIMEOUT = 1.0
# Several chunks, but not hundreds: on a busy machine, each waits for a time slice.
LONGEST = 12_000 if "chunk_bytes" in os.environ.get("_AIOCOLL_TUNING", "") else 120_000
FREEZE_SECONDS = 8.0
LAST_WORDS = 40  # Of 64 kB each: more than a link holds.


def say(**event):
    os.write(1, json.dumps(event).encode() + b"\n")


def signal_self_after(signum, seconds):
    """Through a kernel timer, which strikes anywhere, and also while the process is stopped."""
    libc, timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, signum, 0)
    when = (ctypes.c_long * 4)(0, 0, int(seconds), max(1, int(seconds % 1 * 1e9)))
    assert libc.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, when, None) == 0


def stop_self(after, seconds):
    signal_self_after(signal.SIGCONT, after + seconds)
    signal_self_after(signal.SIGSTOP, after)


# Ways to wait. Each takes a Work, or a function that starts a receive.


async def plainly(work):
    return await (work() if callable(work) else work)


def impatiently(rng):
    async def wait(work):
        """Cancels the wait, and tries again. A receive is started anew each time."""
        for seconds in (0, rng.uniform(0, 0.0005), rng.uniform(0, 0.005)):
            try:
                async with asyncio.timeout(seconds):
                    return await plainly(work)
            except TimeoutError as error:
                if isinstance(error, aiocoll.OperationTimeout):
                    raise
                if not wait.has_cancelled:
                    wait.has_cancelled = True
                    say(fault="cancel")
        return await plainly(work)

    wait.has_cancelled = False
    return wait


def with_ctrl_c(rng):
    is_armed = False

    def interrupt(*_):
        if is_armed:
            raise KeyboardInterrupt

    async def wait(start):
        nonlocal is_armed
        work = start() if callable(start) else start
        try:
            is_armed = True
            signal_self_after(signal.SIGINT, rng.uniform(1e-6, 3e-4))
            with contextlib.suppress(aiocoll.CommunicationError):  # The next wait raises it again.
                work.wait()
            is_armed = False
        except KeyboardInterrupt:
            is_armed = False
            say(fault="ctrl_c")
        return await (start() if work.cancelled() else work)

    def report(unraisable):
        """Python drops a Ctrl-C that strikes in a finalizer."""
        if unraisable.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report
    signal.signal(signal.SIGINT, interrupt)
    return wait


def inject(kind, rng):
    """Returns the way to wait in this step."""
    if kind in ("cancel", "ctrl_c"):
        return impatiently(rng) if kind == "cancel" else with_ctrl_c(rng)
    say(fault=kind)
    soon, long = rng.uniform(0, 0.003), rng.choice([0.01, 0.2, 1.1 * TIMEOUT, 4 * TIMEOUT])
    if kind == "delay":
        time.sleep(long)
    elif kind in ("kill", "terminate"):
        signal_self_after(signal.SIGKILL if kind == "kill" else signal.SIGTERM, soon)
    else:
        stop_self(soon, FREEZE_SECONDS if kind == "freeze" else long + 0.1)
    return plainly


# What all members do at once. None of it may cause an error in the steps that follow.


async def suspend(group, rng):
    """The whole job stops for longer than the timeout of a call that all but one rank are in."""
    timeout, moment = 4 * TIMEOUT, await group.all_reduce(time.monotonic(), "max") + 0.2
    stop_self(max(0, moment - time.monotonic()), timeout + 0.3)
    if group.rank == rng.randrange(group.size):
        say(fault="suspend")
        time.sleep(max(0, moment - time.monotonic() + timeout + 0.3 + rng.uniform(0, 0.01)))
    await group.barrier(timeout=timeout)


async def withdraw(group, rng):
    """Receives are cancelled before, while and after their messages arrive."""
    lengths = [rng.choice([1, 9000, LONGEST]) for _ in range(3)]
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    sends = [group.send(np.full(n, index), after, 1000) for index, n in enumerate(lengths)]
    receives = [group.recv(np.empty(n, int), before, 1000) for n in lengths]
    await asyncio.sleep(rng.choice([0, 0.0005, 0.01]))
    assert all(receive.cancel() for receive in reversed(receives))
    for index, length in enumerate(lengths):
        message = await group.recv(np.empty(length, int), before, 1000)
        assert (message == index).all(), "a cancelled receive changed the order"
    await aiocoll.Work.all(sends)
    if group.rank == 0:
        say(fault="withdraw")


async def deadlock(group, rng):
    """Some ranks each receive from the next, and block."""
    cycle = rng.sample(range(group.size), rng.randint(2, group.size))
    if group.rank in cycle:
        try:
            group.recv_object(cycle[cycle.index(group.rank) - 1], 1001, sync_op=True)
        except aiocoll.DeadlockError as error:
            assert error.ranks == sorted(cycle), error
        else:
            raise AssertionError("a message came that nobody sent")
    await group.barrier(timeout=60)
    if group.rank == 0:
        say(fault="deadlock")


TOGETHER = {"suspend": suspend, "withdraw": withdraw, "deadlock": deadlock}


# Ways to end, with every group still open.


class PlannedError(Exception):
    pass


def throw(error):
    raise error


ENDINGS = {
    "return": lambda: None,
    "exec": lambda: os.execlp("true", "true"),
    "os._exit": lambda: os._exit(0),
    "sys.exit": lambda: sys.exit(3),
    "SystemExit": lambda: throw(SystemExit(3)),
    "exception": lambda: throw(PlannedError()),
    "KeyboardInterrupt": lambda: throw(KeyboardInterrupt("planned")),
}
FAILURES = {"sys.exit": 3, "SystemExit": 3, "exception": 1, "KeyboardInterrupt": 130}


def end(kind, post, witness):
    def listen(_=None):
        with contextlib.suppress(aiocoll.CommunicationError):
            post.recv_object(witness, tag=1)

    # Python joins these, so only a failure may end their waits.
    threading.Thread(target=listen, daemon=kind not in FAILURES).start()
    if kind in FAILURES:
        post.send(b"", None).then(listen)
    sys.excepthook = lambda *_: None
    for number in range(LAST_WORDS):
        post.send(np.full(8000, number), witness)
    say(fault=kind, ended=post.rank)
    ENDINGS[kind]()


def read_last_words(post):
    """Until every other rank has gone."""
    for source in set(range(post.size)) - {post.rank}:
        count = 0
        with contextlib.suppress(aiocoll.PeerFailedError):
            while (post.recv(np.empty(8000, int), source).result() == count).all():
                count += 1
        say(source=source, last_words=count)
