/* Room for frames. malloc would give large blocks back to the system, and then each would cost its
   page faults again, so some are kept. */
#include "route.h"

#define LARGE_FROM (96 * 1024)
#define SPARES 16

Buffer *buffer_new(TcpLink *link, size_t bytes)
{
    bool is_large = bytes >= LARGE_FROM;
    Buffer *buffer = is_large ? LIST_FIRST(&link->spares, Buffer, in_queue) : NULL;
    if (buffer) {
        list_remove(&buffer->in_queue);
        link->spare_count--;
    } else {
        buffer = allocate(sizeof *buffer + (is_large ? link->base.frame_bytes : bytes));
    }
    buffer->is_large = is_large;
    buffer->sent = 0;
    buffer->bytes = sizeof(Prefix) + bytes;
    return buffer;
}

void buffer_free(TcpLink *link, Buffer *buffer)
{
    if (buffer && buffer->is_large && link->spare_count < SPARES && KEEPS_SPARES) {
        list_insert_before(link->spares.next, &buffer->in_queue); /* the warmest first */
        link->spare_count++;
    } else {
        free(buffer);
    }
}
