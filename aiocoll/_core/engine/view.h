/* An array as the bytes of its elements, in C order and native byte order. */
#pragma once

#include "kernels.h"

#define MAX_AXES 64

typedef struct {
    int64_t length, stride;
} Axis;

typedef struct View {
    char *data;
    int64_t bytes, itemsize;
    bool scattered; /* over `axes` or `segments`; or else `data` holds the bytes as they are */
    Axis *axes;
    struct View *segments; /* several arrays, end to end */
    int axis_count, segment_count;
    int64_t start;              /* of a segment, within the whole */
    int64_t skipped;            /* of a scattered window: the bytes of the whole before it */
    const uint32_t *byte_order; /* byte i of an element is stored at byte_order[i]; or NULL */
    bool unsized;               /* the engine allocates `data`, and view_free frees it */
    bool is_flattened; /* it has `axes` but no gaps, and is taken in the order of memory */
    bool is_window;             /* `axes` and `segments` belong to the whole */
    bool is_mixed; /* each segment has its own `element` and `reduction`, in place of the op's */
    uint8_t element, reduction;
} View;

void view_init(View *, char *data, int64_t itemsize, int axis_count, const intptr_t *shape,
               const intptr_t *strides, const uint32_t *byte_order);
/* Makes room for `count` segments. Initialise each, then call view_join. */
void view_init_segments(View *, int count, int64_t itemsize);
void view_join(View *);
/* Adds dense bytes at the end, and gives the segment that holds them. */
View *view_append(View *, char *data, int64_t bytes);
/* Some of the bytes of `whole`, which must outlive the window. */
void view_init_window(View *, const View *whole, int64_t offset, int64_t bytes);
/* The segment that holds byte `*offset`, which is then counted from that segment's start. */
const View *view_segment_at(const View *, int64_t *offset);
void view_free(View *);
void view_copy_scattered(const View *, int64_t offset, int64_t bytes, char *packed, bool into_view);
/* Gives an unsized view its memory. False if there is none. */
bool view_allocate(View *, int64_t bytes);
/* Aligned memory for a whole message, or NULL. */
char *allocate_payload(int64_t bytes);

static inline void view_init_dense(View *view, char *data, int64_t bytes, int64_t itemsize)
{
    *view = (View){.data = data, .bytes = bytes, .itemsize = itemsize};
}

static inline void view_set_flattened(View *view, bool is_flattened)
{
    if (view->axes) {
        view->is_flattened = is_flattened;
        view->scattered = !is_flattened;
    }
}

static inline void view_clear(View *view)
{
    if (view->scattered || view->unsized || view->is_flattened)
        view_free(view);
}

static inline void view_read(const View *view, int64_t offset, int64_t bytes, char *to)
{
    if (bytes == 0)
        return;
    if (view->scattered)
        view_copy_scattered(view, offset, bytes, to, false);
    else
        copy_bytes(to, view->data + offset, bytes);
}

static inline void view_write(const View *view, int64_t offset, int64_t bytes, const char *from)
{
    if (bytes == 0)
        return;
    if (view->scattered)
        view_copy_scattered(view, offset, bytes, (char *)from, true);
    else if (view->data + offset != from)
        copy_bytes(view->data + offset, from, bytes);
}
