/* The memory that unfinished operations use, in trees of address ranges. The GIL guards them. */
#pragma once

#include "base.h"

typedef struct Claim {
    uintptr_t low, high;
    /* It touches only the first `width` of every `period` bytes, as a column does. 0 if dense. */
    uintptr_t period, width;
    bool writes;
    void *owner, *array;
    struct Claim *next_of_owner;

    struct Claim *left, *right;
    uintptr_t highest; /* in this subtree */
} Claim;

/* Sets the range of an array that has at least one element. */
void claim_measure(Claim *, const char *data, int64_t itemsize, int axis_count,
                   const intptr_t *shape, const intptr_t *strides);
/* False only if they share no byte. Exact if both are dense. */
bool claims_may_overlap(const Claim *, const Claim *);
void claims_insert(Claim **tree, Claim *);
void claims_remove(Claim **tree, Claim *);
/* Calls `visit`, which must leave the tree alone, on each claim that may overlap `probe`. */
void claims_search(Claim *tree, const Claim *probe, void (*visit)(Claim *, void *), void *argument);
