import pytest


@pytest.mark.mpi
@pytest.mark.mpich_will_do
@pytest.mark.thorough
def test_32_ranks_on_7_uneven_hosts(job):
    finished = job(
        """
        async def main(world):
            rank, size = world.rank, world.size
            for group in (world, await world.split(rank % 3, key=-rank)):
                for length in (1, 40, 5000):
                    table = np.arange(group.size * length).reshape(group.size, length)
                    own, total = table + rank, group.size * table + sum(group.ranks)
                    rows = table[0] + np.array(group.ranks)[:, None]
                    assert (await group.all_reduce(own.copy()) == total).all()
                    assert (await group.reduce_scatter(own) == total[group.rank]).all()
                    assert (await group.broadcast(own.copy(), 7) == table + group.ranks[7]).all()
                    assert (await group.all_gather(own[0]) == rows).all()
                    assert (await group.all_to_all(own) == rows + group.rank * length).all()
                    assert (await group.scan(own[0].copy()) == rows.cumsum(0)[group.rank]).all()
            assert await world.all_gather_object(rank) == list(range(size))
            if rank == 0:
                print(size, "agree")
        aiocoll.run(main)
        """,
        ranks=32,
        launcher="mpirun",
        deadline=240,
        _AIOCOLL_TUNING="ranks_per_host=5",
    )
    assert (finished.returncode, finished.stdout) == (0, "32 agree\n")
