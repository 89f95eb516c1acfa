"""The end of the process: closing what is open, and ending the job when this rank has failed."""

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from types import TracebackType

from aiocoll import _settings
from aiocoll._optypes import Kind
from aiocoll._world import exit_status, launchers, runtime, service
from aiocoll._world.runtime import OpenGroup
from aiocoll.transports.mpi import _bootstrap as mpi

_watched_pid: int | None = None
_watching_mpi = False
_failure: BaseException | None = None  # That this process is ending with.
_job_ender: threading.Timer | None = None
_ending_job = threading.Lock()


def is_failure(error: BaseException | None) -> bool:
    """Whether a group that is left with this exception must be aborted."""
    if isinstance(error, SystemExit):
        exit_status.note(error.code)
        return exit_status.is_failure(error.code)
    return error is not None


def watch_process() -> None:
    global _watched_pid, _failure
    _failure = None
    if _watched_pid is None:
        exit_status.watch()
        previous_hook = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
            try:
                previous_hook(kind, error, at)  # First, so that the cause precedes its effects.
            finally:
                if os.getpid() == _watched_pid and not (hasattr(sys, "ps1") or sys.flags.inspect):
                    _fail(error)

        sys.excepthook = hook
        atexit.register(_at_exit)
    _watched_pid = os.getpid()


def watch_mpi() -> None:
    global _watching_mpi
    if not _watching_mpi:
        _watching_mpi = True
        mpi.before_finalize(_before_mpi_finalize)


def open_groups() -> list[OpenGroup]:
    return [group for each in runtime.running() for group in each.groups()]


def _fail(error: BaseException) -> None:
    global _failure, _job_ender
    _failure = error
    for group in open_groups():
        group._abort_for(error)
    # A timer, because a thread that never ends would keep the exit hook from running.
    if _job_ender is None and _must_end_job() and _settings.grace() < math.inf:
        _job_ender = threading.Timer(_settings.grace(), _end_job)
        _job_ender.daemon = True
        with contextlib.suppress(RuntimeError):  # Too late for threads: the exit hook does it.
            _job_ender.start()


def _must_end_job() -> bool:
    return _failure is not None and _watching_mpi and mpi.is_running()


def _end_job() -> None:
    _ending_job.acquire()  # For good: the timer and the exit hook may both get here.
    code = _failure.code if isinstance(_failure, SystemExit) else 1
    launcher = launchers.detect_launcher()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        who = f"rank {launcher.rank}" if launcher else "a rank"
        sys.stderr.write(f"aiocoll: {who} failed with {_failure!r}, and is ending the job\n")
        sys.stderr.flush()
    time.sleep(0.05)  # The launcher drops output that it has not forwarded yet.
    mpi.end_job(code if isinstance(code, int) and 0 < code < 256 else 1)


def close_all(groups: Sequence[OpenGroup]) -> None:
    """All at once: a peer may need one group's goodbye before it lets another finish."""
    for group in groups:
        for operation in group._unfinished([Kind.COLLECTIVE, Kind.RECEIVE]):
            try:
                operation.warn_unawaited()
            except RuntimeWarning as warning:  # Made an error by -W, but the closing must go on.
                print(f"RuntimeWarning: {warning}", file=sys.stderr)
        group._start_closing()
    for group in groups:
        group.close()


def _wait_for_links(give_up: Callable[[], bool]) -> None:
    """MPI must not be finalized with frames under way, or while the service thread polls it."""
    while service.has_closing_links() and not give_up():
        time.sleep(0.005)


def _before_mpi_finalize() -> None:
    global _watching_mpi
    if _watching_mpi and os.getpid() == _watched_pid:
        _watching_mpi = False
        using_mpi = [each for each in runtime.running() if each.tended_links or each.engine.link]
        close_all([group for each in using_mpi for group in each.groups()])
        _wait_for_links(lambda: False)
        mpi.wait_for_all_to_exit(lambda: False)


def _at_exit() -> None:
    global _watching_mpi, _failure
    if os.getpid() != _watched_pid:
        return
    _failure = _failure or exit_status.failure()
    deadline = math.inf if _failure is None else time.monotonic() + _settings.grace()
    try:
        if _failure is not None:
            _fail(_failure)
        close_all(open_groups())
        while runtime.running() and time.monotonic() < deadline:  # Dropped groups are closing.
            time.sleep(0.001)
            close_all(open_groups())
        if _watching_mpi and mpi.is_running():
            _wait_for_links(lambda: time.monotonic() > deadline)
            all_left = mpi.wait_for_all_to_exit(lambda: time.monotonic() > deadline)
            if _failure is not None and not all_left:
                time.sleep(max(0.0, min(deadline - time.monotonic(), 1e6)))
                _end_job()
            if _job_ender is not None:
                _job_ender.cancel()
            _watching_mpi = False
            mpi.finalize_if_ours()
    except BaseException as error:  # Such as Ctrl-C. MPI_Finalize would now wait for ever.
        _failure = error
        if _must_end_job():
            _end_job()
        _fail(error)
        raise
    service.join_if_idle()
