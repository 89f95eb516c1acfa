"""Random trees of arrays, and what NumPy makes of them."""

import functools
import random

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

_FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
_INTEGERS = ["bool", "int8", "uint16", "int32", "int64"]
_DTYPES = {"avg": [*_FLOATS, "complex64"], "bxor": _INTEGERS, "max": _FLOATS + _INTEGERS}
_UFUNCS = {"sum": np.add, "avg": np.add, "max": np.maximum, "prod": np.multiply}
_UFUNCS |= {"min": np.minimum, "band": np.bitwise_and, "bxor": np.bitwise_xor}
_UFUNCS |= {"any": np.logical_or, "all": np.logical_and}
_SHAPES = [(), (0,), (1,), (3,), (7, 5), (2, 3, 4), (333,), (1001,), (150, 130)]
LAYOUTS = [
    np.array,
    np.array,
    lambda x: np.array(x, order="F"),
    lambda x: np.repeat(x[..., None], 2, axis=-1)[..., 0],
    lambda x: np.array(x, x.dtype.newbyteorder() if x.dtype.kind != "V" else x.dtype),
]


def random_trees(seed, count, op, layouts=LAYOUTS):
    """Of one structure. Each has its own values, layouts and order of keys."""
    dtypes = _DTYPES.get(op, [*_FLOATS, *_INTEGERS, "complex128"])

    def node(common, own, depth):
        if depth == 0 or (depth < 3 and common.random() < 0.3):
            children = [node(common, own, depth + 1) for _ in range(common.randrange(2, 7))]
            if (kind := common.choice([dict, dict, list, tuple])) is not dict:
                return kind(children)
            items = [(f"layer.{index}.weight", child) for index, child in enumerate(children)]
            return dict(own.sample(items, len(items)))
        if common.random() < 0.15:
            return own.randrange(5) if op == "bxor" else own.choice([1, 2, 0.5])
        # Small whole numbers, whose sums and products are exact in any order.
        values = np.random.default_rng(own.getrandbits(32)).integers(3, size=common.choice(_SHAPES))
        return own.choice(layouts)(np.array(values, common.choice(dtypes)))

    return [node(random.Random(seed), random.Random(f"{seed} {i}"), 0) for i in range(count)]


def map_trees(function, *trees):
    first = trees[0]
    if isinstance(first, dict):
        return {key: map_trees(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(map_trees(function, *each) for each in zip(*trees, strict=True))
    return function(*trees)


def leaves_of(tree, kind=object):
    leaves = []
    map_trees(leaves.append, tree)
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def expected_tree(trees, op):
    def fold(*leaves):
        total = np.array(functools.reduce(_UFUNCS[op], leaves))
        if op != "avg":
            return total
        wide = total.astype("float32") if total.itemsize == 2 else total
        if wide.dtype.kind == "c":
            wide = wide.real
        return np.array(
            wide / wide.dtype.type(len(leaves)), None if total.dtype == int else total.dtype
        )

    return map_trees(fold, *trees)


def assert_same_tree(tree, expected):
    assert type(tree) is type(expected) and len(leaves_of(tree)) == len(leaves_of(expected))
    map_trees(
        lambda *pair: assert_array_equal(*(np.array(x, complex) for x in pair)), tree, expected
    )
