"""The public names and their parameters. As a script, it prints tests/package/released.txt."""

import enum
import importlib
import inspect
from inspect import Parameter

import aiocoll

MODULES = [
    "aiocoll",
    "aiocoll.contract",
    "aiocoll.graph",
    "aiocoll.parallel",
    "aiocoll.stream",
    "aiocoll.testing",
]
LITERALS = int | float | str | tuple | None


def members_of(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("aiocoll")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in names if not name.startswith("_")}


def parse(text):
    """The `Signature` that is written so."""
    return inspect.signature(eval(f"lambda {text[1:-1]}: None", {"ANY": aiocoll.ANY}))


def signature_of(function):
    # `inspect` cannot look up ANY in the signature of a compiled method.
    if compiled := getattr(function, "__text_signature__", None):
        return compiled.replace("$", "")
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = each.default.value if isinstance(each.default, enum.Enum) else each.default
        if default is not Parameter.empty and not isinstance(default, LITERALS):
            default = ...  # ANY
        parameters.append(each.replace(annotation=Parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def entries_of(name, thing):
    yield name, signature_of(thing) if inspect.isroutine(thing) else ""
    if inspect.isclass(thing):
        if inspect.isfunction(thing.__init__) and thing.__init__.__module__.startswith("aiocoll"):
            yield f"{name}.__init__", signature_of(thing.__init__)
        for member in sorted(members_of(thing)):
            yield from entries_of(f"{name}.{member}", getattr(thing, member, None))


def current():
    """Each public name, with its parameters if it is a function."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            found.update(entries_of(f"{module.__name__}.{name}", getattr(module, name)))
    return found


if __name__ == "__main__":
    for entry in current().items():
        print(*entry, sep="")
