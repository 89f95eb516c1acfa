"""Ranks on several hosts that no MPI launcher started: how they meet, and what they are told."""

import asyncio
import contextlib
import queue
import threading
import uuid

import pytest
from support import until

import aiocoll
from aiocoll._rendezvous import background

CHECK = """
        total = world.all_reduce(np.full(300_000, world.rank + 1.0)).result()
        assert (total == sum(range(world.size + 1))).all()
        network = world._runtime.network
        say("".join(type(route).__name__[0] for route in network.routes), network.address)
        world.close()
"""
AT_ADDRESS = """
        rank, size = int(os.environ["TEST_RANK"]), int(os.environ["TEST_SIZE"])
        timeout = float(os.environ.get("TIMEOUT", 30))
        world = aiocoll.init(address=os.environ["AT"], rank=rank, size=size, timeout=timeout)
"""
BY_VARIABLES = """
        os.environ.update(RANK=os.environ["TEST_RANK"], WORLD_SIZE=os.environ["TEST_SIZE"])
        world = aiocoll.init(timeout=30)
"""


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv("AIOCOLL_SECRET", "open sesame")


def said(finished):
    assert [each.returncode for each in finished] == [0] * len(finished)
    return [each.stdout.strip() for each in finished]


@pytest.mark.parametrize(
    ("at", "form"),
    [("10.0.0.1:29600", "10.0.0.{}"), ("node0:29600", "10.0.0.{}"), ("[fd00::1]:1", "fd00::{}")],
)
def test_shared_memory_inside_a_host_and_tcp_between_them(hosts, at, form):
    first, second = form.format(1), form.format(2)
    # None for itself, RingLink, TcpLink.
    assert said(hosts.run(AT_ADDRESS + CHECK, [0, 1, 0, 1], AT=at)) == [
        *(f"NTRT {first}", f"TNTR {second}", f"RTNT {first}", f"TRTN {second}")
    ]


def test_hosts_with_two_networks_use_that_of_the_rendezvous_or_the_one_named(make_hosts):
    hosts = make_hosts(2, networks=[[0, 1], [0, 1]])
    job = AT_ADDRESS + CHECK
    assert said(hosts.run(job, AT="10.1.0.1:29600")) == ["NT 10.1.0.1", "TN 10.1.0.2"]
    chosen = {"AIOCOLL_INTERFACE": "ib0, net0", "AIOCOLL_PORTS": "30000-30001"}
    assert said(hosts.run(job, AT="10.1.0.1:29600", **chosen)) == ["NT 10.0.0.1", "TN 10.0.0.2"]
    for rank in hosts.run(job, AT="10.1.0.1:29600", AIOCOLL_INTERFACE="ib0"):
        assert "AIOCOLL_INTERFACE is 'ib0', but this host has lo (127.0.0.1), net0" in rank.stderr


def test_ranks_that_cannot_reach_each_other_are_told_what_to_set(make_hosts):
    hosts = make_hosts(3, networks=[[0, 1], [0, 2]])
    ranks = [
        hosts.start(rank, AT_ADDRESS, TEST_RANK=rank, TEST_SIZE=3, AT=at, AIOCOLL_HOST_TIMEOUT=2)
        for rank, at in enumerate(["0.0.0.0:29600", "10.0.0.1:29600", "10.1.0.1:29600"])
    ]
    for rank in hosts.finish(*ranks):
        assert "cannot reach rank 2 at 10.1.0.3:" in rank.stderr
        assert "network is unreachable. Name the network that the hosts share in" in rank.stderr


def test_too_few_ports_and_an_address_of_another_host(hosts):
    for rank in hosts.run(AT_ADDRESS, [0, 1, 1], AT="10.0.0.1:29600", AIOCOLL_PORTS="30000"):
        assert "every port from 30000 to 30000 is in use. AIOCOLL_PORTS needs" in rank.stderr
    (rank,) = hosts.finish(hosts.start(0, AT_ADDRESS, TEST_RANK=0, TEST_SIZE=2, AT="10.0.0.2:9"))
    assert "cannot listen at 10.0.0.2:9: it is not an address of this host" in rank.stderr


def test_an_address_that_nobody_answers(make_hosts):
    hosts = make_hosts(3)
    hosts.configure(1, "neighbour add 10.0.0.99 lladdr 02:00:00:00:00:99 dev net0")
    findings = {
        "10.0.0.1:29600": "nothing listens there",
        "10.0.0.99:29600": "no answer came",
        "10.7.0.1:29600": "network is unreachable",
        "nowhere.invalid:29600": "the name is not known",
    }
    ranks = [
        hosts.start(1, AT_ADDRESS, TEST_RANK=1, TEST_SIZE=2, AT=at, TIMEOUT=2) for at in findings
    ]
    for rank, (at, finding) in zip(hosts.finish(*ranks), findings.items(), strict=True):
        assert "rank 0 did not join" in rank.stderr and f"at {at} {finding}" in rank.stderr


def test_a_job_restarts_at_once_under_the_same_address_and_ports(hosts):
    source = """
        os.environ["AIOCOLL_PORTS"] = "30000"
        for _ in range(3):
            rank = int(os.environ["TEST_RANK"])
            with aiocoll.init(address="node0:29600", rank=rank, size=2, timeout=30) as world:
                say(world.all_reduce(1).result())
        os._exit(0)
    """
    for _ in range(2):
        assert said(hosts.run(source)) == ["2\n2\n2"] * 2


@pytest.mark.parametrize("secret", ["", "open sesame"])
def test_torchs_variables_are_enough(hosts, secret):
    master = {"MASTER_ADDR": "node0", "MASTER_PORT": 29500, "AIOCOLL_SECRET": secret}
    again = "        world = aiocoll.init(timeout=30)\n"
    finished = hosts.run(BY_VARIABLES + CHECK + again + CHECK, [0, 0, 1], **master)
    assert [each.split()[0] for each in said(finished)] == ["NRT", "RNT", "TTN"]
    assert "".join(rank.stderr for rank in finished).count("with no secret") == (not secret)


def test_only_a_job_that_spans_hosts_has_a_port_and_only_while_it_needs_one(hosts):
    source = """
        def sockets(state):
            tables = open("/proc/net/tcp").readlines() + open("/proc/net/tcp6").readlines()
            return sum(line.split()[3] == state for line in tables)
        world.barrier()
        while sockets("0A"):
            time.sleep(0.01)
        say(sockets("01"))
        world.barrier()
    """
    master = {"MASTER_ADDR": "node0", "MASTER_PORT": 29500}
    assert said(hosts.run(BY_VARIABLES + source, [0, 0], LOCAL_WORLD_SIZE=2, **master)) == ["0"] * 2
    assert said(hosts.run(BY_VARIABLES + source, **master)) == ["1"] * 2


FILES = """
        class Files:
            def set(self, key, value):
                with open(temporary := f"new{os.getpid()}", "w") as file:
                    file.write(value)
                os.rename(temporary, key.replace("/", "_"))

            def get(self, key):
                name = key.replace("/", "_")
                return open(name, "rb").read() if os.path.exists(name) else None

        rank, size = int(os.environ["TEST_RANK"]), int(os.environ["TEST_SIZE"])
        world = aiocoll.init(store=Files(), rank=rank, size=size, timeout=30)
"""


def test_a_store_serves_again_and_a_secret_closes_it_further(hosts):
    for _ in range(2):
        finished = hosts.run(FILES + CHECK, [0, 1, 1], AIOCOLL_SECRET="")
        assert said(finished) == ["NTT 10.0.0.1", "TNR 10.0.0.2", "TRN 10.0.0.2"]
    ranks = [hosts.start(r, FILES, TEST_RANK=r, TEST_SIZE=2, AIOCOLL_SECRET=r) for r in (0, 1)]
    assert all("it has another secret" in rank.stderr for rank in hosts.finish(*ranks))


class WaitingStore:
    def __init__(self):
        self.values, self.changed = {}, threading.Condition()

    def set(self, key, value):
        with self.changed:
            self.values[key] = value
            self.changed.notify_all()

    def get(self, key):
        with self.changed:
            assert self.changed.wait_for(lambda: key in self.values, 30)
            return self.values[key]


async def join_all(size, ranks=None, **options):
    joins = (aiocoll.init_async(rank=r, size=size, **options) for r in ranks or range(size))
    return await asyncio.wait_for(asyncio.gather(*joins, return_exceptions=True), 30)


async def check_and_close(worlds):
    assert await asyncio.gather(*(w.all_reduce(1) for w in worlds)) == [len(worlds)] * len(worlds)
    await asyncio.gather(*(each.aclose() for each in worlds))


@pytest.mark.parametrize("tuning", ["", "ranks_per_host=1"])
async def test_a_store_whose_get_waits_and_that_holds_a_failed_attempt(monkeypatch, tuning):
    monkeypatch.setenv("_AIOCOLL_TUNING", tuning)
    store = WaitingStore()
    for quitter in range(3):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(aiocoll.init_async(store=store, rank=quitter, size=3), 0.05)
    for _ in range(3):
        await check_and_close(await join_all(3, store=store))


async def test_a_rank_that_gave_up_at_a_store_is_waited_for_again():
    class Store(WaitingStore):
        def get(self, key):
            return self.values.get(key)

    store = Store()
    first = asyncio.ensure_future(join_all(3, [0], store=store))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(aiocoll.init_async(store=store, rank=1, size=3), 0.2)
    last = asyncio.ensure_future(join_all(3, [2], store=store))
    await until(lambda: any('missing": "[1]"' in text for text in list(store.values.values())))
    await check_and_close([*await join_all(3, [1], store=store), *await first, *await last])


async def test_a_store_names_the_rank_that_does_not_come():
    (error,) = await join_all(2, [0], store=(store := WaitingStore()), timeout=0.1)
    assert (type(error), error.missing) == (aiocoll.OperationTimeout, [1])
    store.set("aiocoll/1", "{}")  # For the thread that still waits.


def test_stores_that_do_not_work():
    class RedisError(Exception):
        def __repr__(self):
            return "network:ConnectionError"

    class Broken(WaitingStore):
        def get(self, key):
            raise RedisError("it is down")

    class Confused(WaitingStore):
        def get(self, key):
            return 7

    with pytest.raises(TypeError, match=r"needs set\(key, value\)"):
        aiocoll.init(store=queue.Queue(), rank=0, size=2)
    with pytest.raises(aiocoll.CommunicationError, match="store raised RedisError: it is down"):
        aiocoll.init(store=Broken(), rank=0, size=2)
    with pytest.raises(aiocoll.CommunicationError, match="not the text of any set"):
        aiocoll.init(store=Confused(), rank=1, size=2)


async def test_strangers_and_misfits_do_not_keep_the_right_rank_out(address):
    server = asyncio.ensure_future(join_all(2, [0], address=address))
    wrong = [
        ({"secret": "guess"}, "another secret"),
        ({"size": 3}, "rank 0 has size=2, but this rank has size=3"),
    ]
    for options, complaint in wrong:
        with pytest.raises(aiocoll.CommunicationError, match=complaint):
            await aiocoll.init_async(**{"address": address, "rank": 1, "size": 2, **options})
    with pytest.raises(aiocoll.CommunicationError, match=r"rank 0 cannot listen at .* is in use"):
        await aiocoll.init_async(address=address, rank=0, size=2)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(aiocoll.connect(address), 0.1)
    await check_and_close([*await join_all(2, [1], address=address), *await server])


def test_bad_places(monkeypatch):
    with pytest.raises(TypeError, match="two ways to meet"):
        aiocoll.init(address="a:1", rendezvous="b", rank=0, size=1)
    with pytest.raises(TypeError, match="address= needs rank= and size="):
        aiocoll.init(address="a:1")
    with pytest.raises(ValueError, match="from 1 to 65535"):
        aiocoll.init(address="a:0", rank=0, size=1)
    with pytest.raises(TypeError, match=r"secret must be a string or bytes, not int$"):
        aiocoll.init(address="a:1", rank=0, size=1, secret=12345)
    monkeypatch.delenv("AIOCOLL_SECRET")
    with pytest.raises(ValueError, match="address= needs secret="):
        aiocoll.init(address="a:1", rank=0, size=1)
    monkeypatch.setenv("AIOCOLL_PORTS", "9-8")
    with pytest.raises(ValueError, match="AIOCOLL_PORTS must be a range"):
        aiocoll.init()


async def test_a_name_that_looks_like_an_address_says_so(caplog, monkeypatch):
    monkeypatch.setenv("AIOCOLL_WARN_AFTER", "0")
    joining = aiocoll.init_async(rendezvous=f"{uuid.uuid4().hex}:29600", rank=0, size=2)
    task = asyncio.ensure_future(joining)
    await until(lambda: "use address= for them" in caplog.text)
    task.cancel()


async def test_ranks_with_other_thresholds_are_refused(monkeypatch, address):
    from aiocoll import _tuning

    tunings = [_tuning.Tuning(), _tuning.Tuning(inline_bytes=1024)]
    monkeypatch.setattr(_tuning, "current", tunings.pop)
    for error in await join_all(2, address=address):
        assert isinstance(error, aiocoll.MismatchError) and "version of aiocoll" in str(error)


def test_the_connections_loop_stays_open_while_a_thread_wakes_it(monkeypatch):
    """Otherwise the byte that wakes it could go to a descriptor that has been used again."""
    ending, threads, seen = threading.Event(), queue.Queue(), []

    async def wait():
        threads.put(threading.current_thread())
        await until(ending.is_set)

    monkeypatch.setattr(background, "_thread", background._Thread())  # It has no other tasks.
    task = background.Task(wait())
    thread = threads.get(timeout=20)

    def wake_late():
        ending.set()
        thread.join(20)
        seen.append((thread.is_alive(), task._loop.is_closed()))

    monkeypatch.setattr(task._loop, "_write_to_self", wake_late)
    task.call(lambda: None)
    assert seen == [(False, False)] and task._loop.is_closed()
