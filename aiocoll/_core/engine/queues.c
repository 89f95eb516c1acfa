/* The two queues of a tag: receives that wait for a message, and messages that wait for a receive.

   Both are trees, ordered by source and then by age. So no source's backlog is in the way of
   another's, and whatever comes back finds its old place.

   Receives of any tag wait in an entry of their own. For them, a context has a second pair of
   trees with the messages of all its tags. */
#include "message.h"

static inline uint64_t wanted_peer(const Op *op)
{
    return op->receive.source == ANY_RANK ? ANY_RANK : op->context->members[op->receive.source];
}

/* Probes wait apart from the receives. */
static inline uint64_t place_for(uint64_t peer, bool is_probe)
{
    return (uint32_t)peer | (uint64_t)is_probe << 32;
}

void posted_add(Entry *entry, Op *op)
{
    op->entry = entry;
    tree_insert(&entry->posted, &op->receive.in_posted, place_for(wanted_peer(op), op->is_probe),
                op->receive.order, NULL);
}

void posted_remove(Op *op)
{
    tree_remove(&op->entry->posted, &op->receive.in_posted, NULL);
    op->entry = NULL;
}

static inline TreeNode *older(TreeNode *a, TreeNode *b)
{
    return !b || (a && a->minor < b->minor) ? a : b;
}

static inline TreeNode *oldest_in(const Entry *entry, int peer, bool is_probe)
{
    return older(tree_first_with(entry->posted, place_for(peer, is_probe)),
                 tree_first_with(entry->posted, place_for(ANY_RANK, is_probe)));
}

Op *posted_oldest_for(const Entry *entry, const Entry *other, const Message *message, bool is_probe)
{
    TreeNode *oldest = oldest_in(entry, message->peer, is_probe);
    if (other)
        oldest = older(oldest, oldest_in(other, message->peer, is_probe));
    return oldest ? CONTAINER(oldest, Op, receive.in_posted) : NULL;
}

void unexpected_add(Entry *entry, Message *message)
{
    message->entry = entry;
    tree_insert(&entry->by_source, &message->by_source, message->peer, message->order, NULL);
    tree_insert(&entry->by_age, &message->by_age, message->order, 0, NULL);
    if (message->is_own)
        return;
    Context *context = message->context;
    tree_insert(&context->by_source, &message->in_context_by_source, message->peer, message->order,
                NULL);
    tree_insert(&context->by_age, &message->in_context_by_age, message->order, 0, NULL);
}

void unexpected_remove(Message *message)
{
    Entry *entry = message->entry;
    if (!entry)
        return;
    tree_remove(&entry->by_source, &message->by_source, NULL);
    tree_remove(&entry->by_age, &message->by_age, NULL);
    message->entry = NULL;
    if (message->is_own)
        return;
    tree_remove(&message->context->by_source, &message->in_context_by_source, NULL);
    tree_remove(&message->context->by_age, &message->in_context_by_age, NULL);
}

Message *unexpected_oldest(const Entry *entry)
{
    return entry->by_age ? CONTAINER(tree_first(entry->by_age), Message, by_age) : NULL;
}

static Message *oldest_of_any_tag(const Op *op)
{
    bool is_from_any = op->receive.source == ANY_RANK;
    TreeNode *oldest = is_from_any ? tree_first(op->context->by_age)
                                   : tree_first_with(op->context->by_source, wanted_peer(op));
    return !oldest       ? NULL
           : is_from_any ? CONTAINER(oldest, Message, in_context_by_age)
                         : CONTAINER(oldest, Message, in_context_by_source);
}

Message *unexpected_oldest_for(const Entry *entry, const Op *op)
{
    if (op->key == ANY_TAG_KEY)
        return oldest_of_any_tag(op);
    if (op->receive.source == ANY_RANK)
        return unexpected_oldest(entry);
    TreeNode *oldest = tree_first_with(entry->by_source, wanted_peer(op));
    return oldest ? CONTAINER(oldest, Message, by_source) : NULL;
}
