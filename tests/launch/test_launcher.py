"""`aiocoll run` and the command line around it, on real processes running plain scripts."""

import contextlib
import fcntl
import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios
import textwrap
import time
from pathlib import Path

import pytest

DEADLINE = 30
AIOCOLL = [sys.executable, "-m", "aiocoll"]
PREAMBLE = """
import json, os, signal, subprocess, sys, time
rank = int(os.environ["AIOCOLL_RANK"])

def wait_until(condition):
    while not condition():
        time.sleep(0.005)

def has_exited(peer):
    return os.pread(int(os.environ["AIOCOLL_EXITS_FD"]), 1, peer) == b"\\1"

def meet(name="met"):
    open(f"{name}.{rank}", "w").close()
    size = int(os.environ["AIOCOLL_SIZE"])
    wait_until(lambda: all(os.path.exists(f"{name}.{peer}") for peer in range(size)))
"""


@pytest.fixture
def start(tmp_path):
    """Start `aiocoll run OPTIONS job.py ARGS` on a script. The launcher is killed at teardown."""
    with contextlib.ExitStack() as launchers:

        def start(script, options="-n 2", args=(), *, env=None, **popen_options):
            (tmp_path / "job.py").write_text(PREAMBLE + textwrap.dedent(script))
            ours = ("AIOCOLL_", "OMP_NUM", "OPENBLAS_NUM", "PYTHONUNBUFFERED")
            inherited = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            program = ["-m", "job"] if options.endswith("-m") else ["job.py"]
            launcher = subprocess.Popen(
                [*AIOCOLL, "run", *options.removesuffix("-m").split(), *program, *args],
                cwd=tmp_path,
                env=inherited | (env or {}),
                bufsize=0,
                **pipes | popen_options,
            )
            launchers.enter_context(launcher)
            launchers.callback(launcher.kill)
            return launcher

        yield start


def finish(launcher, stdin=None):
    stdout, stderr = launcher.communicate(stdin, timeout=DEADLINE)
    return launcher.returncode, stdout, stderr


def read_until(stream, marker, times=1):
    data = b""
    deadline = time.monotonic() + DEADLINE
    while data.count(marker) < times:
        assert select.select([stream], [], [], max(0, deadline - time.monotonic()))[0], data
        byte = stream.read(1)
        assert byte, data
        data += byte
    return data


def read_pids(launcher, lines):
    return [int(word) for word in read_until(launcher.stdout, b"\n", lines).split()]


def process_status(pid, field):
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except OSError:
        return None
    return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


def is_gone(pid):
    return process_status(pid, "State") in (None, "Z")


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_ranks_learn_their_place_in_a_job_unique_to_the_launch(start):
    script = "print(rank, os.environ['AIOCOLL_SIZE'], os.environ['AIOCOLL_JOB'])"
    tokens = set()
    for _ in range(2):
        code, stdout, stderr = finish(start(script, "-n 3"))
        ranks, sizes, jobs = zip(*sorted(map(bytes.split, stdout.splitlines())), strict=True)
        assert (code, stderr, ranks, sizes) == (0, b"", (b"0", b"1", b"2"), (b"3",) * 3)
        assert len(set(jobs)) == 1
        tokens.update(jobs)
    assert len(tokens) == 2


@pytest.mark.parametrize("options", ["-n 1", "-n 1 -m"])
def test_arguments_pass_through_untouched(start, options):
    args = ["--", "-n", "7", "--help", "--", "--gr", "--version", "", "a b", "-m", "\udcff"]
    code, stdout, _ = finish(start("print(json.dumps(sys.argv[1:]))", options, args))
    assert (code, json.loads(stdout)) == (0, args)


@pytest.mark.parametrize("user_setting", [{}, {"OMP_NUM_THREADS": "7"}])
def test_threads_default_to_a_share_of_the_cores(start, user_setting):
    script = "print(os.getenv('OMP_NUM_THREADS'), os.getenv('OPENBLAS_NUM_THREADS'))"
    share = max(1, len(os.sched_getaffinity(0)) // 3)
    expected = "7 None\n" if user_setting else f"{share} {share}\n"
    assert finish(start(script, "-n 3", env=user_setting))[1].decode() == expected * 3


def test_stdin_goes_to_rank_0_only(start):
    script = """
        if rank == 0:
            wait_until(lambda: has_exited(1))
        print(rank, repr(sys.stdin.read()))
    """
    assert sorted(finish(start(script), b"hello")[1].splitlines()) == [b"0 'hello'", b"1 ''"]


def test_exit_flags_name_exactly_the_ranks_that_have_exited(start):
    script = """
        if rank == 0:
            wait_until(lambda: has_exited(2))
            print(list(os.pread(int(os.environ["AIOCOLL_EXITS_FD"]), 100, 0)))
        elif rank == 1:
            wait_until(lambda: has_exited(0))
    """
    assert finish(start(script, "-n 3")) == (0, b"[0, 0, 1]\n", b"")


def test_lines_stay_whole_and_streams_stay_apart(start):
    script = """
        meet()
        for stream, byte in ((sys.stdout, 0x80 + rank), (sys.stderr, rank)):
            for piece, pieces in [(3, 4)] * 200 + [(50_000, 60), (3, 4)]:
                for _ in range(pieces):
                    stream.buffer.write(bytes([byte]) * piece)
                stream.buffer.write(b"\\n")
    """
    code, stdout, stderr = finish(start(script, "-n 3"))
    assert code == 0
    for output, first_byte in ((stdout, 0x80), (stderr, 0)):
        lines = [(set(line), len(line)) for line in output.splitlines()]
        assert len(lines) == 3 * 202
        for byte in range(first_byte, first_byte + 3):
            lengths = [length for content, length in lines if content == {byte}]
            assert lengths == [12] * 200 + [3_000_000, 12]


def test_last_lines_without_a_newline_are_neither_lost_nor_joined(start):
    assert finish(start("print('end', end='')", "-n 3"))[1] == b"end\nend\nend"


def test_streams_sent_to_one_file_keep_their_order(start):
    script = "for n in range(200): print(n, file=sys.stderr if n % 2 else sys.stdout)"
    stdout = finish(start(script, "-n 1", stderr=subprocess.STDOUT))[1]
    assert list(map(int, stdout.split())) == list(range(200))


def test_an_endless_progress_bar_shows_and_does_not_silence_other_ranks(start, tmp_path):
    script = """
        while rank == 0:
            print("\\rworking", end="")
            time.sleep(0.01)
        wait_until(lambda: os.path.exists("go"))
        print("news")
    """
    launcher = start(script)
    read_until(launcher.stdout, b"\rworking")
    (tmp_path / "go").touch()
    assert read_until(launcher.stdout, b"news\n").endswith(b"\nnews\n")


def test_a_closed_pipe_ends_the_job_quietly(start):
    launcher = start("while True: print(os.getpid())")
    (pid,) = read_pids(launcher, 1)
    launcher.stdout.close()
    assert launcher.wait(DEADLINE) == 128 + signal.SIGPIPE
    assert launcher.stderr.read() == b""
    assert is_gone(pid)


def test_output_that_cannot_be_written_is_a_failure(start):
    with open("/dev/full", "wb") as full:
        code, _, stderr = finish(start("print('result')", stdout=full))
    assert (code, stderr) == (1, b"aiocoll: output was lost: No space left on device\n")


def test_a_reader_that_stalls_does_not_hold_up_signals(start):
    launcher = start("while True: print('x' * 1_000_000)", "-n 1")
    read_until(launcher.stdout, b"x")
    launcher.terminate()
    assert launcher.wait(DEADLINE) == 128 + signal.SIGTERM


# Signals are blocked and taken one at a time. SIGUSR2 is always sent last, and ends the count.
COUNT_SIGNALS = """
    names = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTERM"]
    watched = [signal.Signals[name] for name in names]
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    if rank == 0 and sys.stdin.isatty():
        print("hello", input("name? "))
    print("ready")
    while (signum := signal.sigwait(watched)) != signal.SIGUSR2:
        print(f"{rank}:{signum.name}.")
    print(f"{rank}:SIGUSR2.")
"""


def test_signals_reach_each_rank_exactly_once(start):
    def own_group():
        os.setpgid(0, 0)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup.

    launcher = start(COUNT_SIGNALS, preexec_fn=own_group)
    read_until(launcher.stdout, b"ready\n", 2)
    for name in ["SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGTERM", "SIGUSR2"]:
        os.killpg(launcher.pid, signal.Signals[name])
        lines = read_until(launcher.stdout, b"\n", 2).decode().split()
        assert sorted(lines) == [f"0:{name}.", f"1:{name}."]
    assert finish(launcher) == (0, b"", b"")


def test_a_terminal_shows_prompts_feeds_rank_0_and_interrupts_once(start):
    keyboard_end, program_end = pty.openpty()
    launcher = start(
        COUNT_SIGNALS,
        stdin=program_end,
        stdout=program_end,
        stderr=program_end,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    with open(keyboard_end, "r+b", buffering=0) as terminal, open(program_end, "rb"):
        screen = read_until(terminal, b"name? ")
        terminal.write(b"Ada\n")
        screen += read_until(terminal, b"ready", 2 - screen.count(b"ready"))
        assert b"hello Ada" in screen
        terminal.write(b"\x03")
        screen += read_until(terminal, b"SIGINT.", 2)
        launcher.send_signal(signal.SIGUSR2)
        screen += read_until(terminal, b"SIGUSR2.", 2)
        assert (screen.count(b"0:SIGINT"), screen.count(b"1:SIGINT")) == (1, 1)
        assert launcher.wait(DEADLINE) == 0


def test_ctrl_z_stops_the_ranks_until_the_launcher_continues(start):
    launcher = start("print(os.getpid()); time.sleep(60)", process_group=0)
    pids = [launcher.pid, *read_pids(launcher, 2)]
    launcher.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(process_status(pid, "State") == "T" for pid in pids))
    launcher.send_signal(signal.SIGCONT)
    wait_until(lambda: all(process_status(pid, "State") == "S" for pid in pids))


@pytest.mark.parametrize(
    ("failure", "code", "how"),
    [
        ("sys.exit(7)", 7, "exited with code 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL"),
    ],
)
def test_the_first_failure_is_reported_and_the_others_may_clean_up(start, failure, code, how):
    script = f"""
        if rank == 1:
            print("last words", file=sys.stderr)
            {failure}
        wait_until(lambda: has_exited(1))
        time.sleep(0.1)
        print("cleaned up")
        sys.exit(9)
    """
    result = finish(start(script, "-n 2 --grace 20", env={"AIOCOLL_GRACE": "0"}))
    assert result == (code, b"cleaned up\n", f"last words\naiocoll: rank 1 {how}\n".encode())


def test_an_endless_grace_lets_the_others_finish(start):
    script = """
        if rank == 0:
            sys.exit(3)
        wait_until(lambda: has_exited(0))
        print("finished")
    """
    code, stdout, _ = finish(start(script, "-n 2", env={"AIOCOLL_GRACE": "inf"}))
    assert (code, stdout) == (3, b"finished\n")


def test_ranks_that_outstay_the_grace_get_term_and_then_kill(start):
    script = """
        signal.signal(signal.SIGTERM, lambda *_: print(rank, "got TERM"))
        meet()
        if rank == 0:
            sys.exit(3)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(60)
    """
    code, stdout, _ = finish(start(script, "-n 3", env={"AIOCOLL_GRACE": "0.1"}))
    assert (code, sorted(stdout.splitlines())) == (3, [b"1 got TERM", b"2 got TERM"])


@pytest.mark.parametrize(
    ("endings", "code"),
    [(["die", "0", "die"], 0), (["die", "4", "5"], 4), (["die", "die", "die"], 137)],
)
def test_keep_going_judges_the_job_by_its_survivors(start, endings, code):
    script = """
        wait_until(lambda: rank == 0 or has_exited(rank - 1))
        time.sleep(0.02)
        print(rank)
        if sys.argv[1 + rank] == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        sys.exit(int(sys.argv[1 + rank]))
    """
    reports = "".join(
        f"aiocoll: rank {rank} "
        + ("was killed by SIGKILL\n" if ending == "die" else f"exited with code {ending}\n")
        for rank, ending in enumerate(endings)
        if ending != "0"
    )
    result = finish(start(script, "-n 3 --keep-going --grace 0", endings))
    assert result == (code, b"0\n1\n2\n", reports.encode())


# The grandchild is as hard to end as can be: deaf to SIGTERM, and in a session of its own.
LEAVE_A_GRANDCHILD = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(os.getpid(), subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
"""


def test_nothing_outlives_a_job_that_succeeds(start):
    launcher = start(LEAVE_A_GRANDCHILD)
    pids = read_pids(launcher, 2)
    assert launcher.wait(DEADLINE) == 0
    assert all(map(is_gone, pids))


def test_nothing_outlives_a_killed_launcher_even_if_stopped(start):
    launcher = start(LEAVE_A_GRANDCHILD + "    time.sleep(60)", process_group=0)
    pids = read_pids(launcher, 2)
    reaper = process_status(pids[0], "PPid")
    os.kill(pids[0], signal.SIGSTOP)
    os.killpg(launcher.pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, [*pids, reaper])))


def test_the_job_ends_if_its_reaper_is_killed(start):
    script = """
        print(os.getppid(), os.getpid(), subprocess.Popen(["sleep", "60"]).pid)
        time.sleep(60)
    """
    launcher = start(script)
    pids = read_pids(launcher, 2)
    os.kill(pids[0], signal.SIGKILL)
    assert launcher.wait(DEADLINE) == 137
    wait_until(lambda: all(map(is_gone, pids)))


def test_an_idle_launcher_does_not_run(start):
    script = """
        if rank == 0:  # Leaves a line unfinished, while the other rank leaves its pipes closed.
            print(os.getppid(), end=" ")
            time.sleep(60)
    """
    launcher = start(script)
    pids = [launcher.pid, int(read_until(launcher.stdout, b" "))]

    def activity():
        threads = [thread for pid in pids for thread in os.listdir(f"/proc/{pid}/task")]
        return [
            [process_status(thread, field) for field in ("State", "voluntary_ctxt_switches")]
            for thread in threads
        ]

    def sleeps_undisturbed():
        before = activity()
        time.sleep(0.3)
        return before == activity() and all(state == "S" for state, _ in before)

    wait_until(sleeps_undisturbed)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("", "name a command: run, bench"),
        ("run job.py", "required: -n"),
        ("run -n 0 job.py", "'0' is not a number of ranks"),
        ("run -n 2", "name a script"),
        ("run -n 2 python job.py", "no such script: 'python'; leave out the interpreter"),
        ("run -n 2 --grace nan job.py", "'nan' is not a number of seconds"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, command, complaint):
    result = subprocess.run(
        [*AIOCOLL, *command.split()], cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert complaint in line
