"""One rank of a random program that injects its own faults. `drive.py` starts and judges it.

Every operation must give the right answer or a documented error. After an error the survivors
shrink, agree on where to go on, and continue.
"""

import asyncio
import contextlib
import gc
import json
import multiprocessing
import os
import random
import sys
import time

import numpy as np
import strikes
from strikes import say

import aiocoll
from aiocoll import _lowlevel

gc.freeze()  # A faster exit.

STEPS = 60
LENGTHS = (0, 1, 40, 700, 9000, strikes.LONGEST)
EXPECTED_ERRORS = (aiocoll.PeerFailedError, aiocoll.OperationTimeout)


def data(step, world_rank, length):
    return (np.arange(length) + 1) * (world_rank + 1) + step


def check(result, expected):
    result = result.get() if hasattr(result, "get") else result
    if not np.array_equal(result, expected):
        raise AssertionError(f"wrong answer: {result} in place of {expected}")


async def perform(group, step, rng, wait, shared, timeout):
    """`rng` is the same on all members. `wait` awaits a collective or a send."""
    rank, size, length, root = (
        group.rank,
        group.size,
        rng.choice(LENGTHS),
        rng.randrange(group.size),
    )
    inputs = np.stack([data(step, member, length) for member in group.ranks])
    if shared is None:
        xp = sys.modules["cupy"]
        x = xp.asarray(np.repeat(inputs[rank], 1 + step % 2))[:: 1 + step % 2]
    else:
        xp, x = np, shared[:length] if step % 2 else np.empty(length, int)
        x[:] = inputs[rank]
    in_call = {"use_calc_stream": xp is not np and rng.random() < 0.5}
    match rng.randrange(12):
        case 0:
            check(await wait(group.all_reduce(x, **in_call)), inputs.sum(0))
        case 1:
            check(await wait(group.broadcast(x, root, **in_call)), inputs[root])
        case 2:
            check(await wait(group.all_gather(x)), inputs)
        case 3:
            check(await wait(group.scan(x, **in_call)), inputs[: rank + 1].sum(0))
        case 4:
            check(
                await wait(group.reduce(x, root)), inputs.sum(0) if rank == root else inputs[rank]
            )
        case 5:
            parts = await wait(group.all_to_all_v([x[target:] for target in range(size)]))
            check(xp.concatenate(parts), inputs[:, rank:].ravel())
        case 6:
            names = random.Random(rank).sample("abcd", 4)
            works = [wait(group.all_reduce(x + ord(name), "max", name=name)) for name in names]
            results = await asyncio.gather(*works, return_exceptions=True)
            for name, result in zip(names, results, strict=True):
                if isinstance(result, BaseException):
                    raise result
                check(result, inputs.max(0) + ord(name))
        case 7:
            sending = group.send(x.copy(), (rank + 1) % size, step, timeout=timeout)
            out = xp.empty_like(x)
            await wait(lambda: group.recv(out, (rank - 1) % size, step, timeout=timeout))
            check(out, inputs[rank - 1])
            await wait(sending)
        case 8:
            async with await wait(group.split(rank % 2)) as half:
                gather = half.all_gather_object if xp is np else half.all_gather
                check(await wait(gather(x)), inputs[rank % 2 :: 2])
        case 9:
            expected = inputs[:, rank:].ravel()
            out = xp.empty(len(expected), int) if rank % 2 else None
            parts = await wait(group.all_to_all_v([x[target:] for target in range(size)], out=out))
            check(xp.concatenate(parts) if out is None else out, expected)
        case 10:
            both = aiocoll.Work.all([group.all_gather_v(x[rank:]), group.scan(x, out=x.copy())])
            parts, sums = await wait(both)
            check(xp.concatenate(parts), np.concatenate([inputs[r, r:] for r in range(size)]))
            check(sums, inputs[: rank + 1].sum(0))
        case 11:
            ends = (rank + 1) % size, xp.empty_like(x), (rank - 1) % size
            shift = group.sendrecv(x, *ends, step, timeout=timeout, **in_call)
            check(await shift, inputs[rank - 1])


def leave_behind(group, survivors):
    """Closes a group whose links to the ranks that were left out are full."""
    for member, peer in enumerate(group.ranks):
        if peer not in survivors.ranks:
            with contextlib.suppress(aiocoll.PeerFailedError):
                for _ in range(300):
                    group.send(b"", member, STEPS, sync_op=True)
    began = time.monotonic()
    group.close()
    say(closed_in=time.monotonic() - began)


async def main(world, plan):
    """Returns the way in which this rank is to end, if that is one of its faults."""
    seed, on_device = plan["seed"], plan["options"] is not None
    group, step, generation = world, 0, 0
    own_rng = random.Random(f"{seed} {world.rank}")
    due = sorted((at, kind) for rank, at, kind in plan["faults"] if rank == world.rank)
    common = {at: kind for rank, at, kind in plan["faults"] if rank is None}
    if on_device:
        world.device.use()
    shared = None if on_device else await world.empty(max(LENGTHS), int, timeout=60)
    await world.barrier(timeout=60)
    while step < STEPS:
        kind = due.pop(0)[1] if due and due[0][0] <= step else None
        if kind in strikes.ENDINGS:
            return kind
        wait = strikes.plainly if kind is None else strikes.inject(kind, own_rng)
        try:
            if step < 0:
                step = await group.all_reduce(-step, "max")
                continue
            if step in common:
                rng = random.Random(f"{seed} {step} together")
                await strikes.TOGETHER[common[step]](group, rng)
            rng = random.Random(f"{seed} {step}")
            await perform(group, step, rng, wait, shared, plan["timeout"])
            step += 1
        except EXPECTED_ERRORS as error:
            named = error.ranks if isinstance(error, aiocoll.PeerFailedError) else error.missing
            say(error=type(error).__name__, ranks=[group.ranks[member] for member in named])
            try:
                survivors = await group.shrink()
            except aiocoll.OperationTimeout:
                say(left_out=world.rank)
                return None
            generation += 1
            say(rank=world.rank, generation=generation, parent=group.ranks, members=survivors.ranks)
            leave_behind(group, survivors) if plan["closes"] else group.abort()
            group, step = survivors, step if step < 0 else -step - 1
    say(finished=world.rank)
    return None


def play(plan, **place):
    def join(name, **options):
        rendezvous = {"rendezvous": f"{name} {plan['parent']}"} if place else {}
        return aiocoll.init(**rendezvous, **place, **options)

    post = join("post", timeout=120)  # On a busy machine, ranks start far apart.
    world = join("world", timeout=plan["timeout"], **plan["options"] or {})
    if (ending := asyncio.run(main(world, plan))) is not None:
        strikes.end(ending, post, plan["witness"])
    elif post.rank == plan["witness"]:
        for group in _lowlevel.open_groups(world):
            group.close()
        strikes.read_last_words(post)
    time.sleep(0.01)  # A kill in the last step must still strike.


if __name__ == "__main__":
    plan = json.loads(sys.argv[1]) | {"parent": os.getpid()}
    if plan["start_method"] is None:
        play(plan)
    else:
        context, size = multiprocessing.get_context(plan["start_method"]), plan["size"]
        for rank in range(size):
            context.Process(target=play, args=[plan], kwargs={"rank": rank, "size": size}).start()
