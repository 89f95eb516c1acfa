"""Stands in for pytest-asyncio, which a machine with a GPU may lack."""

import asyncio
import inspect

import pytest


def pytest_addoption(parser):
    for name in "asyncio_mode", "asyncio_default_fixture_loop_scope":
        parser.addini(name, "for pytest-asyncio")


@pytest.hookimpl(wrapper=True, trylast=True)  # aiocoll's plugin sees to its own tests first.
def pytest_pyfunc_call(pyfuncitem):
    if inspect.iscoroutinefunction(function := pyfuncitem.obj):
        pyfuncitem.obj = lambda **arguments: asyncio.run(function(**arguments))
    return (yield)
