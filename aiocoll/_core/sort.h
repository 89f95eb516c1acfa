/* A merge sort without branches on the keys. qsort would be a third of a small tree's call. */
#pragma once

#include <stdint.h>
#include <string.h>

typedef struct {
    uint64_t key;
    int index;
} Sorted;

/* `spare` has room for `count` too. */
static void sort_by_key(Sorted *items, Sorted *spare, int count)
{
    if (count < 2)
        return;
    int half = count / 2;
    sort_by_key(items, spare, half);
    sort_by_key(items + half, spare, count - half);
    if (items[half - 1].key <= items[half].key)
        return;
    const Sorted *left = memcpy(spare, items, half * sizeof *items), *right = items + half;
    Sorted *to = items;
    while (left < spare + half && right < items + count) {
        int is_right = right->key < left->key;
        *to++ = *(is_right ? right : left);
        right += is_right;
        left += !is_right;
    }
    memcpy(to, left, (spare + half - left) * sizeof *items);
}
