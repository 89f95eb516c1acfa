/* Room for frames. Large buffers are kept for reuse, which saves their page faults. They are mapped
   by themselves: freed with their world, they would leave holes in the heap of each thread. */
#include <sys/mman.h>

#include "route.h"

#define LARGE_FROM (96 * 1024)
#define SPARES 16

static size_t mapped_bytes(const TcpLink *link) { return sizeof(Buffer) + link->base.frame_bytes; }

Buffer *buffer_new(TcpLink *link, size_t bytes)
{
    bool is_large = bytes >= LARGE_FROM && KEEPS_SPARES;
    Buffer *buffer = is_large ? LIST_FIRST(&link->spares, Buffer, in_queue) : NULL;
    if (buffer) {
        list_remove(&buffer->in_queue);
        link->spare_count--;
    } else if (is_large) {
        buffer = mmap(NULL, mapped_bytes(link), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        must_have(buffer == MAP_FAILED ? NULL : buffer);
    } else {
        buffer = allocate(sizeof *buffer + bytes);
    }
    buffer->is_large = is_large;
    buffer->sent = 0;
    buffer->bytes = sizeof(Prefix) + bytes;
    return buffer;
}

void buffer_free(TcpLink *link, Buffer *buffer)
{
    if (!buffer || !buffer->is_large) {
        free(buffer);
    } else if (link->spare_count < SPARES) {
        list_insert_before(link->spares.next, &buffer->in_queue); /* the warmest first */
        link->spare_count++;
    } else {
        munmap(buffer, mapped_bytes(link));
    }
}

void buffers_free_spares(TcpLink *link)
{
    Buffer *buffer;
    LIST_EACH(buffer, &link->spares, Buffer, in_queue)
        munmap(buffer, mapped_bytes(link));
}
