"""Every way of starting a `torch.distributed` job, and torchrun as a launcher of plain aiocoll."""

import importlib.metadata
import importlib.util
import socket
import sys

import pytest

from aiocoll._world import launchers

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
needs_backend = pytest.mark.skipif(
    not importlib.util.find_spec("torch") or importlib.metadata.version("torch")[:5] == "2.13.",
    reason="needs torch 2.14",
)

PREAMBLE = """
        from datetime import timedelta
        import torch, torch.distributed as dist
        import aiocoll.torch

        def total(group=None):
            x = torch.tensor([dist.get_rank() + 1.0])
            dist.all_reduce(x, group=group)
            return int(x)

        def say(*words):
            os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


def torchrun_environment(rank=0, size=2, **changes):
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
    } | changes


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def lines(result):
    return sorted(result.stdout.splitlines())


def test_torchrun_is_the_innermost_launcher_and_its_jobs_are_told_apart(monkeypatch):
    def detect(**changes):
        for name, value in torchrun_environment(1, **changes).items():
            monkeypatch.setenv(name, value)
        return launchers.detect_launcher()

    first = detect(OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="1")
    assert (first.name, first.rank, first.size) == ("torchrun", 1, 2)
    others = detect(MASTER_PORT="29501"), detect(TORCHELASTIC_RESTART_COUNT="1")
    assert len({first.job, *(other.job for other in others)}) == 3
    assert detect(LOCAL_WORLD_SIZE="1").job is None


def test_aiocoll_run_hides_a_torchrun_that_started_it_and_torch_stays_unimported(job):
    source = """
        with aiocoll.init() as world:
            print(world.all_gather(world.rank).result().tolist(), "torch" in sys.modules)
    """
    assert lines(job(source, **torchrun_environment(size=1))) == ["[0, 1] False"] * 2


@needs_torch
def test_aiocoll_runs_master_address_works_for_torch_and_is_not_needed(job):
    source = """
        def listening():
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"])))

        import socket
        dist.init_process_group("aiocoll")
        say("file", total(), listening())
        dist.destroy_process_group()
        dist.init_process_group("aiocoll", "tcp://{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ),
                                rank=int(os.environ["RANK"]), world_size=2)
        say("tcp", listening(), total())
        dist.destroy_process_group()
    """
    assert lines(job(PREAMBLE + source)) == ["file 3 False"] * 2 + ["tcp True 3"] * 2


@needs_torch
@pytest.mark.mpi
@pytest.mark.thorough
def test_a_launcher_that_gives_no_size(job):
    source = """
        dist.init_process_group("aiocoll")
        say(dist.get_world_size(), total())
    """
    options = {"options": ["-pmi-port"], "_AIOCOLL_TUNING": "ranks_per_host=1"}
    assert lines(job(PREAMBLE + source, launcher="mpirun", **options)) == ["2 3"] * 2


@needs_torch
@pytest.mark.thorough
def test_torchrun_and_its_restart(job, tmp_path):
    worker = tmp_path / "worker.py"
    source = """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        dist.init_process_group("aiocoll")
        with aiocoll.init() as world:
            assert world.rank == dist.get_rank()
            say(attempt, total(), total(dist.new_group()), world.all_reduce(1).result())
        dist.barrier()
        if attempt == "0" and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.destroy_process_group()
    """
    worker.write_text(f"import os, signal\nif True:{PREAMBLE}{source}")
    # With a fixed port, torchrun keeps one store, and what is in it, over all restarts.
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    command = ["-m", "torch.distributed.run", *options, f"--master-port={free_port()}", str(worker)]
    program = f"os.execv(sys.executable, {[sys.executable, *command]!r})"
    result = job(program, launcher="python", deadline=150)  # It imports torch three times in turn.
    assert (result.returncode, lines(result)) == (0, ["0 3 3 2"] * 2 + ["1 3 3 2"] * 2)


@needs_torch
@pytest.mark.mpi
def test_mpirun_with_and_without_the_variables_of_torch(job):
    source = """
        dist.init_process_group("aiocoll")
        rank = dist.get_rank()
        say("bare", total(), total(dist.new_group(backend="gloo")))
        dist.destroy_process_group()

        dist.init_process_group("aiocoll", rank=1 - rank, world_size=2)
        dist.all_gather_single(order := torch.empty(2), torch.tensor([float(rank)]))
        say("renumbered", order.tolist())
        dist.destroy_process_group()

        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=os.environ["PORT"])
        dist.init_process_group("aiocoll")
        say("master", total(), dist.get_rank() == rank)
        dist.barrier()
        dist.destroy_process_group()
    """
    result = job(PREAMBLE + source, launcher="mpirun", GLOO_SOCKET_IFNAME="lo", PORT=free_port())
    expected = ["bare 3 3", "master 3 True", "renumbered [1.0, 0.0]"]
    assert (result.returncode, lines(result)) == (0, sorted(expected * 2))


@needs_torch
@pytest.mark.mpi
@pytest.mark.openmpi_will_do
def test_ddp_between_hosts_and_a_rank_that_raises_during_backward(job):
    source = """
        dist.init_process_group("aiocoll")
        rank = dist.get_rank()
        try:
            dist.new_group(backend="gloo")
        except aiocoll.CommunicationError as error:
            say("MASTER_ADDR" in str(error), total(dist.new_group()))
        layer = torch.nn.Linear(300, 300)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        model(torch.full((1, 300), float(rank))).sum().backward()
        say(layer.weight.grad.unique().tolist())
        if rank == 1:
            layer.weight.register_hook(lambda _: 1 / 0)
        try:
            model(torch.ones(1, 300)).sum().backward()
        except RuntimeError as error:
            say("rank 1" in str(error), "ZeroDivisionError" in str(error))
    """
    hosts = {"_AIOCOLL_TUNING": "ranks_per_host=1", "GLOO_SOCKET_IFNAME": "lo"}
    result = job(PREAMBLE + source, launcher="mpirun", **hosts)
    assert lines(result) == ["True 3", "True 3", "True True", "[0.5]", "[0.5]"]
    assert result.returncode != 0


@needs_torch
@pytest.mark.thorough
def test_processes_that_the_program_starts_and_a_process_alone(job):
    source = """
        def work(rank):
            ranks = {"rank": rank, "world_size": 2}
            store = dist.FileStore("store", 2)
            for _ in range(2):  # The second finds the keys of the first.
                dist.init_process_group("aiocoll", store=store, **ranks)
                say("store", total(), total(dist.new_group()))
                dist.destroy_process_group()

            address = f"tcp://127.0.0.1:{os.environ['PORT']}"
            dist.init_process_group("aiocoll", address, **ranks)
            say("tcp", total())
            dist.destroy_process_group()

            dist.init_process_group("gloo", f"file://{os.getcwd()}/file", **ranks)
            say("beside gloo", total(dist.new_group(backend="aiocoll")))
            dist.destroy_process_group()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")

        try:
            brief = timedelta(seconds=0.1)
            dist.init_process_group("aiocoll", None, brief, 3, 1, dist.HashStore())
        except aiocoll.OperationTimeout as error:
            say("missing", error.missing)
        try:
            dist.init_process_group("aiocoll", rank=0, world_size=2)
        except ValueError as error:
            say("incomplete", "MASTER_ADDR" in str(error))
        dist.init_process_group("aiocoll")
        aiocoll.never_waited_for = dist.all_reduce(torch.ones(1), async_op=True)
        say("alone", dist.get_world_size(), total())
    """
    result = job(PREAMBLE + source, launcher="python", GLOO_SOCKET_IFNAME="lo", PORT=free_port())
    in_pairs = ["store 3 3", "store 3 3", "tcp 3", "beside gloo 3"] * 2
    expected = sorted([*in_pairs, "missing [0, 2]", "incomplete True", "alone 1 1"])
    assert (result.returncode, lines(result), result.stderr) == (0, expected, "")


@needs_backend
def test_torch_finds_the_back_end_by_itself_alone_or_for_the_cpu(job):
    source = """
        import io, torch, torch.distributed as dist
        rank, x = int(os.environ["RANK"]), torch.ones(1)
        for number, name in enumerate(["cpu:aiocoll,cuda:gloo", "cpu:aiocoll", "aiocoll"]):
            dist.init_process_group(name, f"file://{os.getcwd()}/{number}", rank=rank, world_size=2)
            work = dist.all_reduce(x, group=dist.new_group(), async_op=True)
            while not work.is_completed():
                pass
            assert dist.send(x, 0) is None if rank else dist.recv(x) == 1
            if name == "aiocoll":
                with open(f"commands{rank}", "w") as commands:
                    commands.write("continue\\n")
                os.dup2(os.open(commands.name, os.O_RDONLY), 0)
                dist.breakpoint()
            dist.destroy_process_group()
        print("total", int(x))
    """
    result = job(source, GLOO_SOCKET_IFNAME="lo", deadline=90)
    assert (result.returncode, result.stdout.count("total 8")) == (0, 2)
    assert result.stdout.count("(Pdb)") == 1


@needs_torch
@pytest.mark.thorough
def test_a_failure_on_an_untested_torch_says_so(job):
    source = """
        import torch, torch.distributed as dist
        torch.__version__ = torch.__version__.replace("2.13", "2.12").replace("2.14", "2.99")
        register, dist.Backend.register_backend = dist.Backend.register_backend, None
        try:
            import aiocoll.torch
        except TypeError as error:
            print(*error.__notes__)
        dist.Backend.register_backend = register
        import aiocoll.torch
        dist.init_process_group("aiocoll")
        dist.all_reduce(torch.ones(1))
        dist.group.WORLD.allreduce([torch.ones(1)] * 2)
    """
    result = job(source, launcher="python", deadline=90)
    for output in (result.stdout, result.stderr):
        assert output.count("tested with torch 2.13 and 2.14, but this is torch 2.") == 1


@needs_torch
@pytest.mark.thorough
def test_the_module_runs_a_script_with_the_group_made(job, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys, torch; print(torch.distributed.get_backend(), *sys.argv[1:])")

    def run(*arguments):
        command = [sys.executable, "-m", "aiocoll.torch", *arguments]
        return job(f"os.execv(sys.executable, {command!r})", launcher="python", deadline=90)

    assert run(str(script), "--help", "--", "x").stdout == "aiocoll --help -- x\n"
    assert "there is no file 'missing.py'" in run("missing.py").stderr
