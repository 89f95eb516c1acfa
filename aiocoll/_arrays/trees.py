"""The parts of trees that are not on every call's path: naming, comparing and rebuilding them.

A tree is a dict, list or tuple of arrays and scalars. _core/trees.pxi flattens it to its nodes.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from aiocoll._arrays import dtypes
from aiocoll._arrays.descriptor import Descriptor, joined

MOST_FINGERPRINTS = 2048  # That a message carries.
_JOIN_BELOW = 64 * 1024  # Bytes. Copying a smaller leaf costs less than a call of NCCL does.


class Node(NamedTuple):
    """Nodes are listed depth first, so the root comes first and a parent before its children."""

    parent: int
    key: Any
    item: Any  # A container, an array's descriptor, a scalar or None.
    twin: int  # The node that stands for an array that is tied, or -1.
    fingerprint: int  # 32 bits of all that the ranks must agree on.


def _plain(key: Any) -> Any:
    """Keys that are equal must read alike, whether or not they are NumPy's."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    if isinstance(key, str):
        return str.__str__(key)
    return key.__index__() if hasattr(key, "__index__") else key


def path_of(role: str, keys: Sequence[Any]) -> str:
    return role + "".join(f"[{_plain(key)!r}]" for key in keys)


def _paths(nodes: Sequence[Node], role: str) -> list[str]:
    paths = [role]
    for node in nodes[1:]:
        paths.append(path_of(paths[node.parent], [node.key]))
    return paths


def _summary(item: Any) -> str:
    if isinstance(item, Descriptor):
        unit = "" if item.unit is None else f" in {item.unit.name}"
        place = " on the device" if item.on_device else ""
        return f"{dtypes.name_of(item.dtype)}{list(item.shape)}{unit}{place}"
    if isinstance(item, dict | list | tuple):
        return "a dict" if isinstance(item, dict) else "a list or tuple"
    return "None" if item is None else "a scalar"


def outline(nodes: Sequence[Node], role: str = "x") -> dict[str, str]:
    """For each path, what the ranks must agree on."""
    paths = _paths(nodes, role)
    return {
        path: _summary(node.item) + (f", the same array as {paths[node.twin]}" * (node.twin >= 0))
        for path, node in zip(paths, nodes, strict=True)
    }


def first_difference(outlines: Sequence[Mapping[str, str]]) -> str | None:
    """In the order of the first tree that has the path."""
    unlike = [each for each in outlines if each != outlines[0]]
    compared = [*outlines[:1], *unlike] if unlike else []
    for each in compared:
        for path, text in each.items():
            if any(other.get(path) != text for other in compared):
                return path
    return None


def misfit(nodes: Sequence[Node], fingerprints: bytes) -> str:
    """How a message's tree differs from that of its receive, as the end of a sentence."""
    theirs = set(memoryview(fingerprints).cast("I")) if len(fingerprints) % 4 == 0 else set()
    if not theirs:
        return " of other keys, shapes or dtypes"
    for node, (path, text) in zip(nodes, outline(nodes, "out").items(), strict=False):
        if node.fingerprint not in theirs:
            return f" that first differs at {path}, which here is {text}"
    return f" with {len(fingerprints) // 4 - len(nodes)} more items than out has"


def _like(container: Any, items: list[tuple[Any, Any]]) -> Any:
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))([value for _, value in items])
    new = copy.copy(container)  # A defaultdict keeps its factory, and a state_dict its metadata.
    new.clear()
    if isinstance(new, list):
        new.extend(value for _, value in items)
    else:
        for key, value in items:
            new[key] = value
    return new


def rebuild(
    parents: Sequence[int], keys: Sequence[Any], items: Sequence[Any], values: Mapping[int, Any]
) -> Any:
    """New containers with the same arrays, and `values` for the nodes that are scalars."""
    children: dict[int, list[tuple[Any, Any]]] = {}
    for index in reversed(range(len(items))):
        item = values.get(index, items[index])
        if isinstance(item, Descriptor):
            item = item.value
        elif isinstance(item, dict | list | tuple):
            item = _like(item, children.pop(index, [])[::-1])
        children.setdefault(parents[index], []).append((keys[index], item))
    return item


def join_small(whole: Descriptor) -> list[Descriptor]:
    """The large parts of a joined descriptor, and its small ones joined again by dtype."""
    large, small = [], dict[str, list[Descriptor]]()
    for part in whole.parts or ():
        if part.nbytes >= _JOIN_BELOW:
            large.append(part)
        elif part.nbytes:
            small.setdefault(dtypes.name_of(part.dtype), []).append(part)
    return large + [
        joined(parts, [sum(part.size for part in parts)], parts[0].dtype) if parts[1:] else parts[0]
        for parts in small.values()
    ]
