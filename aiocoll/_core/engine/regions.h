/* The memory behind `group.empty`, which the other ranks of a host map too.

   An operation lends its array, and peers then work on it directly. The array must be its owner's
   again once the operation has ended, even if a peer was stopped in the middle of a chunk. So
   peers count themselves in and out, and an owner who cannot wait moves to other pages. */
#pragma once

#include "base.h"

#define REGION_HEADER_BYTES 8192
#define REGION_MAPPERS 256

typedef struct Region Region;

/* Maps a memory file that has room for the header and `bytes`. NULL, with errno, on failure. */
Region *region_new(int file, int64_t bytes, uint64_t id);
char *region_data(const Region *);
int region_mapper_count(const Region *);
void region_free(Region *);

/* Maps another rank's region, and signs this process in. False if the file is not that region. */
bool region_join(int file, uint64_t id, int local_rank, uint64_t process);
void regions_forget_the_freed(void);

typedef struct {
    Region *region; /* NULL: there is no loan */
    uint32_t id;
    char *low, *high; /* whole pages, which nothing else has a right to write */
} Loan;

/* What a peer is sent in place of a chunk, together with the loan's id. */
typedef struct {
    uint64_t region;
    int64_t offset;
} Reference;

void loan_open(Loan *, char *data, int64_t bytes);
bool loan_reaches(const Loan *, uint64_t process);
Reference loan_refer(const Loan *, const char *data);
void loan_close(Loan *);

typedef struct {
    struct Mapping *mapping; /* NULL: there is no visit */
    _Atomic uint64_t *lease;
} Visit;

/* The address of what was lent; or NULL if the loan is over, because its operation has failed. */
char *visit_begin(Visit *, Reference, uint32_t loan_id);
void visit_end(Visit *);
