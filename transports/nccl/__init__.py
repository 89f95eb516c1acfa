"""Device arrays over NCCL. Matching, and all that is not device data, stay on the host's links."""

from aiocoll.transports.nccl._transport import Nccl

__all__ = ["Nccl"]
