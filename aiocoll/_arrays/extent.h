/* The addresses that an array may touch: the quick half of the test for overlap. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct {
    uintptr_t low, high;
    /* It touches only the first `width` of every `period` bytes, as a column does. The period is 0
       if the array has no gaps. */
    uintptr_t period, width;
} Extent;

/* For an array that has at least one element. */
static inline Extent extent_of(const char *data, int64_t itemsize, int axis_count,
                               const intptr_t *shape, const intptr_t *strides)
{
    uintptr_t low = (uintptr_t)data, span = itemsize, period = 0, outer_span = 0;
    for (int i = 0; i < axis_count; i++) {
        uintptr_t step = llabs(strides[i]), reach = step * (shape[i] - 1);
        low -= strides[i] < 0 ? reach : 0;
        span += reach;
        if (reach && step >= period) {
            period = step;
            outer_span = reach;
        }
    }
    return (Extent){low, low + span, period, span - outer_span};
}

/* False only if they share no byte. Exact if neither has gaps. */
static inline bool extents_may_overlap(const Extent *a, const Extent *b)
{
    if (a->high <= b->low || b->high <= a->low || a->low == a->high || b->low == b->high)
        return false;
    if (!a->period || a->period != b->period)
        return true;
    const Extent *first = a->low < b->low ? a : b, *second = a->low < b->low ? b : a;
    uintptr_t shift = (second->low - first->low) % a->period;
    return shift < first->width || shift + second->width > a->period;
}
