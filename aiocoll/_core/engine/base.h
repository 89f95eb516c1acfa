/* Clock, allocation and intrusive lists, shared by all compiled code. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CACHE_LINE 64
#define NEVER INT64_MAX
#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

#define CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline void prefetch_to_write(const void *address)
{
#if defined(__x86_64__) /* without -mprfchw the built-in only reads; older processors ignore this */
    __asm__("prefetchw %0" : : "m"(*(const char *)address));
#else
    __builtin_prefetch(address, 1);
#endif
}

static inline uint64_t mix(uint64_t seed, uint64_t value)
{
    uint64_t bits = (seed ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    bits ^= bits >> 32;
    return bits * UINT64_C(0xd6e8feb86659fd93) + 1;
}

/* For bookkeeping of bounded size. Without it the rank cannot even tell its peers, whereas its
   death they do notice. */
static inline void *must_have(void *memory)
{
    if (!memory) {
        fputs("aiocoll: out of memory\n", stderr);
        abort();
    }
    return memory;
}

static inline void *allocate(size_t bytes) { return must_have(malloc(bytes ? bytes : 1)); }

static inline void *allocate_zeroed(size_t bytes)
{
    return must_have(calloc(1, bytes ? bytes : 1));
}

#if defined(__SANITIZE_ADDRESS__)
#define KEEPS_SPARES false /* so that a use after free shows */
#else
#define KEEPS_SPARES true
#endif

/* One freed record is kept for the next, which is all that a run of small operations needs. */
static inline void *take_spare(void **spare, size_t bytes)
{
    void *memory = *spare ? *spare : allocate(bytes);
    *spare = NULL;
    return memory;
}

static inline void keep_spare(void **spare, void *memory)
{
    if (*spare || !KEEPS_SPARES)
        free(memory);
    else
        *spare = memory;
}

/* A list head or a node. An unlinked node points at itself, so removing it again is harmless. */
typedef struct List {
    struct List *next, *previous;
} List;

static inline void list_init(List *list) { list->next = list->previous = list; }
static inline bool list_empty(const List *list) { return list->next == list; }

static inline void list_insert_before(List *position, List *node)
{
    node->next = position;
    node->previous = position->previous;
    position->previous->next = node;
    position->previous = node;
}

static inline void list_append(List *list, List *node) { list_insert_before(list, node); }

static inline void list_remove(List *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* Makes `to` the head of all that `from` held. */
static inline void list_take(List *to, List *from)
{
    list_insert_before(from, to);
    list_remove(from);
}

#define LIST_FIRST(list, type, member) \
    (list_empty(list) ? NULL : CONTAINER((list)->next, type, member))

/* The body may remove the current item, and no other. */
#define LIST_EACH(item, list, type, member)                                                    \
    for (List *at_##item = (list)->next, *next_##item; next_##item = at_##item->next,          \
              at_##item != (list) && (item = CONTAINER(at_##item, type, member), true);        \
         at_##item = next_##item)
