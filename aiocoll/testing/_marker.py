"""The `ranks` marker: checking it, combining several, and what they ask of one test."""

import math
import numbers
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest

TIMEOUT_OPTION = "aiocoll_timeout"
_CASE = "aiocoll_ranks"  # The parameter that tells a test's items apart.
_LAUNCHERS = ("auto", "mpirun")


class MarkerError(Exception):
    def __init__(self, problem: str) -> None:
        super().__init__(f"bad @pytest.mark.ranks: {problem}")


class _Case(NamedTuple):
    size: int | None
    transport: str | None


@dataclass(frozen=True)
class Needs:
    """What one test item asks for. With no count, it takes the ranks that pytest has."""

    count: int | None
    transport: str
    launcher: str
    timeout: float
    may_die: frozenset[int]

    @property
    def mpirun(self) -> bool:
        overridden = os.environ.get("AIOCOLL_TRANSPORT") if self.transport == "auto" else None
        return self.launcher == "mpirun" or (overridden or self.transport) == "mpi"


def _is_integer(value: object, least: int) -> bool:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_whole and int(value) >= least  # type: ignore[call-overload]


def _check_keyword(name: str, value: Any) -> None:
    match name:
        case "transport":
            names = value if isinstance(value, list | tuple) else [value]
            fits = bool(names) and all(isinstance(each, str) and each for each in names)
            rule = "a transport's name or a list of them"
        case "launcher":
            fits, rule = value in _LAUNCHERS, '"auto" or "mpirun"'
        case "timeout":
            fits = isinstance(value, int | float) and not isinstance(value, bool) and value > 0
            rule = "a positive number of seconds, or math.inf"
        case "may_die":
            fits = isinstance(value, list | tuple | set | frozenset | range)
            fits, rule = fits and all(_is_integer(rank, 0) for rank in value), "a list of ranks"
        case _:
            raise MarkerError(f"it takes transport, launcher, timeout and may_die; not {name}")
    if not fits:
        raise MarkerError(f"{name} must be {rule}, not {value!r}")


def _combine(closest_first: Iterable[pytest.Mark]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for mark in closest_first:
        for count in mark.args:
            if not _is_integer(count, 1):
                raise MarkerError(
                    f"a rank count must be a positive integer, as in ranks(2, 3); not {count!r}"
                )
        for name, value in mark.kwargs.items():
            _check_keyword(name, value)
        counts = {"counts": list(dict.fromkeys(map(int, mark.args)))} if mark.args else {}
        settings = {**counts, **mark.kwargs, **settings}
    return settings


def _check_may_die(settings: dict[str, Any]) -> None:
    most = max(settings.get("counts", [math.inf]))
    if beyond := [rank for rank in settings.get("may_die", ()) if rank >= most]:
        raise MarkerError(f"may_die names rank {beyond[0]}, but the last rank is {most - 1}")


def parametrize(metafunc: pytest.Metafunc) -> None:
    """One item for each count, and for each transport of a list."""
    settings = _combine(metafunc.definition.iter_markers("ranks"))
    _check_may_die(settings)
    transports = settings.get("transport")
    cases = [
        _Case(count, transport)
        for count in settings.get("counts", [None])
        for transport in (transports if isinstance(transports, list | tuple) else [None])
    ]
    if cases != [_Case(None, None)]:
        metafunc.fixturenames.append(_CASE)
        metafunc.parametrize(_CASE, cases, ids=map(_case_id, cases))


def _case_id(case: _Case) -> str:
    count = f"{case.size}rank{'s' * (case.size > 1)}" if case.size else None
    return "-".join(filter(None, [count, case.transport]))


def _only(values: Sequence[Any], what: str) -> Any:
    if len(values) > 1:
        raise MarkerError(
            f"several {what} need several tests, which a marker can make only from a test "
            "function, its class or its module; not from a parameter or a unittest.TestCase"
        )
    return values[0]


def needs_of(item: pytest.Item) -> Needs:
    callspec = getattr(item, "callspec", None)
    # pytest lists a parameter's marks after the function's, but they are the more specific.
    on_parameters = [mark for mark in callspec.marks if mark.name == "ranks"] if callspec else []
    case = callspec.params.get(_CASE, _Case(None, None)) if callspec else _Case(None, None)
    specific = _combine(on_parameters)
    settings = _combine(item.iter_markers("ranks")) | specific
    if case.size and "counts" in specific:
        raise MarkerError("the test gives the rank counts, so a parameter may give only keywords")
    _check_may_die(settings)
    transport = specific.get("transport") or case.transport or settings.get("transport", "auto")
    return Needs(
        count=case.size or _only(settings.get("counts", [None]), "rank counts"),
        transport=transport if isinstance(transport, str) else _only(transport, "transports"),
        launcher=settings.get("launcher", "auto"),
        timeout=settings.get("timeout") or default_timeout(item.config),
        may_die=frozenset(map(int, settings.get("may_die", ()))),
    )


def default_timeout(config: pytest.Config) -> float:
    try:
        if (seconds := float(config.getini(TIMEOUT_OPTION))) > 0:
            return seconds
        problem = f"not {seconds:g}"
    except (TypeError, ValueError) as error:
        problem = str(error)
    raise pytest.UsageError(f"{TIMEOUT_OPTION} must be a positive number of seconds: {problem}")


def uses_world(item: pytest.Item) -> bool:
    """Whether it gets this plugin's fixture, and not only a project's own of the same name."""
    if not isinstance(item, pytest.Function) or "world" not in item.fixturenames:
        return False
    for definition in reversed(item._fixtureinfo.name2fixturedefs.get("world", ())):
        if definition.func.__module__ == f"{__package__}._plugin":
            return True
        if "world" not in definition.argnames:
            break
    return False


def is_ours(item: pytest.Item) -> bool:
    return item.get_closest_marker("ranks") is not None or uses_world(item)


def is_derandomized(item: pytest.Item) -> bool:
    """Hypothesis then needs no seed, and warns of one. That is its default on a CI server."""
    settings = getattr(getattr(item, "obj", None), "_hypothesis_internal_use_settings", None)
    return bool(getattr(settings, "derandomize", False))
