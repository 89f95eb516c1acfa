"""Training that loses ranks to SIGKILL, and finishes with the right weights all the same.

    pip install .
    aiocoll run --keep-going -n 3 examples/resilient_training.py
    aiocoll run --keep-going -n 4 examples/resilient_training.py --kill 0:30 --kill 2:recovery

Each rank takes a share of every batch of a linear regression. When one dies, the survivors shrink
the group, agree on their step and weights again, and share the same batches among fewer ranks.

To take a restarted rank back, set AIOCOLL_SECRET and add `--address HOST:PORT`. Then start the rank
again, on any host, with `python examples/resilient_training.py --address HOST:PORT --rejoin`.
"""

import argparse
import contextlib
import os
import signal
import sys

import numpy as np

import aiocoll

FEATURES = 32
BATCH_SIZE = 96
STEPS = 60
LEARNING_RATE = 0.05
ROUNDING = 1e-9


def gradient_of(weights, step, rank=0, size=1):
    """Summed over one rank's share of the step's batch. Any rank can make any batch."""
    rng = np.random.default_rng(step)
    inputs = rng.normal(size=(BATCH_SIZE, FEATURES))
    targets = inputs @ np.linspace(-1, 1, FEATURES) + rng.normal(0, 0.1, BATCH_SIZE)
    inputs, targets = inputs[rank::size], targets[rank::size]
    return inputs.T @ (inputs @ weights - targets)


def descend(weights, gradient):
    return weights - LEARNING_RATE / BATCH_SIZE * gradient


async def catch_up(group, step, weights, full_size):
    """Everyone takes the state of whoever got furthest.

    An all_reduce that failed here may have succeeded elsewhere, which puts that rank one step
    ahead. A newcomer is at step -1.
    """
    steps = await group.all_gather(step)
    state = await group.broadcast_object((step, weights, full_size), int(steps.argmax()))
    if group.rank == 0 and len({*steps}) > 1:
        print(f"the ranks were at steps {steps.tolist()}; going on from {state[0]}")
    return state


async def train(group, step, full_size, maybe_die, options, listeners):
    weights, listener, wait = np.zeros(FEATURES), None, 0
    while True:
        try:
            step, weights, full_size = await catch_up(group, step, weights, full_size)
            while step < STEPS:
                if options.address and group.size < full_size:
                    if group.rank == 0 and listener is None:  # The old rank 0 may have died.
                        listener = listeners.enter_context(aiocoll.listen(options.address))
                    bigger, wait = await group.accept(listener, wait=wait), 0
                    if bigger:
                        group = bigger
                        break
                gradient = gradient_of(weights, step, group.rank, group.size)
                work = group.all_reduce(gradient)
                maybe_die(str(step))
                # A failed operation leaves its array undefined, so the weights stay out of it.
                step, weights = step + 1, descend(weights, await work)
            else:
                await group.barrier()  # Nobody leaves while another rank may need its last step.
                return group, weights
        except aiocoll.PeerFailedError:
            group, wait = await group.shrink(), options.wait
            maybe_die("recovery")


async def main(world, options):
    kills = options.kill or ([f"{world.size - 1}:{STEPS // 3}"] if world.size > 1 else [])

    def maybe_die(moment):
        if f"{world.rank}:{moment}" in kills:
            os.kill(os.getpid(), signal.SIGKILL)

    group, step = (await aiocoll.connect(options.address), -1) if options.rejoin else (world, 0)
    with contextlib.ExitStack() as listeners:
        group, weights = await train(group, step, world.size, maybe_die, options, listeners)

    alone = np.zeros(FEATURES)
    for step in range(STEPS):
        alone = descend(alone, gradient_of(alone, step))
    difference = np.abs(weights - alone).max()
    if group.rank == 0:
        print(f"finished {STEPS} steps on world ranks {group.ranks}")
        print(f"largest weight difference from training alone: {difference:.1e}")
    return None if difference <= ROUNDING else "FAILED: the weights differ by more than rounding"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train through the death of ranks.")
    parser.add_argument(
        "--kill",
        action="append",
        metavar="RANK:WHEN",
        help="kill a rank at a step, or at 'recovery'; may be repeated (default: the last rank, "
        "a third of the way through)",
    )
    parser.add_argument("--address", metavar="HOST:PORT", help="where restarted ranks come back")
    parser.add_argument("--wait", type=float, default=30, help="seconds to wait for one to do so")
    parser.add_argument("--rejoin", action="store_true", help="this is a restarted rank")
    arguments = parser.parse_args()
    if arguments.rejoin and not arguments.address:
        parser.error("--rejoin needs --address")
    sys.exit(aiocoll.run(lambda world: main(world, arguments)))
