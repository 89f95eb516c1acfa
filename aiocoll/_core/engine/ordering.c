/* Agreeing on a matched collective's time in the order of launches.

   The highest proposal spreads in the rounds of the handshake. It has rounds of its own, because a
   proposal holds up the GPU's later launches, which one for an unmatched call must not. */
#include "device.h"

static void send_round(Engine *engine, Op *op)
{
    Context *context = op->context;
    Header header = {.kind = FRAME_ORDER, .context = context->node.key, .key = op->key,
                     .digest = op->collective.time, .clock = op->clock};
    int64_t stride = op->collective.stride;
    for (int64_t distance = stride; distance < round_end(op); distance += stride) {
        int member = member_at(context, -distance);
        if (presence_of(context, member) < LEFT)
            frame_send(engine, context->members[member], &header);
    }
}

static bool hear_from(Op *op, int member)
{
    ReceivedFrame *frame;
    LIST_EACH(frame, &op->collective.proposals, ReceivedFrame, in_queue)
        if (frame->peer == op->context->members[member] && frame->header.clock == op->clock) {
            if (frame->header.digest > op->collective.time)
                op->collective.time = frame->header.digest;
            return true;
        }
    return false;
}

/* A member that will never propose has said so, or has failed and so broken the communicator. */
bool ordering_advance(Engine *engine, Op *op)
{
    Context *context = op->context;
    while (op->task->stage == STAGE_PROPOSED) {
        int64_t stride = op->collective.stride;
        for (int64_t distance = stride; distance < round_end(op); distance += stride)
            if (!hear_from(op, member_at(context, distance)))
                return false;
        if (round_end(op) == context->size) {
            task_decide(engine, op->task, op->collective.time);
            return true;
        }
        op->collective.stride = round_end(op);
        send_round(engine, op);
    }
    return false;
}

void ordering_start(Engine *engine, Op *op)
{
    Task *task = op->task;
    task->stage = STAGE_PROPOSED;
    task->tie = mix(mix(task->tie, op->key), op->clock);
    op->collective.time = device_propose(task, QUEUE_ORDERED);
    op->collective.stride = 1;
    send_round(engine, op);
    collectives_advance(engine, op->entry);
}
