/* One chunk of one step: where its inputs are, where its result goes, and how it gets there. */
#include "run.h"

#define SEGMENTS_AHEAD 8 /* they lie anywhere, so the processor cannot guess the next */

typedef struct {
    Op *op;
    Run *run;
    const Step *step;
    const StepState *state;
    const Port *ports;
    PortState *streams;
    int input_count, port_count;
    int64_t bytes;
} Chunk;

static inline bool is_partial(const Chunk *chunk, int port)
{
    return chunk->run->keeps_partials && chunk->ports[port].flags & PORT_PARTIAL;
}

static inline int64_t bytes_at(const Chunk *chunk, int port)
{
    if (chunk->streams[port].flags)
        return chunk->streams[port].flags & CHUNK_LENT ? sizeof(Reference) : 0;
    return is_partial(chunk, port) ? partial_bytes(chunk->op->element, chunk->bytes) : chunk->bytes;
}

static inline int64_t offset_at(const Chunk *chunk, int port)
{
    return chunk->streams[port].offset + chunk->state->done;
}

static inline const View *local_view(const Chunk *chunk, int port)
{
    return port < 0 ? NULL : view_at(chunk->op, chunk->ports[port].index);
}

static inline char *address_at(const Chunk *chunk, int port)
{
    return local_view(chunk, port)->data + offset_at(chunk, port);
}

/* The input that the reader of this output has lent, and wants overwritten; or -1. */
static int input_to_answer(const Chunk *chunk, int output)
{
    for (int i = 0; i < chunk->input_count; i++)
        if (chunk->ports[i].peer == chunk->ports[output].peer)
            return next_chunk(&chunk->streams[i])->header.flags & CHUNK_WANTS_ANSWER ? i : -1;
    return -1;
}

static uint8_t choose_way(const Chunk *chunk, int output)
{
    if (is_partial(chunk, output))
        return 0;
    if (input_to_answer(chunk, output) >= 0)
        return CHUNK_ANSWERED;
    if (!chunk->streams[output].may_lend)
        return 0;
    int lent = chunk->state->lent;
    const Loan *loan = &chunk->run->loans[chunk->ports[lent].index];
    const char *start = address_at(chunk, lent);
    if (start < loan->low || start + chunk->bytes > loan->high || !chunk->bytes)
        return 0;
    return CHUNK_LENT | (chunk->ports[output].flags & PORT_ANSWERED ? CHUNK_WANTS_ANSWER : 0);
}

/* False if a lender has taken its array back, or a chunk is damaged. */
static bool find_inputs(Engine *engine, const Chunk *chunk)
{
    bool found = true;
    for (int i = 0; i < chunk->input_count; i++) {
        PortState *stream = &chunk->streams[i];
        engine->inputs_partial[i] = is_partial(chunk, i);
        if (chunk->ports[i].peer == LOCAL)
            continue;
        ReceivedFrame *frame = next_chunk(stream);
        engine->inputs[i] = frame->payload;
        if (!frame->header.flags && !check_length(engine, frame, bytes_at(chunk, i))) {
            frame->header.flags |= CHUNK_TAKEN_BACK;
            op_schedule(engine, chunk->op);
            found = false;
        } else if (frame->header.flags & CHUNK_ANSWERED) {
            engine->inputs[i] = address_at(chunk, chunk->state->target);
        } else if (frame->header.flags & CHUNK_LENT) {
            Reference reference;
            memcpy(&reference, frame->payload, sizeof reference);
            engine->inputs[i] = visit_begin(&stream->visit, reference, frame->header.aux);
            stream->has_lent = true;
            if (!engine->inputs[i]) {
                frame->header.flags |= CHUNK_TAKEN_BACK;
                op_schedule(engine, chunk->op); /* the lender's goodbye may be here already */
                found = false;
            }
        }
    }
    return found;
}

typedef struct {
    char *address;
    bool is_cold; /* in another core's cache, or in none, and not soon read from this one */
} Place;

static inline bool is_on_network(const Engine *engine, const Chunk *chunk, int port)
{
    return engine->peers[chunk->op->context->members[chunk->ports[port].peer]].network;
}

typedef struct {
    const View *view; /* a local port's, or a segment of that; NULL if there is no such port */
    int64_t offset;
    const View *end; /* of the segments; NULL if `view` is not one */
    bool is_mixed;
} Cursor;

/* The part of a chunk that lies in one array on each side. */
typedef struct {
    Cursor source, target;
    int64_t bytes;
    Element element;
    Reduction reduction;
} Slice;

/* Makes the result once, in place where it can be, and copies it to the other outputs. If it is the
   whole chunk, those on the network are sent from where it is. */
static void compute_slice(Engine *engine, const Chunk *chunk, const Slice *slice)
{
    const StepState *state = chunk->state;
    const View *source = slice->source.view, *target = slice->target.view;
    int64_t bytes = slice->bytes;
    bool only_copies = chunk->input_count == 1 && chunk->step->terms == 1;
    char *partial = NULL;
    bool has_network = false;
    Place places[chunk->port_count];
    int count = 0;
    if (target && !target->scattered)
        places[count++] = (Place){target->data + slice->target.offset, chunk->run->exceeds_cache};
    for (int i = chunk->input_count; i < chunk->port_count; i++) {
        const PortState *stream = &chunk->streams[i];
        if (chunk->ports[i].peer == LOCAL || stream->flags & CHUNK_LENT)
            continue;
        if (is_partial(chunk, i))
            partial = stream->room;
        else if (stream->flags & CHUNK_ANSWERED)
            places[count++] = (Place){(char *)engine->inputs[input_to_answer(chunk, i)], false};
        else if (is_on_network(engine, chunk, i) && bytes == chunk->bytes)
            has_network = true;
        else
            places[count++] = (Place){stream->room, stream->room_is_cold};
    }
    if ((has_network || (target && target->scattered)) && !count && !only_copies)
        places[count++] = (Place){engine->scratch[1], false};

    Fold fold = {slice->element, slice->reduction, chunk->step->terms, engine->inputs_partial};
    if (source) {
        char *scratch = only_copies && count ? places[0].address : engine->scratch[0];
        engine->inputs[state->source] = readable(source, slice->source.offset, bytes, scratch);
    }

    const char *result = engine->inputs[0];
    int filled = 0;
    if (partial) {
        reduce(&(Fold){fold.element, fold.reduction, 0, fold.is_partial}, engine->inputs,
               chunk->input_count, bytes, partial, NULL);
        fold.is_partial = &(bool){true};
        if (count)
            reduce(&fold, &(const char *){partial}, 1, bytes, places[filled++].address, NULL);
        result = count ? places[0].address : NULL;
    } else if (!only_copies) {
        filled = smaller(count, 2);
        reduce(&fold, engine->inputs, chunk->input_count, bytes, places[0].address,
               count > 1 ? places[1].address : NULL);
        result = places[0].address;
    }
    for (Place *place = places + filled; place < places + count; place++)
        if (place->address != result)
            (place->is_cold ? copy_past_cache : copy_bytes)(place->address, result, bytes);
    if (target && target->scattered)
        view_write(target, slice->target.offset, bytes, result);
    for (int i = chunk->input_count; has_network && i < chunk->port_count; i++)
        if (!is_partial(chunk, i))
            chunk->streams[i].payload = result;
}

static inline Cursor cursor_at(const Chunk *chunk, int port)
{
    const View *whole = local_view(chunk, port);
    Cursor cursor = {whole, whole ? offset_at(chunk, port) : 0};
    if (whole && whole->segments) {
        cursor.view = view_segment_at(whole, &cursor.offset);
        cursor.end = whole->segments + whole->segment_count;
        cursor.is_mixed = whole->is_mixed;
    }
    return cursor;
}

/* Ends the slice no later than the cursor's segment. */
static inline void narrow(Slice *slice, Cursor *cursor)
{
    if (!cursor->end)
        return;
    for (; cursor->offset == cursor->view->bytes; cursor->view++)
        cursor->offset = 0;
    if (cursor->end - cursor->view > SEGMENTS_AHEAD)
        __builtin_prefetch(cursor->view[SEGMENTS_AHEAD].data);
    slice->bytes = smaller(slice->bytes, cursor->view->bytes - cursor->offset);
    if (cursor->is_mixed) {
        slice->element = cursor->view->element;
        slice->reduction = cursor->view->reduction;
    }
}

/* Slice by slice, so that arrays that are joined need no copy to bring them together. */
static void compute(Engine *engine, const Chunk *chunk)
{
    const Op *op = chunk->op;
    Slice slice = {cursor_at(chunk, chunk->state->source), cursor_at(chunk, chunk->state->target),
                   0, op->element, op->reduction};
    for (int64_t left = chunk->bytes;;) {
        slice.bytes = left;
        narrow(&slice, &slice.source);
        narrow(&slice, &slice.target);
        compute_slice(engine, chunk, &slice);
        if (!(left -= slice.bytes))
            return;
        slice.source.offset += slice.bytes;
        slice.target.offset += slice.bytes;
        for (int i = 0; i < chunk->port_count; i++) {
            if (chunk->ports[i].peer == LOCAL)
                continue;
            int64_t used = is_partial(chunk, i) ? partial_bytes(op->element, slice.bytes)
                                                : slice.bytes;
            if (i < chunk->input_count)
                engine->inputs[i] += used;
            else if (!chunk->streams[i].flags)
                chunk->streams[i].room += used;
        }
    }
}

static void send_output(Engine *engine, const Chunk *chunk, int output)
{
    const Op *op = chunk->op;
    PortState *stream = &chunk->streams[output];
    Header header = {.kind = FRAME_CHUNK, .flags = stream->flags,
                     .channel = chunk->ports[output].index, .context = op->context->node.key,
                     .key = op->key, .clock = op->clock};
    if (stream->flags & CHUNK_LENT) {
        const Loan *loan = &chunk->run->loans[chunk->ports[chunk->state->lent].index];
        Reference reference = loan_refer(loan, address_at(chunk, chunk->state->lent));
        memcpy(stream->room, &reference, sizeof reference);
        header.aux = loan->id;
        stream->has_lent = true;
    }
    int peer = op->context->members[chunk->ports[output].peer];
    if (is_on_network(engine, chunk, output))
        frame_commit_from(engine, peer, &header, stream->payload, bytes_at(chunk, output),
                          chunk->state->done + chunk->bytes == chunk->state->bytes);
    else
        frame_commit(engine, peer, &header, bytes_at(chunk, output));
}

bool chunk_move(Engine *engine, Op *op, int index, int64_t bytes)
{
    Run *run = op->collective.run;
    const Step *step = &op->plan->steps[index];
    Chunk chunk = {op, run, step, &run->steps[index], ports_of(op->plan) + step->first_port,
                   run->ports + step->first_port, step->input_count,
                   step->input_count + step->output_count, bytes};
    for (int i = chunk.input_count; i < chunk.port_count; i++) {
        if (chunk.ports[i].peer == LOCAL)
            continue;
        PortState *stream = &chunk.streams[i];
        int peer = op->context->members[chunk.ports[i].peer];
        stream->flags = choose_way(&chunk, i);
        if (!(stream->room = frame_reserve(engine, peer, bytes_at(&chunk, i), op)))
            return false;
        stream->payload = stream->room;
        stream->room_is_cold = engine->peers[peer].link->room_is_cold;
    }

    bool found = find_inputs(engine, &chunk);
    if (found && bytes)
        compute(engine, &chunk);
    for (int i = chunk.input_count; found && i < chunk.port_count; i++)
        if (chunk.ports[i].peer != LOCAL)
            send_output(engine, &chunk, i);
    for (int i = 0; i < chunk.input_count; i++) /* only now: the result may be a lent input */
        visit_end(&chunk.streams[i].visit);
    return found;
}
