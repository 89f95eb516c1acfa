/* The trees are treaps, ordered by lowest address. A claim's own address gives its priority. */
#include "claims.h"

static inline uint64_t priority(const Claim *claim) { return mix(0, (uintptr_t)claim); }

static inline bool precedes(const Claim *a, const Claim *b)
{
    return a->extent.low != b->extent.low ? a->extent.low < b->extent.low : a < b;
}

static Claim *refreshed(Claim *node)
{
    node->highest = node->extent.high;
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
    for (; tree && tree->highest > probe->extent.low; tree = tree->right) {
        claims_search(tree->left, probe, visit, argument);
        if (tree->extent.low >= probe->extent.high)
            return;
        if (tree != probe && extents_may_overlap(&tree->extent, &probe->extent))
            visit(tree, argument);
    }
}
