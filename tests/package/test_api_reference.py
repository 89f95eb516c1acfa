"""docs/api.md has every public name, no other, and the true signatures.

A `##` heading is a module, and a `###` heading is one or more of its classes. Their names are in
the first column of the tables below.
"""

import enum
import importlib
import inspect
import re
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import ROOT

import aiocoll

PAGE = ROOT / "docs" / "api.md"
# What `...` stands for.
COMMON = {"sync_op", "use_calc_stream", "timeout", "stream", "name", "options", "group"}
# Its names are tests, and nobody refers to them.
NOT_LISTED = {"aiocoll.testing.conformance"}


def read_page():
    """For each module, and each of its classes or None: the entries, as name and parameters."""
    sections = defaultdict(lambda: defaultdict(dict))
    module, owners = None, []
    for line in PAGE.read_text().splitlines():
        first_cell = line.split("|")[1] if line.startswith("|") else line
        entries = {m[1]: m[2] for m in re.finditer(r"`([\w.]+)(?:\((.*?)\))?`", first_cell)}
        if line.startswith("## "):
            (module,), owners = entries, [None]
            sections[module][None] = {}
        elif line.startswith("### "):
            owners = list(entries)
            sections[module][None] = entries | sections[module][None]
        elif line.startswith("|"):
            for owner in owners:
                sections[module][owner] |= entries
    return sections


def public_modules():
    """From the files, so that torch is not imported."""
    root = Path(aiocoll.__file__).parent
    for file in root.rglob("*.py"):
        parts = file.relative_to(root.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if "transports" not in parts and not any(part.startswith("_") for part in parts):
            yield ".".join(parts)


def members_of(kind):
    if issubclass(kind, enum.Enum):
        return set(kind.__members__)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("aiocoll")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}


def names_in_init(kind):
    """An instance's own attributes are among them."""
    inits = (vars(base).get("__init__") for base in kind.__mro__)
    return {name for init in inits if inspect.isfunction(init) for name in init.__code__.co_names}


def parameters_of(text):
    return inspect.signature(eval(f"lambda {text}: None", {"ANY": aiocoll.ANY})).parameters


def signature_of(thing):
    # `inspect` cannot look up ANY in the signature of a compiled method.
    if compiled := getattr(thing, "__text_signature__", None):
        return parameters_of(compiled.lstrip("($")[:-1])
    return inspect.signature(thing).parameters


def assert_signature(thing, written):
    if written is None:
        return
    own, is_abridged = re.subn(r"(, )?\.\.\.$", "", written)
    real = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature_of(thing).items()
        if name != "self" and not (is_abridged and name in COMMON)
    ]
    assert list(parameters_of(own).values()) == real, thing


SECTIONS = read_page()


def test_every_public_module_has_a_section():
    assert set(public_modules()) == set(SECTIONS)


@pytest.mark.parametrize("name", sorted(SECTIONS.keys() - NOT_LISTED))
def test_names_and_signatures(name):
    if name == "aiocoll.torch" and find_spec("torch") is None:
        pytest.skip("needs torch")
    module, section = importlib.import_module(name), SECTIONS[name]
    assert set(section[None]) == set(module.__all__)
    for public, written in section[None].items():
        thing = getattr(module, public)
        assert_signature(thing, written)
        if inspect.isclass(thing) and name != "aiocoll.contract":
            assert members_of(thing) - set(section.get(public, ())) == set(), public

    for owner in section.keys() - {None}:
        kinds = [getattr(module, o) for o in section if o and section[o] == section[owner]]
        for member, written in section[owner].items():
            holders = [kind for kind in kinds if member in members_of(kind)]
            assert holders or any(member in names_in_init(kind) for kind in kinds), member
            for kind in holders:
                assert_signature(getattr(kind, member, None), written)


def callables_of(module):
    for thing in map(vars(module).get, module.__all__):
        if not inspect.isclass(thing):
            yield thing
        elif not issubclass(thing, BaseException | enum.Enum):
            yield from (getattr(thing, member, None) for member in members_of(thing))


@pytest.mark.parametrize(
    "name", ["aiocoll", "aiocoll.stream", "aiocoll.graph", "aiocoll.parallel", "aiocoll.testing"]
)
def test_docstrings_name_every_argument(name):
    for thing in filter(inspect.isroutine, callables_of(importlib.import_module(name))):
        words = set(re.findall(r"\w+", thing.__doc__ or ""))
        assert words, thing
        assert signature_of(thing).keys() - COMMON - {"self"} - words == set(), thing
