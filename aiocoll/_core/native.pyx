"""The per-call path, from a method call to the C engine and back to the waiter.

It is one module so that the compiler can inline across its parts. Compiled code also runs no
signal handlers unless it asks to, so Ctrl-C cannot leave its bookkeeping half done.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from cpython.memoryview cimport PyMemoryView_Check, PyMemoryView_GET_BUFFER
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, intptr_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcpy
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap

from aiocoll._core.c_engine cimport *

import _thread
import asyncio
import contextlib
import contextvars
import functools
import operator
import os
import pickle
import sys
import threading
import time
import types
import weakref

import numpy as np

from aiocoll._arrays import adapters
from aiocoll._arrays import dtypes
from aiocoll._optypes import ANY, MAX_NAME_BYTES, MAX_TAG, OP_TYPES, Call, ReduceOp
from aiocoll._cuda import arrays as shadows
from aiocoll._errors import CommunicationError
from aiocoll._plans import select

cnp.import_array()

include "engine.pxi"
include "arguments.pxi"
include "operands.pxi"
include "devices.pxi"
include "direct.pxi"
include "work.pxi"
include "waking.pxi"
include "wait.pxi"
include "collectives.pxi"
include "objects.pxi"
include "regions.pxi"
include "group.pxi"
