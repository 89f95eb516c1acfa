"""The Work of an operation on device arrays."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeVar

from aiocoll._arrays import torch_tensors
from aiocoll._core.native import DeviceCall
from aiocoll._core.promises import Promise
from aiocoll._cuda import arrays as shadows
from aiocoll._device.operation import Operation
from aiocoll._optypes import RECEIVES, SENDS

if TYPE_CHECKING:
    from aiocoll._device.communicators import Communicator

T = TypeVar("T")


class DeviceWork(Promise[T]):
    """`wait()` orders a stream after it. Every other wait lasts until the device is done."""

    _ending: Operation
    _may_be_unlaunched = True

    def _describe(self) -> str:
        return str(self._ending.handshake._call())

    def _timed_out(self, seconds: float) -> Exception:
        handshake = self._ending.handshake
        return handshake._group._wait_timed_out(handshake._call(), seconds)

    def _observe(self) -> Operation:
        self._observed, operation = True, self._ending
        if not operation.over.is_open and (group := operation.handshake._group)._is_inherited():
            raise group._closed_error()
        return operation

    def _demand(self) -> Operation:
        operation = self._observe()
        operation.track()
        return operation

    def _deliver(self) -> None:
        if self._ending.failure() is None:
            self._ending.consume()

    def _take(self) -> T:
        self._deliver()
        if (error := self._ending.failure()) is not None:
            raise error
        result: T = self._ending.result
        return result

    def _give_up(self) -> None:
        self._ending.withdraw()

    def _wait_for_launch(self, timeout: float | None = None) -> Operation:
        operation = self._observe()
        self._block_on(operation.launched, timeout)
        return operation

    def wait(self, timeout: float | None = None) -> T:
        operation = self._wait_for_launch(timeout)
        operation.order_before(operation.current_stream())
        return self._take()

    def _end_call(self) -> None:
        """A synchronous call waits, with the stream that it was given."""
        operation = self._wait_for_launch()
        operation.order_before(operation.call.stream)
        self._take()

    def _set_site(self, code: CodeType, instruction: int) -> None:
        self._ending.handshake._set_site(code, instruction)

    def is_sync(self) -> bool:
        return self._ending.handshake.is_sync()

    def exception(self) -> BaseException | None:
        return self._ending.failure() if self.is_completed() else None

    def cancel(self, msg: object = None) -> bool:
        self._observed |= self._is_receive()
        return self._ending.withdraw()

    def _is_receive(self) -> bool:
        return self._ending.call.op_type in RECEIVES

    @property
    def source(self) -> int | None:
        operation = self._ending
        return operation.handshake.source if operation.launched.is_open else None

    @property
    def _asyncio_future_blocking(self) -> bool | None:
        # As on the host, a receive passes for a future, so that wait_for cancels it directly.
        return False if self._is_receive() and asyncio._get_running_loop() is not None else None

    def _setting(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        operation = self._ending
        has_tensors = torch_tensors.is_tensor(operation.call.owner)
        return functools.partial(
            shadows.continuing, operation.gpu, operation.calc_stream, in_torch=has_tensors
        )


class PendingWork(DeviceWork[T]):
    """One that the conductor carries out."""

    def __del__(self) -> None:
        operation = self._ending
        handshake = operation.handshake
        if sys.is_finalizing() or handshake._group._is_inherited():
            return
        operation.withdraw()
        if not self._observed and operation.call.op_type not in SENDS:
            handshake._group._warn_unawaited(handshake._call())


class LaunchedWork(DeviceWork[T]):
    """One that the call itself has put on the calculation stream. Most are never looked at."""

    __slots__ = ("_launch",)
    _may_be_unlaunched = False
    _launch: tuple[DeviceCall, "Communicator", int]  # The number counts the communicator's calls.

    @functools.cached_property
    def _ending(self) -> Operation:  # type: ignore[override]
        call, communicator, number = self._launch
        operation = Operation(call, call.stream)
        operation.communicator, operation.instance = communicator, f"unchecked {number}"
        operation.launched.open()
        return operation
