"""One host's process in churn.py. It sums for as long as it is in a majority, and then comes back.

It reports each step as a line of JSON. SIGUSR1 makes it abort its group, and connect again.
"""

import asyncio
import gc
import json
import os
import secrets
import signal
import sys
import time

import numpy as np

import aiocoll

HOST, HOSTS, IS_FOUNDER = int(os.environ["TEST_HOST"]), int(sys.argv[1]), sys.argv[2] == "founder"
ADDRESSES = [f"10.0.0.{host + 1}:29600" for host in range(HOSTS)]
TIMEOUT = 2.0
LENGTHS = (1, 1, 1, 1000, 1, 1, 1, 100_000)
FAILURES = (aiocoll.PeerFailedError, aiocoll.OperationTimeout)
leaves = []


def report(**fields):
    os.write(1, json.dumps(fields).encode() + b"\n")


def resources():
    with open("/proc/self/statm") as pages:
        memory = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")] + [memory]


async def take_step(group, step, name):
    """Two collectives, so that every member has answered since the step began."""
    began = time.monotonic()
    table = await group.all_gather(np.array([HOST, step, name]), timeout=TIMEOUT)
    first_done, hosts, step = time.monotonic(), table[:, 0], int(table[:, 1].max()) + 1
    pattern = np.arange(LENGTHS[step % len(LENGTHS)]) + step
    total = await group.all_reduce(pattern << HOST, timeout=TIMEOUT)
    is_right = bool((total == pattern * (1 << hosts).sum()).all())
    facts = {"group": int(table[0, 2]), "hosts": hosts.tolist(), "is_right": is_right}
    report(**facts, began=began, first_done=first_done, done=time.monotonic(), uses=resources())
    return step


async def be_a_member(group, listener):
    step, name = 0, secrets.randbits(60)
    try:
        while not leaves:
            try:
                began = time.monotonic()
                if successor := await group.accept(listener, timeout=TIMEOUT):
                    report(pause=time.monotonic() - began)
                else:
                    step = await take_step(group, step, name)
                    await asyncio.sleep(0.005)
            except FAILURES:
                successor = await group.shrink(min_size=HOSTS // 2 + 1, timeout=TIMEOUT)
            if successor:
                group, name = successor, secrets.randbits(60)
    except FAILURES as error:
        print(error, file=sys.stderr)
    group.abort()


async def main():
    gc.freeze()
    signal.signal(signal.SIGUSR1, lambda *_: leaves.append(True))
    if IS_FOUNDER:
        joining = aiocoll.init_async(address="node0:29500", rank=HOST, size=HOSTS)
    else:
        joining = aiocoll.connect(ADDRESSES)
    while True:
        report(is_outside=True)
        group = [await joining]
        report(is_outside=False)
        leaves.clear()
        with aiocoll.listen(ADDRESSES[HOST]) as listener:
            await be_a_member(group.pop(), listener)
        joining = aiocoll.connect(ADDRESSES)


asyncio.run(main())
