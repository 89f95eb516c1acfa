# The line of the user's code that made a call.

cdef extern from "Python.h":
    ctypedef struct PyFrameObject:
        pass
    ctypedef struct PyCodeObject:
        int co_flags
        PyObject *co_filename
    const int CO_COROUTINE, CO_ASYNC_GENERATOR
    PyFrameObject *PyEval_GetFrame()
    PyFrameObject *PyFrame_GetBack(PyFrameObject *)
    PyCodeObject *PyFrame_GetCode(PyFrameObject *)
    int PyFrame_GetLasti(PyFrameObject *)
    int PyCode_Addr2Line(PyCodeObject *, int)
    Py_ssize_t PyUnicode_Tailmatch(PyObject *, object, Py_ssize_t, Py_ssize_t, int)
    void Py_XDECREF(void *)
    const Py_ssize_t PY_SSIZE_T_MAX

# The folders whose code is not the user's.
cdef list libraries = [os.path.dirname(sys.modules["aiocoll"].__file__) + os.sep]

cdef struct KnownSite:
    void *code  # A reference, so that no other code can take its address.
    int instruction
    Site site

cdef enum:
    KNOWN_SITES = 512

cdef KnownSite known_sites[KNOWN_SITES]
cdef Site NO_SITE


def skip_call_sites_in(package):
    """A call that this package makes is shown at the line that called into it."""
    libraries.append(os.path.dirname(package.__file__) + os.sep)


cdef inline bint is_of_library(PyCodeObject *code) noexcept:
    for folder in libraries:
        if PyUnicode_Tailmatch(code.co_filename, folder, 0, PY_SSIZE_T_MAX, -1):
            return True
    return False


cdef bint note_call_site(Operation operation) noexcept:
    """Remember the user's line, to be looked up if needed. Says whether it is in a coroutine."""
    cdef PyFrameObject *frame = PyEval_GetFrame()
    cdef PyCodeObject *code
    cdef bint in_coroutine = False
    while frame:
        code = PyFrame_GetCode(frame)
        operation.code = <object>code
        Py_XDECREF(code)
        in_coroutine = code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR)
        if in_coroutine or not is_of_library(code):
            operation.instruction = PyFrame_GetLasti(frame)
            break
        frame = PyFrame_GetBack(frame)
        Py_XDECREF(frame)  # A running frame keeps its object alive.
    return in_coroutine


cdef inline const Site *site_of(Operation operation) noexcept:
    """For the history. It lasts until the next call."""
    cdef void *code = <void *>operation.code
    cdef uint64_t key = <uintptr_t>code + operation.instruction
    cdef KnownSite *known = &known_sites[mix(0, key) >> 32 & (KNOWN_SITES - 1)]
    if operation.code is None:
        return &NO_SITE
    if known.code != code or known.instruction != operation.instruction:
        learn_site(known, operation.code, operation.instruction)
    return &known.site


cdef void learn_site(KnownSite *known, code, int instruction) noexcept:
    cdef void *forgotten = known.code
    cdef bytes path = code.co_filename.encode("utf-8", "replace")
    cdef bytes name = path[path.rfind(b"/") + 1:][-<int>sizeof(known.site.file):]
    Py_INCREF(code)
    known.code, known.instruction, known.site = <void *>code, instruction, NO_SITE
    known.site.line = PyCode_Addr2Line(<PyCodeObject *>code, instruction)
    memcpy(known.site.file, <const char *>name, len(name))
    Py_XDECREF(forgotten)
