/* The memory that unfinished operations use, in trees of address ranges. The GIL guards them. */
#pragma once

#include "base.h"
#include "extent.h"

typedef struct Claim {
    Extent extent;
    bool writes;
    void *owner, *array; /* Python objects */
    struct Claim *next_of_owner;

    struct Claim *left, *right;
    uintptr_t highest; /* in this subtree */
} Claim;

void claims_insert(Claim **tree, Claim *);
void claims_remove(Claim **tree, Claim *);
/* Calls `visit`, which must leave the tree alone, on each claim that may overlap `probe`. */
void claims_search(Claim *tree, const Claim *probe, void (*visit)(Claim *, void *), void *argument);
