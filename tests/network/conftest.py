import contextlib
import signal
import socket

import pytest
from support.hosts import Hosts, can_make_hosts


@pytest.fixture(autouse=True)
def _deadline():
    """For the ranks that are in this process."""
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hung"))
    signal.alarm(180)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.fixture
def make_hosts():
    if not can_make_hosts():
        pytest.skip("needs root and iproute2")
    with contextlib.ExitStack() as made:
        yield lambda *arguments, **options: made.enter_context(Hosts(*arguments, **options))


@pytest.fixture
def hosts(make_hosts):
    return make_hosts(2)


@pytest.fixture
def address():
    """A port of this machine's loopback at which nothing listens. No other test gets it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"
