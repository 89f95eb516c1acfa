/* Inline payloads, which are small enough to travel with the handshake, and finishing from them.

   A rank's contribution is its view 0. A packet, whose size only its sender knows, has its length
   before it. A handshake carries the contributions of consecutive ranks. */
#include "run.h"

typedef uint32_t Length;

static inline bool contributes(const Op *op, int member)
{
    return op->plan->inlining.root == ANY_RANK || op->plan->inlining.root == member;
}

static inline int64_t view_bytes(const Op *op) { return op->view_count ? op->views[0].bytes : 0; }

/* The size of this member's contribution, which is at `at`, or NULL for this rank's own. */
static inline int64_t size_at(const Op *op, int member, const char *at)
{
    if (!contributes(op, member))
        return 0;
    if (!op->plan->inlining.packets)
        return view_bytes(op);
    Length length = view_bytes(op);
    if (at)
        memcpy(&length, at, sizeof length);
    return sizeof length + length;
}

int64_t inline_total(const Engine *engine, const Op *op)
{
    const Inlining *inlining = &op->plan->inlining;
    int64_t limit = engine->settings.inline_bytes;
    int64_t ranks = inlining->root == ANY_RANK ? op->context->size : 1;
    if (inlining->packets) /* in a large group the alternative is a message for each host */
        ranks = smaller(ranks, 64);
    int64_t total = view_bytes(op) > limit ? NEVER : ranks * view_bytes(op);
    return inlining->possible && total <= limit ? total : -1;
}

/* Finds the contributions of the `ranks - 1` ranks above this one, and gives their bytes. */
static int64_t locate(const Op *op, int ranks, const char **contributions)
{
    const Context *context = op->context;
    const List *handshakes = &op->collective.handshakes;
    int64_t total = 0;
    for (const List *node = handshakes->next; node != handshakes; node = node->next) {
        const ReceivedFrame *frame = CONTAINER(node, ReceivedFrame, in_queue);
        const List *next = node->next;
        int end = next == handshakes ? ranks : CONTAINER(next, ReceivedFrame, in_queue)->distance;
        const char *at = frame->payload;
        for (int distance = frame->distance; distance < smaller(end, ranks); distance++) {
            int member = wrapped(context, context->rank + distance);
            contributions[member] = at;
            at += size_at(op, member, at);
        }
        total += at - frame->payload;
    }
    return total;
}

int64_t inline_bytes(Engine *engine, const Op *op, int ranks)
{
    int64_t own = size_at(op, op->context->rank, NULL);
    return ranks == 1 ? own : own + locate(op, ranks, engine->inputs);
}

void inline_write(const Op *op, char *to, int64_t bytes)
{
    int64_t written = size_at(op, op->context->rank, NULL);
    if (written) {
        Length length = view_bytes(op);
        if (op->plan->inlining.packets)
            memcpy(to, &length, sizeof length);
        view_read(op->views, 0, length, to + written - length);
    }
    for (const List *node = op->collective.handshakes.next; written < bytes; node = node->next) {
        const ReceivedFrame *frame = CONTAINER(node, ReceivedFrame, in_queue);
        int64_t length = smaller(frame->bytes, bytes - written);
        copy_bytes(to + written, frame->payload, length);
        written += length;
    }
}

/* Each packet has a view of its own. */
static void finish_packets(Engine *engine, Op *op, const char **contributions)
{
    const Inlining *inlining = &op->plan->inlining;
    for (int member = inlining->first; member <= inlining->last; member++) {
        View *view = &op->views[inlining->output + member - inlining->first];
        if (member == op->context->rank) {
            view_read(op->views, 0, view->bytes, view->data);
            continue;
        }
        view->bytes = size_at(op, member, contributions[member]) - sizeof(Length);
        view->data = must_have(allocate_payload(view->bytes));
        view_write(view, 0, view->bytes, contributions[member] + sizeof(Length));
    }
}

void inline_finish(Engine *engine, Op *op)
{
    const Inlining *inlining = &op->plan->inlining;
    if (inlining->first > inlining->last)
        return;
    const char **contributions = engine->inputs;
    locate(op, op->context->size, contributions);
    if (inlining->packets) {
        finish_packets(engine, op, contributions);
        return;
    }
    const View *own = &op->views[0], *output = &op->views[inlining->output];
    int rank = op->context->rank, count = inlining->last - inlining->first + 1;
    int64_t bytes = inlining->reduces || count == 1 ? output->bytes : output->bytes / count;
    int64_t offset = inlining->part * bytes;
    if (bytes == 0)
        return;
    for (int member = inlining->first; member <= inlining->last; member++)
        contributions[member] = member == rank ? readable(own, offset, bytes, engine->scratch[0])
                                               : contributions[member] + offset;
    const char **inputs = contributions + inlining->first;
    if (inlining->reduces) {
        char *result = output->scattered ? engine->scratch[1] : output->data;
        reduce(&(Fold){op->element, op->reduction, count}, inputs, count, bytes, result, NULL);
        view_write(output, 0, bytes, result);
    } else {
        for (int i = 0; i < count; i++)
            view_write(output, i * bytes, bytes, inputs[i]);
    }
}
