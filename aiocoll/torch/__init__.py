"""The back end "aiocoll" of `torch.distributed`, for CPU tensors.

The interface is torch's own: `torch.distributed.init_process_group("aiocoll")`. Importing this adds
the back end. torch 2.14 also finds it by itself.
"""

from aiocoll.torch import _versions

__all__: list[str] = []

with _versions.explaining_failures():
    from aiocoll.torch import _registration, _stores

    _registration.register()
    _stores.register()
