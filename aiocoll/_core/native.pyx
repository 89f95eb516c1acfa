"""The per-call path, from a method call to the C engine and back to the waiter.

It is one module so that the compiler can inline across its parts. Compiled code also runs no
signal handlers unless it asks to, so Ctrl-C cannot leave its bookkeeping half done.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_Next
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from cpython.long cimport PyLong_AsLongAndOverflow
from cpython.pycapsule cimport PyCapsule_GetContext, PyCapsule_GetPointer
from cpython.pythread cimport (
    WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_get_thread_ident,
    PyThread_release_lock, PyThread_type_lock,
)
from cpython.ref cimport Py_DECREF, Py_INCREF, PyObject
from cpython.sequence cimport PySequence_Fast_GET_SIZE, PySequence_Fast_ITEMS
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_GET_LENGTH, PyUnicode_KIND
from libc.stdint cimport int64_t, intptr_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap,
)

from aiocoll._arrays.descriptor cimport (
    HOST, DataType, Descriptor, Extent, data_type_of, describe, extents_may_overlap,
    has_fast_path, is_cupy, joined, require_one_place,
)
from aiocoll._core.c_engine cimport *

import asyncio
import collections
import contextlib
import contextvars
import enum
import functools
import gc
import operator
import os
import pickle
import selectors
import sys
import threading
import time
import types
import weakref

import numpy as np

from aiocoll import _optypes, _settings
from aiocoll._arrays import adapters, dtypes, notes, scalars, torch_tensors, trees
from aiocoll._arrays.parts import one_per_rank, require_alike
from aiocoll._core.call import ON_DEVICE, Call, Envelope
from aiocoll._errors import CommunicationError, OperationTimeout
from aiocoll._optypes import ANY, MAX_NAME_BYTES, MAX_TAG, OP_TYPE_LIST, ReduceOp
from aiocoll._os import fork

cdef extern from "slots.h":
    void set_am_send(object, void *)
    void use_free_list(object)
    void guard_finalizer(object, void *)

cnp.import_array()

include "engine.pxi"
include "exit_hook.pxi"
include "regions.pxi"
include "sites.pxi"
include "arguments.pxi"
include "request.pxi"
include "scalars.pxi"
include "objects.pxi"
include "uneven.pxi"
include "folds.pxi"
include "envelopes.pxi"
include "claims.pxi"
include "trees.pxi"
include "tree_reuse.pxi"
include "tree_calls.pxi"
include "reuse.pxi"
include "future.pxi"
include "operation.pxi"
include "combined.pxi"
include "work.pxi"
include "waking.pxi"
include "wait.pxi"
include "spin.pxi"
include "group.pxi"
include "methods.pxi"
include "message_methods.pxi"
include "stalls.pxi"
include "tasks.pxi"
include "devices.pxi"
include "launches.pxi"
