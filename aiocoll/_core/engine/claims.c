/* The trees are treaps, ordered by lowest address. A claim's own address gives its priority. */
#include "claims.h"

void claim_measure(Claim *claim, const char *data, int64_t itemsize, int axis_count,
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
    claim->low = low;
    claim->high = low + span;
    claim->period = period;
    claim->width = span - outer_span;
}

bool claims_may_overlap(const Claim *a, const Claim *b)
{
    if (a->high <= b->low || b->high <= a->low)
        return false;
    if (!a->period || a->period != b->period)
        return true;
    const Claim *first = a->low < b->low ? a : b, *second = a->low < b->low ? b : a;
    uintptr_t shift = (second->low - first->low) % a->period;
    return shift < first->width || shift + second->width > a->period;
}

static inline uint64_t priority(const Claim *claim) { return mix(0, (uintptr_t)claim); }

static inline bool precedes(const Claim *a, const Claim *b)
{
    return a->low != b->low ? a->low < b->low : a < b;
}

static Claim *refreshed(Claim *node)
{
    node->highest = node->high;
    if (node->left && node->left->highest > node->highest)
        node->highest = node->left->highest;
    if (node->right && node->right->highest > node->highest)
        node->highest = node->right->highest;
    return node;
}

static void split(Claim *tree, const Claim *at, Claim **before, Claim **after)
{
    if (!tree) {
        *before = *after = NULL;
    } else if (precedes(tree, at)) {
        split(tree->right, at, &tree->right, after);
        *before = refreshed(tree);
    } else {
        split(tree->left, at, before, &tree->left);
        *after = refreshed(tree);
    }
}

static Claim *merged(Claim *before, Claim *after)
{
    if (!before || !after)
        return before ? before : after;
    if (priority(before) > priority(after)) {
        before->right = merged(before->right, after);
        return refreshed(before);
    }
    after->left = merged(before, after->left);
    return refreshed(after);
}

void claims_insert(Claim **tree, Claim *claim)
{
    Claim *root = *tree;
    if (root && priority(root) > priority(claim)) {
        claims_insert(precedes(claim, root) ? &root->left : &root->right, claim);
        refreshed(root);
    } else {
        split(root, claim, &claim->left, &claim->right);
        *tree = refreshed(claim);
    }
}

void claims_remove(Claim **tree, Claim *claim)
{
    Claim *root = *tree;
    if (root == claim) {
        *tree = merged(claim->left, claim->right);
    } else {
        claims_remove(precedes(claim, root) ? &root->left : &root->right, claim);
        refreshed(root);
    }
}

void claims_search(Claim *tree, const Claim *probe, void (*visit)(Claim *, void *), void *argument)
{
    for (; tree && tree->highest > probe->low; tree = tree->right) {
        claims_search(tree->left, probe, visit, argument);
        if (tree->low >= probe->high)
            return;
        if (tree != probe && claims_may_overlap(tree, probe))
            visit(tree, argument);
    }
}
