"""The heat equation on a square plate, with the columns shared out among the ranks.

    pip install '.[examples]'
    aiocoll run -n 4 examples/heat_equation.py heat.png
    pip install mpich  # unless you have an MPI
    mpirun -n 2 python examples/heat_equation.py heat.png

In each step a rank swaps its edge columns with its neighbours. A column is a strided view, and is
sent and received as it is. At the end rank 0 solves the problem alone, to show that the result
is the same to the last bit, and draws it.
"""

import argparse
import sys

import numpy as np

import aiocoll
from aiocoll.parallel import mesh

POINTS = 96  # Along each side, inside a border that stays cold.
STEPS = 400
RATE = 0.2  # Diffusivity * dt / dx^2. The scheme is stable up to 0.25.


def initial_plate():
    """A hot disc and a warm bar."""
    y, x = np.mgrid[0 : 1 : (POINTS + 2) * 1j, 0 : 1 : (POINTS + 2) * 1j]
    disc = np.hypot(x - 0.35, y - 0.65) < 0.18
    bar = (abs(x - 0.55) < 0.35) & (abs(y - 0.25) < 0.06)
    return 100.0 * disc + 70.0 * bar


def diffuse(grid):
    """Advance everything inside the outermost rows and columns by one step."""
    around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
    grid[1:-1, 1:-1] += RATE * (around - 4 * grid[1:-1, 1:-1])


async def solve_together(world):
    """Return the inside of the plate on rank 0, and None elsewhere."""
    line = await mesh(world, x=world.size)
    mine = np.array_split(np.arange(1, POINTS + 1), world.size)[line.coords["x"]]
    strip = initial_plate()[:, mine[0] - 1 : mine[-1] + 2].copy()  # With a halo on either side.
    left, right = line.shift("x")  # None at an edge of the plate, so nothing moves there.

    for _ in range(STEPS):
        leftwards = world.sendrecv(strip[:, 1], left, strip[:, -1], right)
        rightwards = world.sendrecv(strip[:, -2], right, strip[:, 0], left)
        await aiocoll.Work.all([leftwards, rightwards])
        diffuse(strip)

    # gather_v lets axis 0 differ, and it is the number of columns that does.
    strips = await world.gather_v(strip[1:-1, 1:-1].T, dst=0)
    return np.concatenate(strips).T if world.rank == 0 else None


def solve_alone():
    plate = initial_plate()
    for _ in range(STEPS):
        diffuse(plate)
    return plate[1:-1, 1:-1]


def draw(temperature, path):
    from matplotlib.figure import Figure  # Slow to import, and only rank 0 needs it.

    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(temperature, cmap="inferno", origin="lower", extent=(0, 1, 0, 1))
    axes.set(title=f"After {STEPS} steps", xlabel="x", ylabel="y")
    figure.colorbar(image, label="temperature")
    figure.savefig(path, dpi=120)


async def main(world, picture):
    if world.size > POINTS:
        return f"there are only {POINTS} columns to share out"
    temperature = await solve_together(world)
    if world.rank != 0:
        return None

    difference = np.abs(temperature - solve_alone()).max()
    print(f"ranks: {world.size}, hottest point: {temperature.max():.2f}")
    print(f"largest difference from solving alone: {difference}")
    draw(temperature, picture)
    print(f"saved {picture}")
    return None if difference == 0 else "FAILED: the results differ"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Solve the 2-D heat equation, and draw it.")
    parser.add_argument("picture", nargs="?", default="heat.png", help="default: heat.png")
    arguments = parser.parse_args()
    sys.exit(aiocoll.run(lambda world: main(world, arguments.picture)))
