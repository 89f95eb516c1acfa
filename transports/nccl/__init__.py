"""Device arrays over NCCL. Matching, and all that is not device data, stay on the host's links."""

from aiocoll._device.side import DeviceSide, Transport

from ._transport import Nccl

__all__: list[str] = []


def connect(side: DeviceSide) -> Transport:
    return Nccl(side)
