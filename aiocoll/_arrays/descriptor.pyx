"""The one description of an array, whichever library made it and wherever its memory is."""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport free, malloc

import contextlib
import functools

import numpy as np

from aiocoll._arrays import dtypes

cnp.import_array()

cdef extern from "Python.h":
    void PyObject_GC_UnTrack(void *)

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        void *kind, void *dtype, int ndim, intptr_t *shape, intptr_t *strides, void *data,
        int flags, void *model
    )

cdef extern from "dlpack_exchange.h":
    const int DLPACK_CPU
    ctypedef struct DlpackTensor:
        char *data
        int device_type, ndim, type_code, bits, lanes
        int64_t *shape
        int64_t *strides
        uint64_t byte_offset
    ctypedef struct DlpackExchange:
        int major
        int (*describe)(void *, DlpackTensor *) except -1

ON_HOST = HOST
ON_SOME_DEVICE = -2  # Only CUDA can say which.

cdef const char *EXCHANGE_CAPSULE = "dlpack_exchange_api"
cdef object adapt = None
cdef object cupy_type = None
cdef object tensor_type = None
cdef DlpackExchange *exchange = NULL  # That of the class.
cdef dict tensor_dtypes = {}  # NumPy's for DLPack's, of those that have been met.


@cython.final
cdef class DataType:
    """What the engine needs to know of a dtype. Equal dtypes share one."""

    def __init__(self, dtype, unit=None):
        self.stored_bytes, self.has_objects, self.unit = dtype.itemsize, dtype.hasobject, unit
        if self.has_objects:
            return
        self.code, self.element, self.wire_bytes, self.byte_order_table = dtypes.describe(dtype)
        if unit is not None:
            self.code = dtypes.code_in_unit(dtype, unit.meaning)
        self.wire_dtype = dtypes.on_the_wire(dtype)
        if self.byte_order_table is not None:
            self.byte_order = <const uint32_t *><const char *>self.byte_order_table


cdef object cached_data_type = functools.lru_cache(256)(DataType)
cdef list BUILT_IN = [DataType(cnp.PyArray_DescrFromType(n)) for n in range(<int>cnp.NPY_OBJECT)]


@cython.boundscheck(False)
@cython.wraparound(False)
cdef DataType data_type_of(cnp.dtype dtype):
    cdef int number = dtype.type_num
    if number < <int>cnp.NPY_OBJECT and cnp.PyArray_IsNativeByteOrder(dtype.byteorder):
        return <DataType>BUILT_IN[number]
    try:
        return cached_data_type(dtype)
    except TypeError:  # It cannot be hashed.
        return DataType(dtype)


@cython.final
@cython.freelist(16)
cdef class Descriptor:
    """An address, a shape, strides, a dtype and a device. It never changes.

    `owner` keeps the memory alive. `value` is what the caller passed, and gets back as a result.
    A joined one has `parts` in place of an address: its elements are theirs, end to end.
    """

    def __init__(self):
        raise TypeError("a Descriptor comes from describe(), at_address() or joined()")

    def __dealloc__(self):
        if self.lengths != self.inline_axes:
            free(self.lengths)

    @property
    def address(self):
        return <uintptr_t>self.data

    @property
    def shape(self):
        return tuple([self.lengths[axis] for axis in range(self.ndim)])

    @property
    def strides(self):
        return tuple([self.steps[axis] for axis in range(self.ndim)])

    @property
    def unit(self):
        return self.data_type.unit

    @property
    def itemsize(self):
        return self.data_type.stored_bytes

    @property
    def nbytes(self):
        return self.size * self.data_type.stored_bytes

    @property
    def on_device(self):
        return self.device != HOST

    @property
    def bounds(self):
        """Its lowest address, and the one after its highest. Equal if it has no bytes."""
        return self.extent.low, self.extent.high

    @property
    def has_gaps(self):
        return self.extent.gaps != NULL

    def __repr__(self):
        return f"<Descriptor {dtypes.name_of(self.dtype)}{list(self.shape)}>"

    cpdef bint overlaps(self, Descriptor other) except -1:
        """Whether they share a byte. True also where strides make that too hard to tell."""
        if self.parts is not None:
            for part in self.parts:
                if other.overlaps(part):
                    return True
            return False
        if other.parts is not None:
            return other.overlaps(self)
        if not extents_may_overlap(&self.extent, &other.extent):
            return False
        if not (self.extent.gaps or other.extent.gaps):
            return True
        try:
            return np.shares_memory(outline(self), outline(other), max_work=100_000)
        except np.exceptions.TooHardError:
            return True

    cpdef object to_numpy(self):
        """A NumPy array over the same memory."""
        if self.device != HOST or self.parts is not None:
            raise TypeError("only one array in host memory can be a NumPy array")
        return as_ndarray(self, self.dtype, self.is_writable)

    cpdef Descriptor in_unit(self, unit):
        """The same elements, with a unit or with None."""
        if unit is self.data_type.unit:
            return self
        cdef Descriptor array = at_address(self.address, self.shape, self.strides, self.dtype,
                                           self.owner, self.value, self.device, self.is_writable)
        array.parts, array.is_dense = self.parts, self.is_dense
        array.data_type = cached_data_type(self.dtype, unit)
        return array

    def rows(self, intptr_t start, intptr_t stop):
        """As `x[start:stop]`."""
        return view_of(self, start * self.steps[0], (stop - start, *self.shape[1:]), self.strides)

    def row(self, intptr_t index):
        """As `x[index]`."""
        return view_of(self, index * self.steps[0], self.shape[1:], self.strides[1:])

    def reshaped(self, shape):
        """The same elements in the same memory, whatever the strides."""
        if self.is_dense:
            return view_of(self, 0, shape, None)
        return joined([self], shape, self.dtype, self.value)


cdef object as_ndarray(Descriptor array, dtype, bint is_writable):
    Py_INCREF(dtype)  # NumPy takes this reference.
    cdef cnp.ndarray view = PyArray_NewFromDescr(
        <void *>cnp.ndarray, <void *>dtype, array.ndim, array.lengths, array.steps,
        array.data or <char *>array.inline_axes,  # Given NULL, it would allocate.
        cnp.NPY_ARRAY_WRITEABLE if is_writable else 0, NULL,
    )
    cnp.set_array_base(view, array)
    return view


cdef object outline(Descriptor array):
    """For NumPy's solver, which reads no element, and so can be given a device's addresses."""
    return as_ndarray(array, np.dtype((np.void, array.data_type.stored_bytes)), False)


cdef inline Descriptor new_descriptor(int ndim, cnp.dtype dtype, owner, value, int device):
    cdef Descriptor array = Descriptor.__new__(Descriptor)
    array.lengths = array.inline_axes
    if ndim > INLINE_AXES:
        array.lengths = <intptr_t *>malloc(2 * ndim * sizeof(intptr_t))
        if not array.lengths:
            raise MemoryError
    array.steps, array.ndim = array.lengths + ndim, ndim
    array.dtype, array.data_type = dtype, data_type_of(dtype)
    array.owner, array.value, array.device = owner, value, device
    return array


cdef inline bint is_packed(Descriptor array, int first, int direction) noexcept:
    """Whether the elements have no gaps, with axis `first` changing fastest."""
    cdef int64_t step = array.data_type.stored_bytes
    for index in range(array.ndim):
        axis = first + index * direction
        if array.lengths[axis] != 1 and array.steps[axis] != step:
            return False
        step *= array.lengths[axis]
    return True


cdef Descriptor measured(Descriptor array):
    cdef int64_t itemsize = array.data_type.stored_bytes
    array.size = 1
    for axis in range(array.ndim):
        array.size *= array.lengths[axis]
    array.is_dense = not array.size or is_packed(array, array.ndim - 1, -1)
    if array.is_dense or not itemsize or is_packed(array, 0, 1):
        array.extent.low = <uintptr_t>array.data
        array.extent.high = array.extent.low + array.size * itemsize
    else:
        array.extent = extent_of(array.data, itemsize, array.ndim, array.lengths, array.steps,
                                 &array.gaps)
    return array


cdef inline Descriptor of_ndarray(cnp.ndarray x, value):
    cdef Descriptor array = new_descriptor(x.ndim, <cnp.dtype>cnp.PyArray_DESCR(x), x, value, HOST)
    cdef int64_t size = 1
    array.data, array.is_writable = cnp.PyArray_BYTES(x), cnp.PyArray_ISWRITEABLE(x)
    for axis in range(array.ndim):
        array.lengths[axis], array.steps[axis] = x.shape[axis], x.strides[axis]
        size *= x.shape[axis]
    if not cnp.PyArray_IS_C_CONTIGUOUS(x):
        return measured(array)
    array.size, array.is_dense = size, True
    array.extent.low = <uintptr_t>array.data
    array.extent.high = array.extent.low + size * array.data_type.stored_bytes
    return array


def from_numpy(cnp.ndarray x not None, value):
    """Of any dtype, and so not yet fit for an operation."""
    return of_ndarray(x, value)


cpdef Descriptor at_address(uintptr_t address, shape, strides, dtype, owner, value,
                            int device=HOST, bint is_writable=True):
    """`strides` are in bytes, or None for C order."""
    cdef tuple lengths = tuple(shape), steps = () if strides is None else tuple(strides)
    cdef int axis, ndim = len(lengths)
    if ndim > 64 or (steps and len(steps) != ndim):
        raise ValueError(f"no array has shape {shape} and strides {strides}")
    cdef Descriptor array = new_descriptor(ndim, dtype, owner, value, device)
    array.data, array.is_writable = <char *>address, is_writable
    cdef int64_t step = array.data_type.stored_bytes
    for axis in reversed(range(ndim)):
        array.lengths[axis] = lengths[axis]
        if array.lengths[axis] < 0:
            raise ValueError(f"no array has shape {shape}")
        array.steps[axis] = steps[axis] if steps else step
        step *= array.lengths[axis]
    return measured(array)


cdef Descriptor view_of(Descriptor whole, intptr_t offset, shape, strides):
    if whole.parts is not None:
        raise TypeError("several arrays that are joined cannot be cut into rows")
    cdef Descriptor view = at_address(<uintptr_t>whole.data + offset, shape, strides, whole.dtype,
                                      whole.owner, whole.value, whole.device, whole.is_writable)
    view.data_type = whole.data_type
    return view


cpdef Descriptor joined(parts, shape, dtype, value=None):
    """One or more descriptors, which together have the bytes of an array of that shape."""
    cdef Descriptor part, first = parts[0]
    cdef Descriptor array = at_address(0, shape, None, dtype, first.owner, value, first.device)
    array.parts, array.is_dense = tuple(parts), False
    for part in array.parts:
        require_one_place(first.device != HOST, part.device != HOST)
    return array.in_unit(first.data_type.unit)


cpdef int require_one_place(bint on_device, bint other_on_device) except -1:
    if on_device != other_on_device:
        raise TypeError("the arrays of one call must all be on the device, or all on the host")
    return 0


cdef Descriptor of_plain_tensor(x):
    """In few of torch's calls, each of which is slow. None for all that `adapt` must look into."""
    cdef DlpackTensor tensor
    cdef int axis
    try:  # Those that are not strided have no storage, address or shape.
        if x.is_neg():
            return None
        owner = x.untyped_storage()
        if not owner.nbytes():
            return None
        exchange.describe(<void *>x, &tensor)
    except Exception:
        return None
    dtype = tensor_dtypes.get(tensor.type_code << 8 | tensor.bits) if tensor.lanes == 1 else None
    if dtype is None or tensor.device_type != DLPACK_CPU or not tensor.data or tensor.ndim > 64:
        return None
    cdef Descriptor array = new_descriptor(tensor.ndim, dtype, owner, x, HOST)
    array.data, array.is_writable = tensor.data + tensor.byte_offset, True
    for axis in range(array.ndim):
        array.lengths[axis] = tensor.shape[axis]
        array.steps[axis] = tensor.strides[axis] * array.data_type.stored_bytes
    return measured(array)


def note_tensor(x, dtype):
    """Others of its class and dtype may take the short way. It has no flag for conjugation."""
    global tensor_type, exchange
    cdef DlpackTensor tensor
    capsule = getattr(type(x), "__dlpack_c_exchange_api__", None)
    if not PyCapsule_IsValid(capsule, EXCHANGE_CAPSULE):
        return
    cdef DlpackExchange *api = <DlpackExchange *>PyCapsule_GetPointer(capsule, EXCHANGE_CAPSULE)
    if api.major == 1 and api.describe != NULL:
        with contextlib.suppress(Exception):  # DLPack lacks some of torch's dtypes.
            api.describe(<void *>x, &tensor)
            if tensor.lanes == 1:
                exchange, tensor_type = api, type(x)
                tensor_dtypes[tensor.type_code << 8 | tensor.bits] = dtype


cpdef Descriptor describe(x, bint writes=False, str cure="pass one that can be written"):
    """An operation's argument. Raises TypeError or ValueError if it cannot serve as one.

    `cure` is the advice for an array that is read-only.
    """
    cdef Descriptor array
    if cnp.PyArray_CheckExact(x):
        array = of_ndarray(<cnp.ndarray>x, x)
        # The collector cannot see into an ndarray, and would visit a tree's many for nothing.
        PyObject_GC_UnTrack(<void *>array)
    elif type(x) is Descriptor:
        array = <Descriptor>x
    elif type(x) is cupy_type:
        memory = x.data
        array = at_address(memory.ptr, x.shape, x.strides, x.dtype, x, x, memory.device_id)
    elif type(x) is not tensor_type or (array := of_plain_tensor(x)) is None:
        array = adapt(x, writes)
    if array.data_type.has_objects:
        dtypes.describe(array.dtype)
    if writes and not (array.is_dense and array.is_writable):
        require_writable(array, cure)
    return array


cdef int require_writable(Descriptor array, str cure) except -1:
    if not array.is_writable:
        raise ValueError(f"this operation writes its array, which is read-only; {cure}")
    for axis in range(array.ndim if array.extent.gaps else 0):
        if array.lengths[axis] > 1 and not array.steps[axis]:
            raise ValueError("this operation writes its array, whose elements share memory")
    if array.parts is not None:
        for part in array.parts:
            require_writable(part, cure)
    return 0


def set_adapter(function):
    """`function(x, writes)` describes whatever `describe` has no fast path for."""
    global adapt
    adapt = function


cdef bint has_fast_path(x) noexcept:
    return type(x) is tensor_type or type(x) is cupy_type


cdef bint is_cupy(Descriptor array) noexcept:
    return type(array.owner) is cupy_type


def note_cupy_type(kind):
    global cupy_type
    cupy_type = kind
