"""The end of the process: closing what is open, and ending the job when this rank has failed."""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from aiocoll import _settings
from aiocoll._core.native import join_devices
from aiocoll._errors import PeerFailedError
from aiocoll._optypes import Kind
from aiocoll._os import fork, processes
from aiocoll._world import exit_status, launchers, runtime, service
from aiocoll._world.exit_hooks import ExitHooks
from aiocoll._world.exit_status import is_failure as is_failure
from aiocoll._world.routing import NetworkLink
from aiocoll._world.runtime import OpenGroup

_DEVICE_SECONDS = 1.0  # Destroying a communicator waits for the other ranks of its host.
FLUSH_SECONDS = 3.0  # How long an abort or an os._exit keeps trying a peer that is not reading.


class Job(Protocol):
    """Ranks whose launcher does not end the job for them, and that must leave together."""

    @property
    def is_running(self) -> bool: ...

    def end_after_grace(self, failure: BaseException) -> None: ...

    def end(self, failure: BaseException) -> None: ...

    def leave(self, failure: BaseException | None, deadline: float) -> None:
        """Wait for the other ranks. With a failure, end the job if they do not all come in time."""

    def finalize(self) -> None:
        """After `leave`, what is otherwise done as the interpreter ends."""

    def do_without(self, silent: Mapping[int, tuple[int, float]]) -> None:
        """Those of `runtime.left_behind`. From now on, `check` may end the job for them."""

    def check(self) -> None: ...


_job: Job | None = None


@fork.in_child
def _forget_job() -> Job | None:
    """A forked child may make worlds of its own, but it is for its parent to leave the job."""
    global _job
    inherited, _job = _job, None
    return inherited


def watch_process() -> None:
    _hooks.arm()


def watch_job(make_job: Callable[[Callable[[], bool]], Job]) -> None:
    """The job is given a function to call if it ends before the process does."""
    global _job
    _job = _job or make_job(_close_for_job)


def open_groups() -> list[OpenGroup]:
    return [group for each in runtime.running() for group in each.groups()]


def _fail(error: BaseException) -> None:
    if not isinstance(error, PeerFailedError):  # The job is to end with the code of its cause.
        launchers.announce_failure(processes.exit_code(error))
    for group in open_groups():
        group._abort_for(error)
    if _job is not None and _job.is_running:
        _job.end_after_grace(error)


def _after_main() -> None:
    """Not later: a thread that waits for a peer would never be joined."""
    if (failure := exit_status.failure()) is not None:
        _fail(failure)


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


def _wait_for_links(job: Job, deadline: float) -> None:
    """A job must not end with frames under way, or while the service thread polls its links."""
    job.do_without(runtime.left_behind)
    while service.closing_links() and time.monotonic() <= deadline:
        job.check()
        time.sleep(0.005)


def _close_for_job() -> bool:
    """Closes the worlds whose links may need the job. False in a forked child."""
    if _job is None or not _hooks.is_armed:
        return False
    in_need = [each for each in runtime.running() if each.may_use_mpi]
    close_all([group for each in in_need for group in each.groups()])
    while any(each.is_lingering for each in in_need):
        time.sleep(0.005)
    _wait_for_links(_job, math.inf)
    return True


def _has_closing_sockets() -> bool:
    return any(isinstance(link, NetworkLink) for link in service.closing_links())


def _flush() -> None:
    """Gives what this rank has finished sending a bounded time to leave the process."""
    deadline = time.monotonic() + FLUSH_SECONDS
    while _has_closing_sockets() or any(each.engine.has_unsent() for each in runtime.running()):
        if time.monotonic() > deadline:
            return
        time.sleep(0.001)


def _end(is_abrupt: bool) -> None:
    failure = exit_status.failure()
    deadline = math.inf if failure is None else time.monotonic() + _settings.grace()
    try:
        if failure is not None:
            _fail(failure)
        close_all(open_groups())
        while runtime.running() and time.monotonic() < deadline:  # Dropped groups are closing.
            time.sleep(0.001)
            close_all(open_groups())
        while _has_closing_sockets() and time.monotonic() < deadline:
            time.sleep(0.001)
        if _job is not None and _job.is_running:
            _wait_for_links(_job, deadline)
            _job.leave(failure, deadline)
    except BaseException as error:  # Such as Ctrl-C. Leaving together would now wait for ever.
        if _job is not None and _job.is_running:
            _job.end(error)
        _fail(error)
        raise
    if _job is not None and is_abrupt:
        _job.finalize()
    service.join_if_idle()
    join_devices(_DEVICE_SECONDS)


_hooks = ExitHooks(_after_main, _end, _flush)
