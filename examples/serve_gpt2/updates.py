"""Moves weights from a trainer to a running server. Either job may die and start again.

The trainer's rank 0 listens, and the server's ranks connect. That makes a third world, the link,
in which the trainer is rank 0. A failure costs only the link: each job's own group is untouched.
"""

import asyncio
import math
import sys

import numpy as np
from model import by_layer

import aiocoll

TRAINER = 0
SECONDS_TO_RETRY = 1.0  # So that a wrong secret or model does not flood the log.


def summary(error):
    return f"{type(error).__name__}: {error}".partition("\n")[0]


class Publisher:
    """The trainer's end. `group` has only the rank that pushes."""

    def __init__(self, group, address, timeout):
        self.group, self.timeout = group, timeout
        self.listener, self.link = aiocoll.listen(address), None

    async def has_server(self):
        """Lets in a server that waits. It never waits for one."""
        self.link = self.link or await self.group.accept(self.listener)
        return self.link is not None

    async def push(self, version, weights):
        """Returns once the server gives new requests this version. An error drops the link."""
        link = self.link
        try:
            for rank in range(1, link.size):
                await link.send_object(version, rank, timeout=self.timeout)
            for layer in by_layer(weights).values():  # A broadcast crosses to each host once.
                await link.broadcast(layer, TRAINER, timeout=self.timeout)
            await link.barrier(timeout=self.timeout)  # Every rank has staged it.
            await link.barrier(timeout=self.timeout)  # The server has switched.
        except BaseException:
            self.link = None
            link.abort()
            raise

    async def aclose(self):
        self.listener.close()
        if self.link:
            await self.link.aclose()


async def subscribe(group, address, shard, scheduler):
    """The server's end, on every rank, until it is cancelled. Only rank 0 has a scheduler."""
    while True:
        try:
            # No deadline: the old weights serve for as long as the trainer is away or slow.
            async with await aiocoll.connect(address, group=group, timeout=math.inf) as link:
                async for message in link.messages(src=TRAINER):
                    await receive(link, message.data, shard, scheduler)
        except aiocoll.CommunicationError as error:
            if group.rank == 0:
                print(f"no trainer: {summary(error)}", file=sys.stderr, flush=True)
            await asyncio.sleep(SECONDS_TO_RETRY)


async def receive(link, version, shard, scheduler):
    # A new model, so a push that breaks off has written to nothing that serves.
    model, loop, copies = shard.model.blank(version), asyncio.get_running_loop(), []
    for layer, shapes in by_layer(model.shapes).items():
        weights = {name: np.empty(shape, "float32") for name, shape in shapes.items()}
        await link.broadcast(weights, TRAINER)
        # A thread cuts out this rank's share while the next layer arrives.
        copies.append(loop.run_in_executor(None, model.load, layer, weights.get))
    await asyncio.gather(*copies)
    shard.staged.append(model)
    await link.barrier()  # A broadcast may have failed on another rank. Then so does this.
    if scheduler:
        scheduler.switch_to(version)
    await link.barrier()
