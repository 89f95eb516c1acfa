/* Inline payloads, which are small enough to travel with the handshake, and finishing from them.

   A rank's contribution is its view 0 or, in an uneven collective, its bundle. A handshake carries
   the contributions of ranks that are consecutive in its ring. */
#include "run.h"

static inline bool contributes(const Op *op, int member)
{
    return op->plan->inlining.root == ANY_RANK || op->plan->inlining.root == member;
}

/* The size of this member's contribution, which is at `at`, or NULL for this rank's own. */
static inline int64_t size_at(const Op *op, int member, const char *at)
{
    if (!contributes(op, member))
        return 0;
    return op->uneven ? bundle_bytes(op, at) : op->views->bytes;
}

int64_t inline_total(const Engine *engine, const Op *op)
{
    int64_t limit = engine->settings.inline_bytes, own = op->views->bytes;
    int64_t ranks = op->plan->inlining.root == ANY_RANK ? op->context->size : 1;
    if (op->uneven) { /* a large group gets more room: its plan has a message for each host */
        ranks = op->uneven->source == ANY_RANK ? smaller(ranks, 64) : 1;
        own = bundle_bytes(op, NULL);
    }
    return own <= limit && ranks * own <= limit ? ranks * own : -1;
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
            int member = member_at(context, distance);
            contributions[member] = at;
            at += size_at(op, member, at);
        }
        total += at - frame->payload;
    }
    return total;
}

int64_t inline_bytes_in(const Op *op, const ReceivedFrame *handshake)
{
    const Context *context = op->context;
    int64_t stride = 1, total = 0;
    while (end_of_round(context, stride) <= handshake->distance)
        stride = end_of_round(context, stride);
    int64_t end = smaller(handshake->distance + stride, end_of_round(context, stride));
    for (int distance = handshake->distance; distance < end; distance++) {
        int member = member_at(context, distance);
        if (op->uneven && contributes(op, member) && total + BUNDLE_HEAD > handshake->bytes)
            return -1;
        total += size_at(op, member, handshake->payload + total);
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
    if (written && op->uneven)
        bundle_write(op, to);
    else
        view_read(op->views, 0, written, to);
    for (const List *node = op->collective.handshakes.next; written < bytes; node = node->next) {
        const ReceivedFrame *frame = CONTAINER(node, ReceivedFrame, in_queue);
        int64_t length = smaller(frame->bytes, bytes - written);
        copy_bytes(to + written, frame->payload, length);
        written += length;
    }
}

static void reduce_by_segment(const View *model, const char **inputs, int count, char *result)
{
    for (int i = 0; i < model->segment_count; i++) {
        const View *segment = &model->segments[i];
        if (!segment->bytes)
            continue;
        reduce(&(Fold){segment->element, segment->reduction, count}, inputs, count, segment->bytes,
               result + segment->start, NULL);
        for (int input = 0; input < count; input++)
            inputs[input] += segment->bytes;
    }
}

static void finish_dense(Engine *engine, Op *op, const char **contributions)
{
    const Inlining *inlining = &op->plan->inlining;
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
        if (output->is_mixed)
            reduce_by_segment(output, inputs, count, result);
        else
            reduce(&(Fold){op->element, op->reduction, count}, inputs, count, bytes, result, NULL);
        view_write(output, 0, bytes, result);
    } else {
        for (int i = 0; i < count; i++)
            view_write(output, i * bytes, bytes, inputs[i]);
    }
}

Outcome inline_finish(Engine *engine, Op *op)
{
    const Inlining *inlining = &op->plan->inlining;
    if (inlining->first > inlining->last && !(op->collective.flags & HANDSHAKE_EXPECTS))
        return OUTCOME_SUCCESS;
    locate(op, op->context->size, engine->inputs);
    if (!op->uneven) {
        finish_dense(engine, op, engine->inputs);
        return OUTCOME_SUCCESS;
    }
    if (contributes(op, op->context->rank))
        bundle_write(op, engine->scratch[0]);
    engine->inputs[op->context->rank] = engine->scratch[0];
    return bundles_finish(op, engine->inputs);
}
