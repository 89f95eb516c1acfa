"""Operations on one flat piece of an array."""

from typing import Any, TypeVar, Unpack

from aiocoll._arrays import describe
from aiocoll._arrays.parts import flat_piece
from aiocoll._core.native import Operations, Work, parse_integer
from aiocoll._optypes import AnySource, CollectiveOptions, MessageOptions

T = TypeVar("T")


def _piece(x: Any, num: int, index: int, *, writes: bool = False) -> Any:
    return flat_piece(describe(x, writes), parse_integer(num, "num"), parse_integer(index, "id"))


class PartialOperations(Operations):
    def send_partial(
        self, x: Any, dst: int | None, num: int, id: int, **options: Unpack[MessageOptions]
    ) -> "Work[None]":
        """Send one of `num` equal pieces of the elements of `x`, in C order.

        Args:
            x, dst: As for `send`.
            num: The number of pieces.
            id: Which to send.

        Returns:
            A Work for None.

        Raises:
            ValueError: The elements do not divide into `num` pieces, or there is no piece `id`.

        Its other errors, and cancelling, are those of `send`.
        """
        return self.send(x if dst is None else _piece(x, num, id), dst, **options)

    def recv_partial(
        self,
        out: T,
        src: int | AnySource | None,
        num: int,
        id: int,
        **options: Unpack[MessageOptions],
    ) -> "Work[T]":
        """Fill one of `num` equal pieces of the elements of `out`, in C order.

        Args:
            out, src: As for `recv`.
            num: The number of pieces.
            id: Which to fill.

        Returns:
            A Work for `out`.

        Raises:
            ValueError: The elements do not divide into `num` pieces, or there is no piece `id`.

        Its other errors, and cancelling, are those of `recv`.
        """
        return self.recv(out if src is None else _piece(out, num, id, writes=True), src, **options)

    def all_gather_partial(
        self, out: T, x: Any, num: int, id: int, **options: Unpack[CollectiveOptions]
    ) -> "Work[T]":
        """Fill flat piece `j` of `out` from that of rank `j`'s `x`.

        Args:
            out: The array to fill.
            x: An array with as many elements. It may be `out`.
            num: The group's size.
            id: This rank.

        Returns:
            A Work for `out`.

        Raises:
            ValueError: The elements do not divide among the ranks, or `num` or `id` is wrong.

        Its other errors, and cancelling, are those of `all_gather`.
        """
        with self._refusing("all_gather", **options):
            piece = _piece(x, num, id)
            if (num, id) != (self.size, self.rank):
                raise ValueError(
                    f"num and id must be the group's size and this rank, {self.size} and "
                    f"{self.rank}; not {num} and {id}"
                )
            target, count = describe(out, True), piece.size * num
            if target.size != count:
                raise ValueError(f"out must have {count} elements, like x; not {target.size}")
        return self.all_gather(piece, out=target.reshaped([num, piece.size]), **options)
