/* A collective after its verdict: its download, its data, and its place among launches. */
#include "collective.h"

void end_turn(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    leave_entry(engine, op);
    op_finish(engine, op, outcome, culprit);
}

/* A frame of the data phase, for the op whose turn it is. It may end that turn. */
void deliver(Engine *engine, Op *op, ReceivedFrame *frame)
{
    Header header = frame->header;
    bool is_current = header.clock == op->clock;
    if (is_current && header.kind == FRAME_FAIL) {
        received_free(engine, frame);
        note_failure(op, header.channel, header.aux);
        end_turn(engine, op, header.channel, header.aux);
    } else if (is_current && op->collective.phase == PHASE_DATA) {
        run_frame(engine, op, frame);
    } else if (is_current && op->collective.phase == PHASE_DOWNLOAD) {
        list_remove(&frame->in_queue);
        list_append(&op->collective.chunks, &frame->in_queue);
    } else {
        received_free(engine, frame);
    }
}

void deliver_early_frames(Engine *engine, Op *op)
{
    Entry *entry = op->entry;
    List *turn = &op->in_entry, early;
    list_take(&early, &op->collective.chunks);
    while (entry->ops.next == turn && !list_empty(&early))
        deliver(engine, op, CONTAINER(early.next, ReceivedFrame, in_queue));
    received_free_all(engine, &early);
}

/* All that the hosts had to exchange has moved, and some rank has device arrays. */
static void turn_to_device(Engine *engine, Op *op)
{
    Task *task = op->task;
    if (!task) {
        fault_report(engine, op->context, "a rank that uses no GPU was sent a device array",
                     ANY_RANK);
        note_failure(op, OUTCOME_UNUSABLE, op->context->rank);
        tell_all_of_failure(engine, op);
        end_turn(engine, op, OUTCOME_SUCCESS, ANY_RANK); /* making its result fails */
    } else if (task->route == ROUTE_STAGED) {
        leave_entry(engine, op);
        task_upload(engine, task);
    } else if (!(op->collective.flags & HANDSHAKE_OFFLOADED)) {
        end_turn(engine, op, OUTCOME_SUCCESS, ANY_RANK);
    } else if (task->route == ROUTE_UNCHECKED) {
        leave_entry(engine, op);
        task_matched(engine, task);
    } else { /* it keeps its turn, by which proposals find it */
        if (op->collective.run)
            run_free(engine, op);
        release_inline_budget(engine, op);
        op->collective.phase = PHASE_ORDER;
        task_matched(engine, task);
        deliver_early_frames(engine, op);
    }
}

static void fill_with_identity(const Op *op)
{
    const View *output = &op->views[op->plan->inlining.output];
    char tile[4096];
    for (int64_t at = 0; at < smaller(sizeof tile, output->bytes); at += output->itemsize)
        memcpy(tile + at, op->identity, output->itemsize);
    for (int64_t at = 0; at < output->bytes; at += sizeof tile)
        view_write(output, at, smaller(sizeof tile, output->bytes - at), tile);
}

void end_data_phase(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    if (op->identity && outcome == OUTCOME_SUCCESS && !op->was_promoted)
        fill_with_identity(op);
    for (int i = 0; op->folds && outcome == OUTCOME_SUCCESS && i < op->context->size; i++)
        op->is_taken_over |= !op->uneven->received[i].bytes;
    if (outcome == OUTCOME_SUCCESS && (op->task || op->collective.flags & HANDSHAKE_OFFLOADED))
        turn_to_device(engine, op);
    else
        end_turn(engine, op, outcome, culprit);
}

void begin_data_phase(Engine *engine, Op *op)
{
    op->collective.phase = PHASE_DATA;
    for (int i = 0; op->axis_order && i < op->view_count; i++)
        view_set_flattened(&op->views[i], !(op->collective.flags & HANDSHAKE_LAYOUTS_DIFFER));
    run_start(engine, op);
    deliver_early_frames(engine, op);
}

void collective_complete(Engine *engine, Op *op, Outcome outcome)
{
    Entry *entry = op->entry;
    end_data_phase(engine, op, outcome, ANY_RANK);
    collectives_advance(engine, entry);
}

void collective_resume(Engine *engine, Op *op)
{
    Entry *entry = op->entry;
    begin_data_phase(engine, op);
    collectives_advance(engine, entry);
}
