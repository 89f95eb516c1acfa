"""Describes names of whichever `cupy` is importable, so that the two can be compared.

As a script, it reads a JSON list of dotted names, and writes their descriptions.
"""

import contextlib
import functools
import inspect
import json
import re
import sys
import types

_PROTOCOL = re.compile(r"__(array|cuda|dlpack).*__")
_OPERATORS = {f"__{name}__" for name in "enter exit int float len iter matmul imatmul".split()}  # noqa: SIM905


def _is_public(name):
    return not name.startswith("_") or name in _OPERATORS or bool(_PROTOCOL.fullmatch(name))


def _blank(kind):
    """Without a GPU construction fails, but some attributes are set before it does."""
    instance = object.__new__(kind)
    with contextlib.suppress(Exception):
        instance.__init__(*{"Stream": [True], "ExternalStream": [0]}.get(kind.__name__, []))
    return instance


def _member(owner, name):
    if isinstance(owner, type) and not hasattr(owner, name):
        if issubclass(owner, Exception):
            return getattr(owner(1), name)
        return getattr(_blank(owner), name)
    return getattr(owner, name)


def _from_docstring(function):
    """Cython puts a signature on the first line, with C types."""
    found = re.match(
        r"[\w.]+\((.*?)\)(?: -> .*)?$", (function.__doc__ or "").strip().split("\n")[0]
    )
    if found is None:
        return None
    parameters = []
    for parameter in filter(None, found[1].split(", ")):
        declaration, equals, default = parameter.partition("=")
        parameters.append(declaration.split(":")[0].split()[-1] + equals + default.strip())
    return parameters


def _signature(function):
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return _from_docstring(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(inspect.Signature(bare))[1:-1].replace("<class 'float'>", "float")
    if text in ("*args, **kwargs", "self, /, *args, **kwargs"):
        return _from_docstring(function) or text.split(", ")
    return text.split(", ") if text else []


def describe(path):
    import cupy

    *parents, name = path.split(".")[1:]
    try:
        owner = functools.reduce(getattr, parents, cupy)
        value = _member(owner, name)
    except (AttributeError, TypeError):
        return {"missing": True}
    if type(value) in (int, bool, float) and isinstance(owner, types.ModuleType):
        return {"constant": repr(value)}
    if name in _OPERATORS:
        return {}
    if path == "cupy.ndarray" and value.__doc__:  # Its own `__new__` takes anything.
        return {"signature": _from_docstring(value)}
    if type(value).__name__ == "ufunc":
        return {"ufunc": [value.nin, value.nout]}
    if not callable(value) or getattr(value, "__module__", None) == "numpy":
        return {}
    if hasattr(value, "_keywords"):
        return {"keywords": value._keywords}
    return {"signature": [each for each in _signature(value) or () if each != "self"]}


def public_names(owner, path, instances):
    """Of the simulator. `instances` has the attributes that classes do not show."""
    names = set(dir(owner))
    if isinstance(owner, type):
        names -= set(dir(Exception if issubclass(owner, Exception) else object))
        names.update(*(vars(each) for each in instances if isinstance(each, owner)))
    for name in sorted(filter(_is_public, names)):
        yield f"{path}.{name}"
        value = getattr(owner, name, None)
        if isinstance(owner, types.ModuleType) and isinstance(value, type | types.ModuleType):
            home = getattr(value, "__module__", value.__name__)
            if home.partition(".")[0] in ("cupy", "simulation"):
                yield from public_names(value, f"{path}.{name}", instances)


if __name__ == "__main__":
    import cupy.cuda.nccl  # noqa: F401

    json.dump({path: describe(path) for path in json.load(sys.stdin)}, sys.stdout)
