"""A rank with as many operations as it may have, or with no memory left."""

import textwrap

import pytest

FULL = """
    world, empty = aiocoll.init(sync_op=False, timeout=20), np.empty(0)
    rank, LIMIT = world.rank, 262_144
    gc.disable()

    def fill():
        return [world.recv(empty, rank) for _ in range(LIMIT)]

    def refusals(count, name=None):
        for _ in range(count):
            try:
                world.all_reduce(np.ones(1), name=name)
            except aiocoll.CommunicationError as error:
                assert "262144 unfinished operations" in str(error)
            else:
                raise AssertionError("it was admitted")
"""


def test_retries_stay_within_the_limit_and_keep_the_ranks_in_step(job):
    source = """
    # Rank 0 is refused 300 times in order and 300 by name, and rank 1 some of those times.
    works = fill() if rank < 2 else []
    refused = [300, 120, 0][rank]
    for name in [None, "n"] * refused:
        refusals(1, name)
    if works:  # The refusals hold no place.
        assert works.pop().cancel()
        works.append(world.recv(empty, rank))
    assert all(work.cancel() for work in works)
    late = [world.all_reduce(np.ones(1), name=name) for name in [None, "n"] * (300 - refused)]
    good = [world.all_reduce(np.array([rank + 1]), name=name) for name in (None, "n")]
    for work in late:
        try:
            work.wait()
        except aiocoll.MismatchError as error:
            assert "refused its call, because it has 262144 unfinished" in str(error)
        else:
            raise AssertionError("it met some other call")
    assert [work.wait()[0] for work in good] == [6, 6]
    """
    assert job(FULL + source, 3, _AIOCOLL_TUNING="radix=2").returncode == 0  # Two rounds.


def test_retries_take_no_memory_while_a_peer_is_away(job):
    source = """
    import ctypes

    # With huge pages, one byte more may take 2 MiB.
    PR_SET_THP_DISABLE = 41
    assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0

    def private_bytes():  # Not the pages of code that runs for the first time.
        _, resident, shared = map(int, open("/proc/self/statm").read().split()[:3])
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")

    if rank == 0:
        works = fill()
        before = private_bytes()
        refusals(30_000), refusals(30_000, "n")
        grown = private_bytes() - before
        assert grown < 1 << 20, grown
        assert works.pop().cancel()
        try:
            world.sendrecv(empty, 0, empty, 0, tag=1)  # That is two operations.
        except aiocoll.CommunicationError:
            print("refused")
        assert all(work.cancel() for work in works)
        world.send(empty, 1).wait()
        world.recv_object(1).exception()
    else:
        world.recv(empty, 0).wait()
    """
    finished = job(FULL + source)
    assert finished.returncode == 0 and finished.stdout.split()[-1] == "refused"


# Rank 1 has no room for a second copy of a message, which is larger than malloc's spare arenas.
SHORT_OF_MEMORY = """
    import contextlib, resource
    world = aiocoll.init(sync_op=False, timeout=20)
    first = np.arange(1, 9_000_001)
    out, again = np.zeros((len(first) // 100, 101), int)[:, :100], np.zeros_like(first)

    def is_first(x):
        return np.array_equal(x, first.reshape(x.shape))

    world.barrier().wait()
    if world.rank == 1:
        size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (size + (30 << 20), -1))
        with contextlib.suppress(MemoryError):
            first.copy(), sys.exit("there is memory")
"""


def short_of_memory(rank_0, rank_1):
    branches = [textwrap.indent(textwrap.dedent(code), " " * 8) for code in (rank_0, rank_1)]
    return "{}\n    if world.rank == 0:\n{}\n    else:\n{}".format(SHORT_OF_MEMORY, *branches)


@pytest.mark.parametrize(
    "giving_up",
    [
        "while not out[0, 0]: pass\nassert work.cancel()",
        "while not out[-1, -1]: time.sleep(0.001)\ndel work",
        "while not work.is_completed(): pass\nout[:] = 0\nassert work.cancel()",
    ],
    ids=["under-way", "arrived", "overwritten"],
)
def test_a_receive_is_withdrawn_with_no_memory_for_a_copy(job, giving_up):
    sender = "world.send(first, 1).wait(), world.send(-first, 1).wait()"
    receiver = f"""
work = world.recv(out, 0)
{giving_up}
out[:] = -7
assert is_first(world.recv(again, 0).wait())
assert world.recv(again, 0).wait()[-1] < 0 and (out == -7).all()
"""
    assert job(short_of_memory(sender, receiver)).returncode == 0


def test_a_receive_times_out_half_way_with_no_memory_for_a_copy(job):
    sender = """
        work = world.send(first, 1)
        world.send_object(os.getpid(), 1, tag=1).wait()
        os.kill(os.getpid(), signal.SIGSTOP)
        work.wait()
    """
    receiver = """
        pid = world.recv_object(0, tag=1).wait()
        while "State:\\tT" not in open(f"/proc/{pid}/status").read():
            time.sleep(0.001)
        with contextlib.suppress(aiocoll.OperationTimeout):
            world.recv(out, 0, timeout=0.05).wait()
        os.kill(pid, signal.SIGCONT)
        assert is_first(world.recv(again, 0).wait()) and not out.any()
    """
    assert job(short_of_memory(sender, receiver)).returncode == 0


def test_a_sendrecv_goes_on_with_no_memory_for_a_copy(job):
    receiver = "world.barrier().wait()\nassert is_first(world.recv(again, 1).wait())"
    sender = """
        assert world.sendrecv(first, 0, np.zeros(1), 0).cancel()
        first[:] = -7
        world.barrier().wait()
    """
    assert job(short_of_memory(receiver, sender)).returncode == 0


def test_with_no_room_in_a_file_either_nothing_is_lost_in_silence(job):
    sender = "world.send(first, 1).wait(), world.send(first, 1).wait(), world.barrier().wait()"
    receiver = """
        os.environ["TMPDIR"] = "/nonexistent"
        work = world.recv(out, 0)
        while not out[0, 0]:
            pass
        assert not work.cancel()
        assert is_first(work.wait())

        async def cancelled_wait():
            work = world.recv(again, 0)
            waiting = work.__await__()
            next(waiting)
            while not again[0]:
                pass
            try:
                waiting.throw(asyncio.CancelledError())
            except MemoryError as error:
                print(error)
            while not again[-1]:
                await asyncio.sleep(0.001)

        asyncio.run(cancelled_wait())
        world.sendrecv(first, 0, np.zeros(1), 0).cancel()
        world.barrier().wait()
    """
    finished = job(short_of_memory(sender, receiver))
    assert finished.returncode == 0 and "it is not withdrawn" in finished.stdout
    assert "its message is lost" in finished.stderr
    assert "rank 1 has no memory for the data" in finished.stderr


def test_a_lent_array_is_taken_back_with_no_room_to_have_it_twice(job):
    source = """
        import contextlib, resource, threading
        world = aiocoll.init()
        x, pid = world.empty(24_000_000, "float32").result(), world.all_gather(os.getpid()).result()
        world.all_reduce(x)
        if world.rank == 0:  # Most likely rank 1 stops in the middle of a chunk.
            threading.Timer(0.05, os.kill, [pid[1], signal.SIGSTOP]).start()
            size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
            resource.setrlimit(resource.RLIMIT_AS, (size + (20 << 20), -1))
        with contextlib.suppress(aiocoll.OperationTimeout):
            while True:
                world.all_reduce(x, timeout=0.3)
        x.fill(7)
        os.kill(pid[1], signal.SIGCONT)
        world.sendrecv(np.ones(1), 1 - world.rank, np.ones(1), 1 - world.rank)
        assert x.min() == x.max() == 7  # There is no room for an array of comparisons.
    """
    assert job(source).returncode == 0
