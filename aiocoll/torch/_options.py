"""What a call of torch's says besides its tensors."""

from datetime import timedelta
from typing import Any

from torch.distributed import ReduceOp

_SHORTHAND_FIELDS = {
    ReduceOp: "reduceOp",
    ReduceOp.RedOpType: "reduceOp",
    int: "rootRank",
    timedelta: "timeout",
}


class _Shorthand:
    """In place of an options object, torch's methods take any of a root, an op and a timeout."""

    reduceOp = ReduceOp(ReduceOp.SUM)
    rootRank = 0
    timeout = timedelta(0)
    asyncOp = True

    def __init__(self, values: list[Any]) -> None:
        for value in values:
            if type(value) in _SHORTHAND_FIELDS:
                setattr(self, _SHORTHAND_FIELDS[type(value)], value)
            else:
                raise TypeError(f"expected options, a root, a ReduceOp or a timedelta: {value!r}")


def read(*values: Any, **named: Any) -> Any:
    """The arguments that follow the tensors, as an options object."""
    given = [value for value in (*values, *named.values()) if value is not None]
    return given[0] if len(given) == 1 and hasattr(given[0], "asyncOp") else _Shorthand(given)
