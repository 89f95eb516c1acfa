/* Reductions, in the widest vector instructions that this processor has. */
#pragma once

#include "base.h"

typedef enum {
    ELEMENT_BOOL,
    ELEMENT_INT8, ELEMENT_INT16, ELEMENT_INT32, ELEMENT_INT64,
    ELEMENT_UINT8, ELEMENT_UINT16, ELEMENT_UINT32, ELEMENT_UINT64,
    ELEMENT_FLOAT16, ELEMENT_BFLOAT16, ELEMENT_FLOAT32, ELEMENT_FLOAT64,
    ELEMENT_COMPLEX64, ELEMENT_COMPLEX128,
    ELEMENT_OPAQUE, /* moves, but has no arithmetic */
    ELEMENT_KINDS
} Element;

typedef enum {
    REDUCE_SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_PROD, REDUCE_AVG,
    REDUCE_BAND, REDUCE_BOR, REDUCE_BXOR, REDUCE_ANY, REDUCE_ALL,
    REDUCE_KINDS
} Reduction;

/* Selects the best instruction set, or the named one. Returns its name, or NULL if the processor
   lacks the named one. */
const char *kernels_select(const char *name);
bool reduction_defined(Element, Reduction);

void copy_many_bytes(char *to, const char *from, int64_t bytes);

/* memcpy for payloads. From 2 KiB glibc may use `rep movsb`, which on AMD Zen 3 is five times
   slower than a vector loop unless source and target are aligned alike. */
static inline void copy_bytes(char *to, const char *from, int64_t bytes)
{
    if (bytes < 2048)
        memcpy(to, from, bytes);
    else
        copy_many_bytes(to, from, bytes);
}

/* For a target that this core neither has in its cache nor will read: it is not fetched first. */
void copy_past_cache(char *to, const char *from, int64_t bytes);

static inline bool is_half(Element element)
{
    return element == ELEMENT_FLOAT16 || element == ELEMENT_BFLOAT16;
}

/* A partial result is not yet divided, and one of 16-bit floats is in float32. */
static inline bool partials_differ(Element element, Reduction reduction)
{
    return is_half(element) || reduction == REDUCE_AVG;
}

static inline int64_t partial_bytes(Element element, int64_t bytes)
{
    return is_half(element) ? 2 * bytes : bytes;
}

typedef struct {
    Element element;
    Reduction reduction;
    int terms;              /* that the result covers; or 0 to leave it partial */
    const bool *is_partial; /* for each input; NULL if none is */
} Fold;

/* Folds `count` inputs from left to right. `bytes` is the size of a finished result. `out` and
   `copy`, which is NULL or a second place for it, may each be one of the inputs. No pointer need be
   aligned. The result does not depend on the calling thread's floating-point mode. */
void reduce(const Fold *, const char *const *inputs, int count, int64_t bytes, char *out,
            char *copy);
