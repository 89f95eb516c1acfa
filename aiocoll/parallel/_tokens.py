"""Token numbers, of which each rank holds a range."""

from aiocoll.parallel._arrays import Array, require_beside
from aiocoll.parallel._passes import Pass, Steps


def require_tokens(tokens: Array, role: str, other: Array, other_role: str) -> None:
    require_beside(tokens, role, other, other_role)
    if tokens.dtype.kind not in "iu":
        raise TypeError(f"{role} must hold integers, not {tokens.dtype}")


def require_known(call: Pass, tokens: Array, role: str, vocab_size: int) -> Steps[None]:
    """Indexing would take a token that no rank holds for a row of zeros."""
    if tokens.size:
        for token in (yield from call.read(call.xp.stack([tokens.min(), tokens.max()]))):
            if not 0 <= token < vocab_size:
                raise ValueError(f"{role} must be from 0 to {vocab_size - 1}, but has {token}")


def locate(call: Pass, tokens: Array, held: slice) -> tuple[Array, Array]:
    """For each token, in a flat array: whether this rank holds it, and its place here or else 0."""
    places = tokens.reshape(-1).astype("int64") - held.start
    is_here = (places >= 0) & (places < held.stop - held.start)
    return is_here, call.xp.where(is_here, places, 0)
