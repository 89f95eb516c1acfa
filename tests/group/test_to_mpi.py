"""`group.to_mpi`."""

import asyncio
import threading

import pytest
from support import IS_OPEN_MPI

import aiocoll

pytestmark = pytest.mark.mpi
three_ranks = pytest.mark.ranks(3, launcher="mpirun")


@pytest.fixture(params=["shm", "mpi", "hosts"])
def world_options(request, monkeypatch):
    monkeypatch.setenv("_AIOCOLL_TUNING", "ranks_per_host=2" * (request.param == "hosts"))
    return {} if request.param == "hosts" else {"transport": request.param}


def members_of(comm):
    """By their ranks in COMM_WORLD. It frees `comm`."""
    from mpi4py import MPI

    members = comm.allgather(MPI.COMM_WORLD.rank)
    comm.Free()
    return members


@three_ranks
async def test_worlds_and_subgroups_keep_their_order(world):
    from mpi4py import MPI

    stray = MPI.COMM_WORLD.Irecv(bytearray(64))  # It must take none of MPI's own messages.
    assert members_of(await world.to_mpi()) == [0, 1, 2]
    for ranks in [2, 0], [1], [1, 2, 0]:
        if group := await world.new_group(ranks):  # The others call nothing.
            async with group:
                comm = await group.to_mpi()
            assert type(comm) is MPI.Intracomm and members_of(comm) == ranks
    assert not stray.Test()
    stray.Cancel()
    stray.Wait()

    backwards = MPI.COMM_WORLD.Split(0, -world.rank)
    with aiocoll.ProcessGroup.from_mpi(backwards) as other:
        backwards.Free()
        assert members_of(await other.to_mpi()) == [2, 1, 0]
        if pair := await other.new_group([2, 0]):
            async with pair:
                assert members_of(pair.to_mpi(sync_op=True).result()) == [0, 2]


@three_ranks
async def test_several_at_once_in_any_order(world):
    orders = [[0, 1, 2], [2, 1, 0], [1, 0, 2]]
    groups = [await world.new_group(ranks) for ranks in orders]
    works = {index: groups[index].to_mpi() for index in orders[world.rank]}
    assert await world.all_reduce(1) == 3
    comms = [await works[index] for index in range(3)]
    assert [members_of(comm) for comm in comms] == orders


@pytest.mark.parametrize("world_options", [{}])
@three_ranks
async def test_it_is_checked_and_fails_on_all_or_none(world, monkeypatch):
    from aiocoll.transports.mpi._parent import MpiParent
    from mpi4py import MPI

    def create_and_fail(*arguments, create=MpiParent._create):
        create(*arguments).Free()
        raise MPI.Exception(MPI.ERR_INTERN)

    with pytest.raises(aiocoll.MismatchError, match="to_mpi"):
        await (world.to_mpi() if world.rank else world.barrier())
    if world.rank == 1:
        monkeypatch.setattr(MpiParent, "_create", create_and_fail)
    with pytest.raises(aiocoll.CommunicationError, match="failed on rank 1: MPI reports"):
        await world.to_mpi()


@pytest.mark.parametrize("world_options", [{}])
@three_ranks
async def test_the_loop_runs_while_mpi_waits_for_a_member(world, monkeypatch):
    from aiocoll.transports.mpi._parent import MpiParent

    has_begun, go_on = threading.Event(), threading.Event()

    def create_late(*arguments, create=MpiParent._create):
        has_begun.set()
        assert world.rank != 2 or go_on.wait(20)
        return create(*arguments)

    monkeypatch.setattr(MpiParent, "_create", create_late)
    work = world.to_mpi()
    assert await asyncio.to_thread(has_begun.wait, 20)
    assert await world.all_reduce(int(work.is_completed())) == 0
    go_on.set()
    assert members_of(await work) == [0, 1, 2]


@pytest.mark.skipif(not IS_OPEN_MPI, reason="only Open MPI lets a job outlive a rank")
def test_a_dead_member_is_named_before_the_call_and_in_the_middle_of_it(job):
    source = """
        from aiocoll.transports.mpi._parent import MpiParent
        def die(*_):
            os.kill(os.getpid(), signal.SIGKILL)
        def say(*words):
            os.write(1, f"{words}\\n".encode())
        world = aiocoll.init()
        if world.rank == 1:
            die()
        try:
            world.to_mpi()
        except aiocoll.PeerFailedError as error:
            group = world.shrink().result()
            say(error.ranks, group.to_mpi().result().allgather(world.rank))
        if world.rank == 2:
            MpiParent._create = die
        try:
            group.to_mpi()
        except aiocoll.PeerFailedError as error:
            say(error.ranks, "midway")
    """
    finished = job(source, 3, launcher="mpirun", options=["--with-ft", "ulfm"])
    assert finished.stdout.count("([1], [0, 2])\n") == 2
    assert "([1], 'midway')\n" in finished.stdout
    assert "Segmentation" not in finished.stderr


def test_a_member_that_aborts_midway_is_named_and_the_job_ends(job):
    source = """
        from aiocoll.transports.mpi._parent import MpiParent
        world = aiocoll.init()
        if world.rank == 1:
            MpiParent._create = lambda *_: world.abort() or 1 / 0
        try:
            world.to_mpi()
        except aiocoll.CommunicationError as error:
            os.write(1, f"{type(error).__name__}\\n".encode())
    """
    finished = job(source, launcher="mpirun")
    assert {"GroupClosedError", "PeerFailedError"} <= set(finished.stdout.split())
    assert finished.returncode == 1 and "a to_mpi that failed is still waiting" in finished.stderr


@pytest.mark.parametrize(
    ("level", "then", "reason"),
    [("funneled", "", "THREAD_MULTIPLE; leave"), ("multiple", "MPI.Finalize()", "finalized")],
)
def test_an_mpi_that_cannot_serve_is_a_clear_error(job, level, then, reason):
    source = f"""
        import mpi4py
        mpi4py.rc.thread_level = {level!r}
        from mpi4py import MPI
        world = aiocoll.init(transport="shm")
        {then}
        try:
            world.to_mpi()
        except aiocoll.CommunicationError as error:
            print(error)
        world.barrier()
    """
    finished = job(source, launcher="mpirun")
    assert (finished.returncode, finished.stdout.count(reason)) == (0, 2)


def test_a_closed_world_gives_its_communicator_back(job):
    source = """
        worlds, handles = [], set()
        for _ in range(20):
            with aiocoll.init() as world:
                worlds.append(world)
                comm = world.to_mpi().result()
                handles.add(comm.py2f())  # MPI uses the numbers of freed ones again.
                comm.Free()
        print(len(handles))
    """
    assert int(job(source, 1, launcher="mpirun").stdout) < 5


def test_ranks_of_separate_mpi_jobs_get_a_clear_error(job):
    source = """
        from mpi4py import MPI
        world = aiocoll.init()
        assert (MPI.COMM_WORLD.size, world.size) == (1, 2)
        try:
            world.to_mpi()
        except aiocoll.CommunicationError as error:
            print(error)
        world.barrier()
    """
    finished = job(source)
    assert (finished.returncode, finished.stdout.count("met through one MPI job")) == (0, 2)
