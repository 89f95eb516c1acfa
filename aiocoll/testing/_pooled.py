"""A rank of a pool: a pytest that reports nothing itself, and collects a file only on demand."""

import contextlib
import faulthandler
import gc
import json
import os
import socket
import sys

import pytest

from aiocoll import CommunicationError, init
from aiocoll._lowlevel import launchers
from aiocoll.testing._agent import Agent, leave_records_to_others, redirect_terminal
from aiocoll.testing._stack_dump import DUMP_SIGNAL
from aiocoll.testing._trial import address_of

# What only the controlling pytest should do. Some are other plugins' options.
_OVERRIDES: dict[str, object] = {
    **dict.fromkeys(["lf", "failedfirst", "newfirst", "cacheclear", "usepdb", "trace"], False),
    **dict.fromkeys(["stepwise", "stepwise_skip", "stepwise_reset", "looponfail"], False),
    **dict.fromkeys(["xmlpath", "pastebin", "debug", "report_log", "htmlpath"], None),
    "log_file": os.devnull,
    "maxfail": 0,
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
}


class PooledRank:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        given = json.loads(config.option.aiocoll_pool)
        launcher = launchers.detect_launcher()
        self._rank = launcher.rank if launcher else 0
        self._has_mpi = launcher is not None and launcher.job is None
        self._descriptor: int = given["socket"]
        self._files: dict[str, pytest.File] = {}  # Not yet collected.
        self._items: dict[tuple[str, ...], pytest.Item] = {}
        self._problems: list[str] = []
        self._is_deferring = True
        faulthandler.register(DUMP_SIGNAL, given["stacks"])
        for name, value in _OVERRIDES.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        if given["basetemp"]:
            config.option.basetemp = os.path.join(given["basetemp"], f"rank{self._rank}")
        config.args = list(dict.fromkeys(path.partition("::")[0] for path in config.args))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        nowhere = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
        self._config.add_cleanup(nowhere.close)
        redirect_terminal(self._config, nowhere)
        leave_records_to_others(self._config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> pytest.CollectReport | None:
        # A pool is replaced after every death, and should not import the whole suite each time.
        if not (self._is_deferring and isinstance(collector, pytest.Module)):
            return None
        if not type(collector).__name__.startswith("Doctest"):
            self._files[str(collector.path)] = collector
        return pytest.CollectReport(collector.nodeid, "passed", None, [])

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._problems.append(report.longreprtext)

    def _collect(self, file: pytest.File) -> list[pytest.Item]:
        self._problems.clear()
        items = list(file.session.genitems(file))
        # For the marks that it adds. The choice of tests has been made already.
        self._config.hook.pytest_collection_modifyitems(
            session=file.session, config=self._config, items=list(items)
        )
        # What is imported stays. Searching it for garbage would be a third of a short rank's life.
        gc.collect()
        gc.freeze()
        return items

    def _find(self, address: list[str]) -> pytest.Item:
        if (file := self._files.pop(address[0], None)) is not None:
            self._items |= {tuple(address_of(item) or ()): item for item in self._collect(file)}
        if tuple(address) not in self._items:
            reason = "it has no test of this name. Parameters must be the same in every process"
            raise LookupError("\n".join(["", *self._problems]) or reason)
        return self._items[tuple(address)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool:
        self._is_deferring = False
        if self._has_mpi:  # Starting MPI is slow, and not part of the first test.
            with contextlib.suppress(CommunicationError):  # The test's own `init` will report it.
                init("shm").close()
        # The socket outlives this session, so that a rank's end is noticed only at its exit.
        connection = socket.socket(fileno=os.dup(self._descriptor))
        lines = connection.makefile("r", encoding="ascii")
        agent = Agent(
            self._config, lambda line: connection.sendall(f"{line}\n".encode()), lines.readline
        )
        self._config.add_cleanup(connection.close)
        agent.tell("hello", rank=self._rank, pid=os.getpid())
        agent.serve(self._find)
        lines.close()
        return True
