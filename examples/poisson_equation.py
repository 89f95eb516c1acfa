"""The gravitational potential of some stars in a periodic box, by a distributed FFT.

    pip install .
    aiocoll run -n 4 examples/poisson_equation.py
    pip install mpich  # unless you have an MPI
    mpirun -n 2 python examples/poisson_equation.py

Every rank needs the table of a star's density profile, so each host keeps one copy, in shared
memory. The grid is shared out by rows, and transposed so that a rank can transform whole columns.
The ranks need not divide either side. An argmin then finds the deepest point, and rank 0 solves
the problem alone, to check the result.
"""

import sys

import numpy as np

import aiocoll

ROWS, COLUMNS = 75, 98
STARS = [(12, 20, 1.0), (58, 31, 2.5), (63, 40, 1.5), (30, 77, 2.0)]  # Row, column and mass.
TABLE_LENGTH = (ROWS // 2) ** 2 + (COLUMNS // 2) ** 2 + 1  # An entry for each squared distance.


def share(length, rank, size):
    """The indices that one rank of several has."""
    return np.array_split(np.arange(length), size)[rank]


def profile(squared_distances):
    """The density around a star of mass 1. It stands for something large and slow to compute."""
    return 9 / np.pi / (9 + squared_distances) ** 2


def density(rows, table):
    result = np.zeros((len(rows), COLUMNS))
    for row, column, mass in STARS:
        dy, dx = abs(rows - row)[:, None], abs(np.arange(COLUMNS) - column)
        result += mass * table[np.minimum(dy, ROWS - dy) ** 2 + np.minimum(dx, COLUMNS - dx) ** 2]
    return result


def greens_function(columns):
    """What turns these columns of the density's spectrum into the potential's."""
    ky, kx = 2 * np.pi * np.fft.fftfreq(ROWS), 2 * np.pi * np.fft.fftfreq(COLUMNS)[columns]
    squared = ky[:, None] ** 2 + kx**2
    return -4 * np.pi / np.where(squared > 0, squared, np.inf)  # The mean has no effect.


async def shared_table(world):
    """The ranks of each host fill their copy together."""
    table = await world.shared(TABLE_LENGTH, float)
    mine = share(TABLE_LENGTH, world.local_rank, world.local_size)
    table[mine] = profile(mine)
    await world.barrier()  # Nobody reads before all have written.
    return table


async def transpose(world, block, cut):
    """Cut this rank's block along axis `cut`, and gain the whole of the other axis."""
    parts = await world.all_to_all_v(np.array_split(block, world.size, axis=cut))
    return np.concatenate(parts, axis=1 - cut)


async def solve_together(world, rows, table):
    """Return these rows of the potential."""
    spectrum = await transpose(world, np.fft.fft(density(rows, table), axis=1), cut=1)
    spectrum = np.fft.fft(spectrum, axis=0)
    spectrum *= greens_function(share(COLUMNS, world.rank, world.size))
    spectrum = await transpose(world, np.fft.ifft(spectrum, axis=0), cut=0)
    return np.fft.ifft(spectrum, axis=1).real


def solve_alone():
    spectrum = np.fft.fft2(density(np.arange(ROWS), profile(np.arange(TABLE_LENGTH))))
    return np.fft.ifft2(spectrum * greens_function(np.arange(COLUMNS))).real


async def main(world):
    if world.size > ROWS:
        return f"there are only {ROWS} rows to share out"
    rows = share(ROWS, world.rank, world.size)
    potential = await solve_together(world, rows, await shared_table(world))

    depth, owner = await world.all_reduce_object((potential.min(), world.rank), min)
    row, column = np.unravel_index(potential.argmin(), potential.shape)
    row, column = await world.broadcast_object((rows[row], column), owner)

    hosts = await world.all_reduce(int(world.local_rank == 0))
    blocks = await world.gather_v(potential, dst=0)
    if world.rank != 0:
        return None

    alone = solve_alone()
    difference = np.abs(np.concatenate(blocks) - alone).max()
    print(f"ranks: {world.size}, copies of the table: {hosts}")
    print(f"deepest point: {depth:.3f} at row {row}, column {column}, on rank {owner}")
    print(f"largest difference from solving alone: {difference:.1e}")
    is_right = difference < 1e-9 and alone[row, column] == alone.min()
    return None if is_right else "FAILED: the results differ"


if __name__ == "__main__":
    sys.exit(aiocoll.run(main))
