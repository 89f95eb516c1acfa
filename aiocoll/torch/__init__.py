"""Importing this adds the back end "aiocoll" to `torch.distributed`, for CPU tensors.

The interface is torch's own: `torch.distributed.init_process_group("aiocoll")`.
"""

from aiocoll.torch import _backend, _stores

__all__: list[str] = []

_backend.register()
_stores.register()
