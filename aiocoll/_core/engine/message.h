/* A message, as its receiver knows it. */
#pragma once

#include "spill.h"

typedef struct Message {
    TableNode by_id; /* while in `arrivals` */
    List in_arrivals;
    Entry *entry; /* while in its unexpected queue */
    TreeNode by_source, by_age;
    TreeNode in_context_by_source, in_context_by_age;
    Context *context;
    int peer; /* engine rank */
    uint64_t key, dtype, order;
    int64_t bytes, received;
    bool accepted, complete, is_array, is_own;
    uint16_t note_bytes;
    char *note; /* unless it follows the payload in `frame` */
    int64_t credit; /* owed to the sender once it is matched or dropped */
    /* The payload is in the first of these that is set. */
    ReceivedFrame *frame;
    char *heap;
    int spill;
    struct Task *fetcher; /* on the device; see transfers.c */
    Op *receiver;

    bool is_offloaded, is_paired, is_dropped;
    Outcome outcome; /* its data is lost, which its receive will be told */
    int culprit;
} Message;

static inline int source_of(const Message *message)
{
    return message->context->member_of[message->peer];
}

/* queues.c. The caller tidies the entry. */
void posted_add(Entry *, Op *);
void posted_remove(Op *);
/* Of the receives or probes in two entries, of which the second may be NULL. */
Op *posted_oldest_for(const Entry *, const Entry *, const Message *, bool is_probe);
void unexpected_add(Entry *, Message *);
void unexpected_remove(Message *); /* does nothing if it is not queued */
Message *unexpected_oldest(const Entry *);
Message *unexpected_oldest_for(const Entry *, const Op *);

/* receives.c */
void message_stop_arriving(Engine *, Message *);
void message_free(Engine *, Message *);

/* transfers.c */
void transfer_match(Engine *, Op *receive);
void transfer_decided(Engine *, Message *, const Header *);
void transfer_cancel(Engine *, Message *); /* before it is decided */
void transfer_forget(Message *);
bool transfer_let_go(Engine *, Op *receive); /* false: it can no longer be withdrawn */
