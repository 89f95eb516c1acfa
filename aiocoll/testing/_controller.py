"""Plain pytest: sends each marked test to a pool of ranks, and reports it as its own."""

import functools
import os
import sys
from typing import TYPE_CHECKING

import pytest

from aiocoll._lowlevel import CommandError, find_mpirun
from aiocoll.testing import _marker
from aiocoll.testing._marker import MarkerError, Needs

if TYPE_CHECKING:
    from aiocoll.testing._pool import Pool

_PoolKey = tuple[int, bool]  # The number of ranks, and whether mpirun starts them.


def is_plainly_skipped(item: pytest.Item) -> bool:
    """Such a test needs no ranks. Conditions given as text are left for the ranks to judge."""
    conditions = [
        condition
        for mark in item.iter_markers("skipif")
        for condition in (*mark.args, mark.kwargs.get("condition"))
    ]
    return item.get_closest_marker("skip") is not None or any(c is True for c in conditions)


def _pool_key(item: pytest.Item) -> _PoolKey | None:
    """None for a test that stays in this process, if only to be skipped or refused."""
    if item.get_closest_marker("ranks") is None or is_plainly_skipped(item):
        return None
    try:
        needs = _marker.needs_of(item)
    except MarkerError:
        return None
    if needs.count is None and not (needs.mpirun and _marker.uses_world(item)):
        return None
    return needs.count or 1, needs.mpirun


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        # As they are now: the tests that run in this process may change them.
        self._environment, self._path = dict(os.environ), list(sys.path)
        self._pools: dict[_PoolKey, Pool] = {}
        self._successors: dict[pytest.Item, pytest.Item] | None = None

    @functools.cached_property
    def _mpirun(self) -> list[str] | str:
        """The command, or why there is none."""
        try:
            return find_mpirun()
        except CommandError as error:
            return str(error)

    def _successor(self, item: pytest.Item) -> pytest.Item | None:
        """The next test for the same pool, which decides what fixtures its ranks keep."""
        if self._successors is None:
            self._successors = {}
            latest: dict[_PoolKey, pytest.Item] = {}
            for each in item.session.items:
                if (key := _pool_key(each)) is not None:
                    if key in latest:
                        self._successors[latest[key]] = each
                    latest[key] = each
        return self._successors.get(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if (key := _pool_key(item)) is None:
            return None
        mpirun = self._mpirun if key[1] else None
        if isinstance(mpirun, str):
            item.add_marker(pytest.mark.skip(reason=mpirun))
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if key in self._pools and self._pools[key].has_lost_a_rank():
            self._pools.pop(key).close()
        if key not in self._pools:
            from aiocoll.testing._pool import Pool

            self._pools[key] = Pool(self._config, key[0], mpirun, self._environment, self._path)
        self._run(item, nextitem, _marker.needs_of(item), key)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _run(
        self, item: pytest.Item, nextitem: pytest.Item | None, needs: Needs, key: _PoolKey
    ) -> None:
        from aiocoll.testing import _reporting

        pool, successor = self._pools[key], self._successor(item)
        trial = pool.run(item, successor, needs)
        if successor is None or not trial.ranks_are_reusable:
            self._pools.pop(key).close()
        reports = _reporting.merge(item, trial)
        # Earlier tests in this process may have left fixtures that end with this one.
        local = pytest.CallInfo.from_call(
            lambda: item.session._setupstate.teardown_exact(nextitem),
            "teardown",
            reraise=(KeyboardInterrupt, pytest.exit.Exception),
        )
        if local.excinfo is not None:
            reports[-1] = pytest.TestReport.from_item_and_call(item, local)
        _reporting.log(item, trial, reports)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        refuse_bad_marker(item)

    def pytest_sessionfinish(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()


def refuse_bad_marker(item: pytest.Item) -> None:
    """For the markers that collection does not see: those on parameters, or added later."""
    if item.get_closest_marker("ranks") is not None:
        try:
            _marker.needs_of(item)
        except MarkerError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
