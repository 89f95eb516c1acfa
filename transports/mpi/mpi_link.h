/* Frames as MPI messages on a communicator of their own. An empty message is a rank's last.

   Nothing links against MPI: the binding finds its functions and constants at run time. Every MPI
   passes a handle in one register, whether it is an int or a pointer. */
#pragma once

#include "link.h"

typedef uintptr_t Handle;

typedef int Transfer(void *, int, Handle, int, int, Handle, Handle *);

typedef struct {
    Transfer *isend, *irecv;
    int (*mrecv)(void *, int, Handle, Handle *, void *);
    int (*improbe)(int, int, Handle, int *, Handle *, void *);
    int (*imrecv)(void *, int, Handle, Handle *, Handle *);
    int (*test)(Handle *, int *, void *);
    int (*get_count)(const void *, Handle, int *);
    Handle communicator, byte;
    int any_source;
    int source_offset; /* within a status */
} Mpi;

Link *mpi_link_new(const Mpi *, int size, size_t frame_bytes, size_t window_bytes);
void mpi_link_add_peer(Link *, int peer);

/* These two may be called at any time, from any thread. */
void mpi_link_fail(Link *, int peer);
int mpi_link_take_error(Link *); /* the last that MPI returned, or 0 */

/* Once the engine has let go: close, then drain until it is no longer busy, then free. */
void mpi_link_close(Link *);
bool mpi_link_drain(Link *); /* whether anything moved */
bool mpi_link_is_done(const Link *);
void mpi_link_free(Link *);
