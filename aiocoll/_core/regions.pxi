# The memory of `group.empty`, as a buffer.

cdef extern from "regions.h" nogil:
    const int64_t REGION_HEADER_BYTES
    ctypedef struct Region:
        pass
    Region *region_new(int, int64_t, uint64_t)
    char *region_data(const Region *)
    int region_mapper_count(const Region *)
    void region_free(Region *)
    bint region_join(int, uint64_t, int, uint64_t)
    void regions_forget_the_freed()

REGION_OVERHEAD = max(REGION_HEADER_BYTES, os.sysconf("SC_PAGE_SIZE"))


@cython.final
cdef class SharedMemory:
    cdef Region *region
    cdef Py_ssize_t length
    cdef object __weakref__

    def __cinit__(self, int file, Py_ssize_t length, uint64_t identity):
        self.length = length
        with nogil:
            self.region = region_new(file, length, identity)
        if not self.region:
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        if self.region:
            region_free(self.region)

    def __getbuffer__(self, Py_buffer *buffer, int flags):
        PyBuffer_FillInfo(buffer, self, region_data(self.region), self.length, False, flags)

    @property
    def mapper_count(self):
        return region_mapper_count(self.region)


def join_memory(int file, uint64_t identity, int local_rank, uint64_t process):
    with nogil:
        region_join(file, identity, local_rank, process)


def forget_freed_memory():
    with nogil:
        regions_forget_the_freed()
