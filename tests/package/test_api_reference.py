"""The API reference is made from docstrings, so every public name needs one, and a place there."""

import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest
from support import ROOT
from support.interface import MODULES, members_of, parse, signature_of

import aiocoll

PAGE = (ROOT / "docs" / "api.md").read_text()
# The docstring of ProcessGroup, or of the module, has these.
COMMON = {"sync_op", "use_calc_stream", "timeout", "stream", "name", "options", "group", "self"}
DOCUMENTED = [name for name in MODULES if name != "aiocoll.contract"]


def public_modules():
    """From the files, so that torch is not imported."""
    root = Path(aiocoll.__file__).parent
    for file in root.rglob("*.py"):
        parts = file.relative_to(root.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if "transports" not in parts and not any(part.startswith("_") for part in parts):
            yield ".".join(parts)


def parameters_of(function):
    return set(parse(signature_of(function)).parameters)


def is_made_by_callers(kind):
    is_exempt = issubclass(kind, BaseException | enum.Enum) or kind is aiocoll.Serializer
    return inspect.isfunction(kind.__init__) and not is_exempt


def assert_documents(thing):
    words = set(re.findall(r"\w+", thing.__doc__ or ""))
    assert words, thing
    if inspect.isroutine(thing):
        assert parameters_of(thing) - COMMON - words == set(), thing
    elif inspect.isclass(thing) and is_made_by_callers(thing):
        assert parameters_of(thing.__init__) - COMMON - words == set(), thing


def test_every_public_module_is_on_the_page():
    assert set(public_modules()) <= set(re.findall(r"aiocoll[\w.]*", PAGE))


def test_every_name_of_the_package_is_on_the_page():
    """The other modules are taken whole."""
    assert set(aiocoll.__all__) <= set(re.findall(r"^\.\. auto\w+:: aiocoll\.(\w+)", PAGE, re.M))


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstrings_name_every_member_and_argument(name):
    module = importlib.import_module(name)
    for thing in (getattr(module, public) for public in module.__all__):
        assert_documents(thing)
        if inspect.isclass(thing) and not issubclass(thing, enum.Enum):
            for member in members_of(thing):
                if f"{member}: " not in thing.__doc__.partition("Attributes:")[2]:
                    assert_documents(getattr(thing, member))
