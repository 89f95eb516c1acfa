/* The data phase of a collective: runs its plan, one chunk of each step at a time. */
#include "internal.h"

typedef struct {
    int64_t offset;  /* of a local piece */
    uint64_t chunks; /* of an outgoing stream: how many its reader has acknowledged */
    List arrived;    /* of an incoming one */
} PortState;

typedef struct {
    int64_t bytes, done; /* bytes is -1 until the first chunk tells */
    uint64_t chunks;
    bool finished;
} StepState;

typedef struct Run {
    int unfinished;
    StepState *steps;
    PortState ports[];
} Run;

static inline const Port *ports_of(const Plan *plan)
{
    return (const Port *)&plan->steps[plan->step_count];
}

/* Where piece `part` of `parts` begins. Pieces are whole elements, and equal where they can be. */
static int64_t piece_start(const View *view, int32_t part, int32_t parts)
{
    if (parts == 1 || view->bytes == 0)
        return part * view->bytes;
    int64_t count = view->bytes / view->itemsize;
    return (count / parts * part + count % parts * part / parts) * view->itemsize;
}

static int64_t piece_bytes(const View *view, int32_t part, int32_t parts)
{
    return piece_start(view, part + 1, parts) - piece_start(view, part, parts);
}

static const char *readable(const View *view, int64_t offset, int64_t bytes, char *scratch)
{
    if (!view->scattered)
        return view->data + offset;
    view_read(view, offset, bytes, scratch);
    return scratch;
}

void shortcut_finish(Engine *engine, Op *op, const char **contributions)
{
    const Shortcut *shortcut = &op->plan->shortcut;
    if (shortcut->first > shortcut->last)
        return;
    const View *own = &op->views[0], *output = &op->views[shortcut->output];
    int rank = op->context->rank, count = shortcut->last - shortcut->first + 1;
    int64_t bytes = shortcut->reduces || count == 1 ? output->bytes : output->bytes / count;
    int64_t offset = shortcut->part * bytes;
    if (bytes == 0)
        return;
    for (int member = shortcut->first; member <= shortcut->last; member++)
        contributions[member] = member == rank ? readable(own, offset, bytes, engine->scratch[0])
                                               : contributions[member] + offset;
    const char **inputs = contributions + shortcut->first;
    if (shortcut->reduces) {
        char *result = output->scattered ? engine->scratch[1] : output->data;
        reduce(op->element, op->reduction, inputs, count, bytes, result, NULL);
        view_write(output, 0, bytes, result);
    } else {
        for (int i = 0; i < count; i++)
            view_write(output, i * bytes, bytes, inputs[i]);
    }
}

void run_start(Engine *engine, Op *op)
{
    const Plan *plan = op->plan;
    const Port *ports = ports_of(plan);
    Run *run = allocate(sizeof(Run) + plan->port_count * sizeof(PortState)
                        + plan->step_count * sizeof(StepState));
    run->steps = (StepState *)&run->ports[plan->port_count];
    run->unfinished = plan->step_count;
    for (int i = 0; i < plan->port_count; i++) {
        const Port *port = &ports[i];
        run->ports[i].chunks = 0;
        list_init(&run->ports[i].arrived);
        if (port->peer == LOCAL)
            run->ports[i].offset = piece_start(&op->views[port->index], port->part, port->parts);
    }
    for (int i = 0; i < plan->step_count; i++) {
        const Port *extent = &plan->steps[i].extent;
        const View *view = &op->views[extent->index];
        run->steps[i] = (StepState){
            .bytes = view->unsized ? -1 : piece_bytes(view, extent->part, extent->parts)};
    }
    op->collective.run = run;
    op_moving(engine, op, true);
    op_schedule(engine, op);
}

void run_free(Engine *engine, Op *op)
{
    for (int i = 0; i < op->plan->port_count; i++)
        parcels_free(engine, &op->collective.run->ports[i].arrived);
    free(op->collective.run);
    op->collective.run = NULL;
}

static PortState *find_stream(Op *op, int member, int channel, bool incoming)
{
    const Plan *plan = op->plan;
    const Port *ports = ports_of(plan);
    for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        int first = step->first_port + (incoming ? 0 : step->input_count);
        int end = first + (incoming ? step->input_count : step->output_count);
        for (int i = first; i < end; i++)
            if (ports[i].peer == member && ports[i].index == channel)
                return &op->collective.run->ports[i];
    }
    return NULL;
}

void run_frame(Engine *engine, Op *op, Parcel *parcel)
{
    bool is_chunk = parcel->header.kind == FRAME_CHUNK;
    PortState *stream =
        find_stream(op, op->context->member_of[parcel->peer], parcel->header.channel, is_chunk);
    if (stream && is_chunk) {
        list_remove(&parcel->in_queue);
        list_append(&stream->arrived, &parcel->in_queue);
    } else {
        if (stream)
            stream->chunks = parcel->header.digest;
        parcel_free(engine, parcel);
    }
    op_schedule(engine, op);
}

static Header stream_header(const Op *op, FrameKind kind, const Port *port, uint64_t value)
{
    return (Header){.kind = kind, .channel = port->index, .context = op->context->node.key,
                    .key = op->key, .digest = value, .clock = op->clock};
}

static inline Peer *peer_at(Engine *engine, const Op *op, const Port *port)
{
    return &engine->peers[op->context->members[port->peer]];
}

/* Lets the writer go on, unless its window already reaches the end of the stream. */
static void acknowledge(Engine *engine, const Op *op, const Port *port, const StepState *state)
{
    int window = peer_at(engine, op, port)->window, interval = (window + 1) / 2;
    int64_t allowed = (state->chunks - interval + window) * engine->settings.chunk_bytes;
    if (state->chunks % interval == 0 && allowed < state->bytes) {
        Header header = stream_header(op, FRAME_ACK, port, state->chunks);
        frame_send(engine, op->context->members[port->peer], &header);
    }
}

/* With every input at hand and room reserved for every remote output. A step has at most one
   local input and one local output. */
static void move_chunk(Engine *engine, Op *op, const Step *step, int64_t at, int64_t bytes)
{
    const Port *ports = ports_of(op->plan) + step->first_port;
    PortState *states = op->collective.run->ports + step->first_port;
    const View *source = NULL, *target = NULL;
    int64_t source_offset = 0, target_offset = 0;
    int source_index = 0, remote_count = 0;
    char **remote = engine->outputs;
    for (int i = 0; i < step->input_count + step->output_count; i++) {
        bool is_input = i < step->input_count;
        if (ports[i].peer != LOCAL && is_input) {
            engine->inputs[i] = CONTAINER(states[i].arrived.next, Parcel, in_queue)->payload;
        } else if (ports[i].peer != LOCAL) {
            remote_count++;
        } else if (is_input) {
            source = &op->views[ports[i].index];
            source_offset = states[i].offset + at;
            source_index = i;
        } else {
            target = &op->views[ports[i].index];
            target_offset = states[i].offset + at;
        }
    }

    /* The result is made once, in place where it can be, and copied to the other outputs. */
    char *result;
    if (target && !target->scattered)
        result = target->data + target_offset;
    else if (remote_count)
        result = remote[--remote_count];
    else
        result = engine->scratch[1];
    if (source)
        engine->inputs[source_index] = readable(
            source, source_offset, bytes, step->input_count == 1 ? result : engine->scratch[0]);
    reduce(op->element, op->reduction, engine->inputs, step->input_count, bytes, result,
           remote_count ? remote[--remote_count] : NULL);
    while (remote_count)
        copy_bytes(remote[--remote_count], result, bytes);
    if (target)
        view_write(target, target_offset, bytes, result);
}

typedef enum { STEP_WAITS, STEP_MOVED, STEP_FAILED } Progress;

static Progress fail(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    collective_abandon(engine, op, outcome, culprit);
    return STEP_FAILED;
}

static Progress advance_step(Engine *engine, Op *op, int index)
{
    Context *context = op->context;
    Run *run = op->collective.run;
    const Step *step = &op->plan->steps[index];
    StepState *state = &run->steps[index];
    const Port *ports = ports_of(op->plan) + step->first_port;
    PortState *states = run->ports + step->first_port;
    int port_count = step->input_count + step->output_count;

    bool waits = step->after >= 0 && run->steps[step->after].chunks <= state->chunks;
    for (int i = 0; i < port_count; i++) {
        bool is_input = i < step->input_count;
        if (ports[i].peer == LOCAL || (is_input && !list_empty(&states[i].arrived)))
            continue;
        if (presence_of(context, ports[i].peer) >= LEFT)
            return fail(engine, op, OUTCOME_PEER_GONE, ports[i].peer);
        waits |= is_input
                 || state->chunks >= states[i].chunks + peer_at(engine, op, &ports[i])->window;
    }
    if (waits)
        return STEP_WAITS;

    if (state->bytes < 0) {
        state->bytes = CONTAINER(states[0].arrived.next, Parcel, in_queue)->header.digest;
        if (!view_allocate(&op->views[step->extent.index], state->bytes))
            return fail(engine, op, OUTCOME_NO_MEMORY, context->rank);
    }
    int64_t bytes = smaller(state->bytes - state->done, engine->settings.chunk_bytes);
    char **remote = engine->outputs;
    for (int i = step->input_count; i < port_count; i++)
        if (ports[i].peer != LOCAL
            && !(*remote++ = frame_reserve(engine, context->members[ports[i].peer], bytes, op)))
            return STEP_WAITS;

    if (bytes)
        move_chunk(engine, op, step, state->done, bytes);
    state->done += bytes;
    state->chunks++;
    for (int i = step->input_count; i < port_count; i++)
        if (ports[i].peer != LOCAL) {
            Header header = stream_header(op, FRAME_CHUNK, &ports[i], state->bytes);
            frame_commit(engine, context->members[ports[i].peer], &header, bytes);
        }
    for (int i = 0; i < step->input_count; i++)
        if (ports[i].peer != LOCAL) {
            parcel_free(engine, CONTAINER(states[i].arrived.next, Parcel, in_queue));
            acknowledge(engine, op, &ports[i], state);
        }
    if (state->done == state->bytes) {
        state->finished = true;
        run->unfinished--;
    }
    return STEP_MOVED;
}

void run_advance(Engine *engine, Op *op)
{
    Run *run = op->collective.run;
    bool moved = false;
    for (int i = 0; i < op->plan->step_count; i++) {
        Progress progress = run->steps[i].finished ? STEP_WAITS : advance_step(engine, op, i);
        if (progress == STEP_FAILED)
            return;
        moved |= progress == STEP_MOVED;
    }
    if (run->unfinished == 0)
        collective_complete(engine, op);
    else if (moved)
        op_schedule(engine, op);
}
