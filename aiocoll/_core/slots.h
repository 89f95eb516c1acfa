/* Type slots that Cython cannot fill. Each shortens every small call. The GIL guards them. */
#pragma once

#include <Python.h>

#include "base.h"

/* `await` then gets its value without a StopIteration. */
static void set_am_send(PyObject *type, void *send)
{
    ((PyTypeObject *)type)->tp_as_async->am_send = (sendfunc)send;
}

/* A free list for one final type that has no finalizer. Cython has none for a subclass. */
#define SPARE_OBJECTS 8
static PyObject *spare_objects[SPARE_OBJECTS];
static int spare_count;

static PyObject *allocate_object(PyTypeObject *type, Py_ssize_t items)
{
    if (!spare_count)
        return PyType_GenericAlloc(type, items);
    PyObject *object = memset(spare_objects[--spare_count], 0, type->tp_basicsize);
    PyObject_GC_Track(PyObject_Init(object, type));
    return object;
}

static void free_object(void *object)
{
    if (spare_count < SPARE_OBJECTS && KEEPS_SPARES)
        spare_objects[spare_count++] = object;
    else
        PyObject_GC_Del(object);
}

static void use_free_list(PyObject *type)
{
    ((PyTypeObject *)type)->tp_alloc = allocate_object;
    ((PyTypeObject *)type)->tp_free = free_object;
}

/* Cython's finalizer saves and restores the exception in flight, even with nothing to do. */
static destructor finalize;
static int (*needs_finalizing)(PyObject *);

static void finalize_if_needed(PyObject *object)
{
    if (needs_finalizing(object))
        finalize(object);
}

static void guard_finalizer(PyObject *type, void *is_needed)
{
    needs_finalizing = is_needed;
    finalize = ((PyTypeObject *)type)->tp_finalize;
    ((PyTypeObject *)type)->tp_finalize = finalize_if_needed;
}
