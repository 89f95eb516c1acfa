"""Tells torch of the back end, and makes a group when it asks for one."""

import types
from typing import Any

import torch
import torch.distributed as dist

from aiocoll._lowlevel import skip_call_sites_in
from aiocoll.torch import _dispatch, _joining, _versions
from aiocoll.torch._backend import Backend
from aiocoll.torch._group import Group
from aiocoll.torch._operations import NAME, Operations
from aiocoll.torch._work import Message, Work


def _is_for_another_back_end(pg_options: object) -> bool:
    """Under "cpu:aiocoll,cuda:nccl", torch gives NCCL's options to both."""
    return _versions.CAN_SUBCLASS_BACKEND and getattr(pg_options, "backend", NAME) != NAME


@_versions.explaining_failures()
def _create(options: Any, pg_options: object) -> Operations:
    if pg_options is not None and not _is_for_another_back_end(pg_options):
        raise TypeError(f'the "{NAME}" back end takes no pg_options, but got {pg_options!r}')
    store, timeout, members = options.store, options.timeout, options.global_ranks_in_group
    place = options.group_rank, options.group_size
    if not members:
        group = _joining.join_world(store, *place, timeout)
    elif (default := _dispatch.operations_of(dist.group.WORLD)) is not None:
        group = _joining.join_subgroup(default.group, members, timeout)
    else:
        group = _joining.join_at_store(store, *place, timeout)
    if not _versions.CAN_SUBCLASS_BACKEND:
        return Group(group, store, timeout)
    _dispatch.mend_process_group()
    return Backend(group, timeout)


def register() -> None:
    """The entry point. Loading it imports the package, which has called it already."""
    if NAME in dist.Backend.backend_list:
        return
    for kind in (Operations, Group, Backend, Work, Message):
        for name, method in list(vars(kind).items()):
            if isinstance(method, types.FunctionType):
                _dispatch.hide_from_compiler(method)
                if not _versions.IS_TESTED and kind is Operations:
                    setattr(kind, name, _versions.explaining_failures()(method))
    skip_call_sites_in(torch)
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
