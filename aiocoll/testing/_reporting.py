"""From what every rank said of a test, the one report that pytest shows."""

import builtins
import copy
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import pytest

from aiocoll._lowlevel import name_ranks
from aiocoll.testing._marker import is_derandomized
from aiocoll.testing._trial import Trial

_Phase = Literal["setup", "call", "teardown"]


@dataclass
class _Result:
    """One rank's report on one phase."""

    rank: int
    report: pytest.TestReport
    raised: str | None  # The first line of the exception.
    is_effect: bool  # It says only that another rank has gone.

    @property
    def gist(self) -> str:
        """The same for ranks whose tracebacks are not each worth showing."""
        crash = getattr(self.report.longrepr, "reprcrash", None)
        return f"{crash.path}:{crash.lineno} {self.raised}" if crash else self.report.longreprtext


def _results(item: pytest.Item, trial: Trial) -> list[_Result]:
    results = []
    for rank, record in enumerate(trial.records):
        for message in record.reports:
            report = item.config.hook.pytest_report_from_serializable(
                config=item.config, data=copy.deepcopy(message["report"])
            )
            report.nodeid, report.location = item.nodeid, item.location
            report.user_properties = [tuple(pair) for pair in report.user_properties]
            if isinstance(report.longrepr, list):  # JSON's version of a skip's tuple.
                report.longrepr = tuple(report.longrepr)
            if not (message["is_exit"] and trial.is_excused(rank)):
                results.append(_Result(rank, report, message["raised"], message["is_effect"]))
    return sorted(results, key=lambda result: result.report.stop)


def _plain_report(item: pytest.Item, when: _Phase, failure: str | None = None) -> pytest.TestReport:
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    outcome: Literal["passed", "failed"] = "passed" if failure is None else "failed"
    return pytest.TestReport(item.nodeid, item.location, keywords, outcome, failure, when)


def _deaths(trial: Trial) -> list[int]:
    dead = [rank for rank, record in enumerate(trial.records) if record.death is not None]
    if len(dead) == len(trial.records):  # No survivor can vouch for the test.
        return dead
    return [rank for rank in dead if not trial.is_excused(rank)]


def _overdue(trial: Trial) -> list[int]:
    return [rank for rank, record in enumerate(trial.records) if record.stack_dump is not None]


def _describe_losses(trial: Trial) -> list[str]:
    lines = [f"rank {rank} {trial.records[rank].death}" for rank in _deaths(trial)]
    if overdue := _overdue(trial):
        lines.append(f"{name_ranks(overdue)} {trial.overdue}")
        finished = {rank for rank, record in enumerate(trial.records) if record.finished}
        if in_time := finished.difference(overdue):
            lines.append(f"{name_ranks(in_time)} had finished")
        for rank in overdue:
            lines += ["", f"rank {rank}:"]
            lines += [f"  {line}" for line in (trial.records[rank].stack_dump or "").splitlines()]
    return lines


def _describe_others(first: _Result | None, others: list[_Result]) -> list[str]:
    lines = []
    alike: dict[str, list[_Result]] = {}
    for other in sorted(others, key=lambda result: result.rank):
        alike.setdefault(other.gist, []).append(other)
    for gist, results in alike.items():
        who = name_ranks({result.rank for result in results})
        if first is not None and gist == first.gist:
            lines.append(f"{who} failed in the same way")
        elif results[0].is_effect:
            lines.append(f"{who} then got {results[0].raised}")
        else:
            lines += [f"{who} failed too:", "", results[0].report.longreprtext, ""]
    return lines


def _annotate(first: _Result, size: int, notes: list[str]) -> pytest.TestReport:
    """Keeps the traceback an object: pytest colours it, and takes its summary line from it."""
    report, title = first.report, f"rank {first.rank} of {size}"
    longrepr: Any = report.longrepr
    notes = [f"The traceback above is from rank {first.rank}.", *notes]
    if hasattr(longrepr, "addsection"):
        longrepr.addsection(title, "\n".join(notes))
        if longrepr.reprcrash is not None:
            longrepr.reprcrash.message = f"rank {first.rank}: {longrepr.reprcrash.message}"
    else:
        report.longrepr = "\n".join([f"{title}: {report.longreprtext}", *notes[1:]])
    return report


def _failure(
    item: pytest.Item, trial: Trial, when: _Phase, failed: list[_Result], losses: list[str]
) -> pytest.TestReport:
    causes = [result for result in failed if not result.is_effect]
    footer = []
    uses_hypothesis = getattr(getattr(item, "obj", None), "is_hypothesis_test", False)
    if uses_hypothesis and not is_derandomized(item):
        seed = item.config.getoption("hypothesis_seed", None) or trial.seed
        footer.append(f"To draw the same examples again, pass --hypothesis-seed={seed}")
    if not causes and (not failed or (losses and _deaths(trial))):
        lines = [*losses, *_describe_others(None, failed), *footer]
        return _plain_report(item, when, "\n".join(lines))
    first = (causes or failed)[0]
    others = _describe_others(first, [result for result in failed if result is not first])
    return _annotate(first, len(trial.records), [*others, *losses, *footer])


def _verdict(
    item: pytest.Item, trial: Trial, when: _Phase, results: list[_Result], losses: list[str]
) -> pytest.TestReport:
    """A rank that skips, or fails as expected, decides over what that does to the others."""
    excuses = [r for r in results if r.report.skipped and not r.is_effect]
    failed = [result for result in results if result.report.failed]
    if excuses:  # With no exception, a failure is a strict xfail that passed on that rank.
        failed = [result for result in failed if result.raised and not result.is_effect]
    if failed or losses:
        if not excuses:  # An xfail mark has turned these into skips.
            failed += [result for result in results if result.report.skipped and result.is_effect]
        return _failure(item, trial, when, failed, losses)
    skipped = [result for result in results if result.report.skipped]
    chosen = excuses or skipped or [result for result in results if result.report.when == when]
    return chosen[-1].report if chosen else _plain_report(item, when)


def _sections(trial: Trial, results: list[_Result], when: _Phase) -> list[tuple[str, str]]:
    sections = []
    for rank, record in enumerate(trial.records):
        own = [r.report for r in results if r.rank == rank]
        own = [report for report in own if when == "teardown" or report.when != "teardown"]
        captured = [(f"Captured {stream}", text) for stream, text in record.output.items() if text]
        captured += own[-1].sections if own else []  # Each report repeats the earlier ones'.
        sections += [(f"{title} on rank {rank}", text) for title, text in captured]
    return sections


def merge(item: pytest.Item, trial: Trial) -> list[pytest.TestReport]:
    """The reports of set-up, the call if there was one, and teardown."""
    results = _results(item, trial)
    losses = _describe_losses(trial)
    lost_in = {trial.records[rank].phase for rank in _deaths(trial) + _overdue(trial)}
    body = [result for result in results if result.report.when != "teardown"]
    ending = [result for result in results if result.report.when == "teardown"]
    # A rank's set-up can fail while another is in its call. Both make up one verdict.
    if lost_in == {"teardown"} and all(result.report.passed for result in body):
        body_losses, ending_losses = [], losses
    else:
        body_losses, ending_losses = losses, []
    was_called = "call" in lost_in or any(result.report.when == "call" for result in body)
    last: _Phase = "call" if was_called else "setup"
    verdict = _verdict(item, trial, last, body, body_losses)
    if not verdict.passed:  # Teardowns that use an aborted group fail for that reason alone.
        ending = [r for r in ending if not (r.is_effect or "GroupClosedError" in f"{r.raised}")]
    reports = [verdict, _verdict(item, trial, "teardown", ending, ending_losses)]
    if verdict.when == "call":
        reports.insert(0, _plain_report(item, "setup"))
    for report in reports:
        durations = [r.report.duration for r in results if r.report.when == report.when]
        report.duration = max(durations, default=0.0)
        if report is verdict and body_losses:
            report.duration = trial.ended - trial.began
    sections = [_sections(trial, results, report.when) for report in reports]
    for report, its_own in zip(reports, sections, strict=True):
        report.sections = its_own
    return reports


def log(item: pytest.Item, trial: Trial, reports: list[pytest.TestReport]) -> None:
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    for heard in trial.warnings:
        name = heard["category"]
        category = getattr(builtins, name, None) or type(name, (Warning,), {})
        message = warnings.WarningMessage(heard["text"], category, heard["file"], heard["line"])
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "when": "runtest",
                "nodeid": item.nodeid,
                "location": None,
            }
        )
