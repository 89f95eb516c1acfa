#include "view.h"

#include <sys/mman.h>

#define HUGE_PAGE (INT64_C(2) << 20)

void view_init(View *view, char *data, int64_t itemsize, int axis_count, const intptr_t *shape,
               const intptr_t *strides, const uint32_t *byte_order)
{
    Axis axes[MAX_AXES];
    int kept = 0;
    int64_t count = 1;
    for (int i = 0; i < axis_count; i++) {
        count *= shape[i];
        if (shape[i] == 1)
            continue;
        if (kept && axes[kept - 1].stride == shape[i] * strides[i])
            axes[kept - 1] = (Axis){axes[kept - 1].length * shape[i], strides[i]};
        else
            axes[kept++] = (Axis){shape[i], strides[i]};
    }
    if (kept == 0)
        axes[kept++] = (Axis){1, itemsize};

    view_init_dense(view, data, count * itemsize, itemsize);
    if (view->bytes == 0 || (kept == 1 && axes[0].stride == itemsize && !byte_order))
        return;
    view->axes = memcpy(allocate(kept * sizeof(Axis)), axes, kept * sizeof(Axis));
    view->axis_count = kept;
    view->byte_order = byte_order;
    view->scattered = true;
}

void view_init_segments(View *view, int count, int64_t itemsize)
{
    view_init_dense(view, NULL, 0, itemsize);
    view->segments = allocate_zeroed(count * sizeof(View));
    view->segment_count = count;
    view->scattered = true;
}

void view_join(View *view)
{
    for (int i = 0; i < view->segment_count; i++) {
        view->segments[i].start = view->bytes;
        view->bytes += view->segments[i].bytes;
    }
    if (view->segment_count == 1) {
        View *only = view->segments;
        *view = *only;
        free(only);
    }
}

View *view_append(View *view, char *data, int64_t bytes)
{
    View head = *view;
    view_init_segments(view, 2, 1);
    view->segments[0] = head;
    view_init_dense(&view->segments[1], data, bytes, 1);
    view_join(view);
    return &view->segments[1];
}

void view_init_window(View *view, const View *whole, int64_t offset, int64_t bytes)
{
    *view = *whole;
    view->bytes = bytes;
    view->is_window = true;
    if (whole->scattered)
        view->skipped = offset;
    else if (offset)
        view->data += offset;
}

void view_free(View *view)
{
    if (view->is_window)
        return;
    for (int i = 0; i < view->segment_count; i++)
        view_free(&view->segments[i]);
    free(view->segments);
    free(view->axes);
    if (view->unsized)
        free(view->data);
    view_init_dense(view, NULL, 0, 1);
}

char *allocate_payload(int64_t bytes)
{
    void *memory;
    if (bytes < 1024) /* too small to hold an array apart from its pickle; and malloc is faster */
        return malloc(larger(bytes, 1));
    bool huge = bytes >= 2 * HUGE_PAGE;
    if (posix_memalign(&memory, huge ? HUGE_PAGE : CACHE_LINE, larger(bytes, 1)))
        return NULL;
    if (huge)
        madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

bool view_allocate(View *view, int64_t bytes)
{
    view->data = allocate_payload(bytes);
    view->bytes = view->data ? bytes : 0;
    return view->data != NULL;
}

/* Bytes `first` to `first + bytes` of one element. */
static void copy_within_item(const View *view, char *item, int64_t first, int64_t bytes,
                             char *packed, bool into_view)
{
    for (int64_t i = 0; i < bytes; i++) {
        char *stored = item + (view->byte_order ? view->byte_order[first + i] : first + i);
        if (into_view)
            *stored = packed[i];
        else
            packed[i] = *stored;
    }
}

static inline void copy_items(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                              int64_t count, size_t itemsize)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_stride, from + i * from_stride, itemsize);
}

/* Whole elements along the last axis. */
static void copy_run(const View *view, char *item, int64_t count, char *packed, bool into_view)
{
    int64_t size = view->itemsize, stride = view->axes[view->axis_count - 1].stride;
    if (view->byte_order) {
        for (int64_t i = 0; i < count; i++)
            copy_within_item(view, item + i * stride, 0, size, packed + i * size, into_view);
        return;
    }
    char *to = into_view ? item : packed, *from = into_view ? packed : item;
    int64_t to_stride = into_view ? stride : size, from_stride = into_view ? size : stride;
    /* A constant size turns each memcpy into one move. */
    switch (stride == size ? 0 : size) {
    case 0: copy_bytes(to, from, count * size); break;
    case 1: copy_items(to, to_stride, from, from_stride, count, 1); break;
    case 2: copy_items(to, to_stride, from, from_stride, count, 2); break;
    case 4: copy_items(to, to_stride, from, from_stride, count, 4); break;
    case 8: copy_items(to, to_stride, from, from_stride, count, 8); break;
    case 16: copy_items(to, to_stride, from, from_stride, count, 16); break;
    default: copy_items(to, to_stride, from, from_stride, count, size);
    }
}

static void copy_strided(const View *view, int64_t offset, int64_t bytes, char *packed,
                         bool into_view)
{
    const Axis *axes = view->axes;
    int last = view->axis_count - 1;
    int64_t size = view->itemsize, within_item = offset % size, index[MAX_AXES];
    char *item = view->data;
    int64_t remaining_index = offset / size;
    for (int axis = last; axis >= 0; axis--) {
        index[axis] = remaining_index % axes[axis].length;
        remaining_index /= axes[axis].length;
        item += index[axis] * axes[axis].stride;
    }

    while (bytes > 0) {
        int64_t items = 1, copied;
        if (within_item || bytes < size) {
            copied = smaller(bytes, size - within_item);
            copy_within_item(view, item, within_item, copied, packed, into_view);
            within_item = 0;
        } else {
            items = axes[last].length - index[last];
            if (items * size > bytes)
                items = bytes / size;
            copied = items * size;
            copy_run(view, item, items, packed, into_view);
        }
        packed += copied;
        bytes -= copied;

        index[last] += items;
        item += items * axes[last].stride;
        for (int axis = last; axis > 0 && index[axis] == axes[axis].length; axis--) {
            item += axes[axis - 1].stride - axes[axis].length * axes[axis].stride;
            index[axis] = 0;
            index[axis - 1]++;
        }
    }
}

static const View *find_segment(const View *view, int64_t offset)
{
    const View *segment = view->segments;
    for (int count = view->segment_count; count > 1; count -= count / 2)
        if (segment[count / 2].start <= offset)
            segment += count / 2;
    return segment;
}

const View *view_segment_at(const View *view, int64_t *offset)
{
    const View *segment = find_segment(view, *offset + view->skipped);
    *offset += view->skipped - segment->start;
    return segment;
}

static void copy_segments(const View *view, int64_t offset, int64_t bytes, char *packed,
                          bool into_view)
{
    for (const View *segment = find_segment(view, offset); bytes > 0; segment++) {
        int64_t within = offset - segment->start, length = smaller(bytes, segment->bytes - within);
        if (into_view)
            view_write(segment, within, length, packed);
        else
            view_read(segment, within, length, packed);
        offset += length;
        packed += length;
        bytes -= length;
    }
}

void view_copy_scattered(const View *view, int64_t offset, int64_t bytes, char *packed,
                         bool into_view)
{
    offset += view->skipped;
    (view->segments ? copy_segments : copy_strided)(view, offset, bytes, packed, into_view);
}
