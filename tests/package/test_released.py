"""Every call that a release took is still taken, and means the same."""

from pathlib import Path

import pytest
from support.interface import current, parse

LINES = Path(__file__).with_name("released.txt").read_text().splitlines()
RELEASED = {name: bracket + rest for name, bracket, rest in (x.partition("(") for x in LINES)}


def serves(old, new, has_same_place):
    """Whether a parameter takes all that an earlier one did."""
    kinds = {old.kind}
    if old.kind in (old.POSITIONAL_ONLY, old.KEYWORD_ONLY):
        kinds.add(old.POSITIONAL_OR_KEYWORD)
    is_placed = has_same_place or old.kind in (old.KEYWORD_ONLY, old.VAR_KEYWORD)
    keeps_default = old.default is old.empty or repr(old.default) == repr(new.default)
    return new.kind in kinds and is_placed and keeps_default


def breaks(released, now):
    if not (released and now):
        return released != now
    old, new = parse(released).parameters, parse(now).parameters
    added = [each for name, each in new.items() if name not in old]
    return any(
        name not in new or not serves(each, new[name], list(new).index(name) == place)
        for place, (name, each) in enumerate(old.items())
    ) or any(
        each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        for each in added
    )


def test_no_released_call_is_broken():
    now = current()
    assert [name for name in RELEASED if name not in now or breaks(RELEASED[name], now[name])] == []


def test_all_that_is_public_is_recorded():
    """CONTRIBUTING.md has the command. Run it only while the test above passes."""
    assert current() == RELEASED


@pytest.mark.parametrize(
    ("now", "is_break"),
    [
        ("(x, op='sum', tag=0, *, name=None, out=None, **options)", False),
        ("(x=None, op='sum', out=None)", False),
        ("(array, op='sum', *, out=None)", True),
        ("(x, tag=0, op='sum', *, out=None)", True),
        ("(x, op='max', *, out=None)", True),
        ("(x, op, *, out=None)", True),
        ("(x, *, op='sum', out=None)", True),
        ("(x, /, op='sum', *, out=None)", True),
        ("(x, op='sum', *, name, out=None)", True),
        ("(x, op='sum')", True),
        ("", True),
    ],
)
def test_what_counts_as_a_break(now, is_break):
    assert breaks("(x, op='sum', *, out=None)", now) == is_break
