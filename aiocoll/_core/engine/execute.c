/* The data phase of a collective: runs its plan, one chunk of each step at a time. */
#include "run.h"

/* Where piece `part` of `parts` begins. Pieces are whole elements, and equal where they can be. */
static int64_t piece_start(const View *view, int32_t part, int32_t parts)
{
    if (part == 0 || part == parts || view->bytes == 0) /* a mixed view may end in narrower ones */
        return part ? view->bytes : 0;
    int64_t count = view->bytes / view->itemsize;
    return (count / parts * part + count % parts * part / parts) * view->itemsize;
}

static inline Peer *peer_at(Engine *engine, const Op *op, const Port *port)
{
    return &engine->peers[op->context->members[port->peer]];
}

static inline bool is_on_loan(const Run *run, const Port *ports, int port)
{
    return port >= 0 && (unsigned)ports[port].index < LENDABLE_VIEWS
           && run->loans[ports[port].index].region;
}

/* Finds the step's place in its local views. An uneven collective sizes those as it goes. */
static void measure_step(Op *op, int index)
{
    Run *run = op->collective.run;
    const Step *step = &op->plan->steps[index];
    const Port *ports = ports_of(op->plan) + step->first_port;
    PortState *streams = run->ports + step->first_port;
    StepState *state = &run->steps[index];
    *state = (StepState){.source = -1, .target = -1, .lent = -1};
    for (int i = 0; i < step->input_count + step->output_count; i++) {
        if (ports[i].peer != LOCAL)
            continue;
        const View *view = view_at(op, ports[i].index);
        streams[i].offset = piece_start(view, ports[i].part, ports[i].parts);
        int64_t end = piece_start(view, ports[i].part + ports[i].span, ports[i].parts);
        if (state->source < 0)
            state->bytes = end - streams[i].offset;
        *(i < step->input_count ? &state->source : &state->target) = i;
    }
}

static void start_step(Engine *engine, Op *op, int index)
{
    Run *run = op->collective.run;
    const Step *step = &op->plan->steps[index];
    const Port *ports = ports_of(op->plan) + step->first_port;
    PortState *streams = run->ports + step->first_port;
    StepState *state = &run->steps[index];
    int port_count = step->input_count + step->output_count;
    for (int i = 0; i < port_count; i++) {
        streams[i] = (PortState){0};
        list_init(&streams[i].arrived);
    }
    measure_step(op, index);

    if (index + 1 < op->plan->step_count && step[1].trails)
        return;
    if (step->input_count == 1 && is_on_loan(run, ports, state->source))
        state->lent = state->source;
    else if (is_on_loan(run, ports, state->target))
        state->lent = state->target;
    for (int i = step->input_count; state->lent >= 0 && i < port_count; i++)
        streams[i].may_lend = ports[i].peer != LOCAL && !peer_at(engine, op, &ports[i])->network
                              && loan_reaches(&run->loans[ports[state->lent].index],
                                              peer_at(engine, op, &ports[i])->process);
}

void run_start(Engine *engine, Op *op)
{
    const Plan *plan = op->plan;
    if (op->uneven)
        slots_fill(op);
    Run *run = op->collective.run = allocate(sizeof(Run) + plan->port_count * sizeof(PortState)
                                             + plan->step_count * sizeof(StepState));
    run->steps = (StepState *)&run->ports[plan->port_count];
    run->first_unfinished = 0;
    run->keeps_partials = plan->has_partials && partials_differ(op->element, op->reduction);
    run->chunk_bytes = engine->settings.chunk_bytes;
    if (run->keeps_partials)
        run->chunk_bytes /= partial_bytes(op->element, 1);
    int64_t scratch_bytes = plan->has_scratch ? op->views[0].bytes : 0; /* only for small ones */
    view_init_dense(&run->scratch, scratch_bytes ? allocate(scratch_bytes) : NULL, scratch_bytes,
                    op->views[0].itemsize);
    for (int i = 0; i < LENDABLE_VIEWS; i++) {
        const View *view = &op->views[i];
        bool is_dense = i < op->view_count && !view->scattered && !view->unsized;
        loan_open(&run->loans[i], is_dense ? view->data : NULL, is_dense ? view->bytes : 0);
    }
    /* What is reduced in place has just been read, and so is in the cache however large it is. */
    int64_t written = op->view_count > 1 ? op->views[1].bytes : 0;
    if (plan->inlining.root != ANY_RANK && !written)
        written = op->views[0].bytes;
    run->exceeds_cache = written >= engine->settings.uncached_bytes;
    for (int i = 0; i < plan->step_count; i++)
        start_step(engine, op, i);
    op_moving(engine, op, true);
    op_schedule(engine, op);
}

void run_free(Engine *engine, Op *op)
{
    Run *run = op->collective.run;
    for (int i = 0; i < op->plan->port_count; i++)
        received_free_all(engine, &run->ports[i].arrived);
    for (int i = 0; i < LENDABLE_VIEWS; i++)
        loan_close(&run->loans[i]);
    free(run->scratch.data);
    free(run);
    op->collective.run = NULL;
}

static PortState *find_stream(Op *op, int member, int channel, bool incoming, int *index)
{
    const Plan *plan = op->plan;
    const Port *ports = ports_of(plan);
    for (const Step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        int first = step->first_port + (incoming ? 0 : step->input_count);
        int end = first + (incoming ? step->input_count : step->output_count);
        for (int i = first; i < end; i++)
            if (ports[i].peer == member && ports[i].index == channel) {
                *index = step - plan->steps;
                return &op->collective.run->ports[i];
            }
    }
    return NULL;
}

static inline int64_t chunk_bytes_at(const Run *run, const StepState *state, int64_t offset)
{
    return smaller(state->bytes - offset, even_chunk_bytes(state->bytes, run->chunk_bytes));
}

/* A step of the current phase that only copies could write its chunk as soon as that arrives. */
char *run_place(Op *op, int member, int channel, int64_t bytes)
{
    const Run *run = op->collective.run;
    int index;
    const PortState *stream = member < 0 ? NULL : find_stream(op, member, channel, true, &index);
    if (!stream)
        return NULL;
    const Step *step = &op->plan->steps[index];
    const StepState *state = &run->steps[index];
    if (step->input_count > 1 || step->terms > 1 || step->trails || state->target < 0
        || state->finished)
        return NULL;
    for (int i = index; i > run->first_unfinished; i--) /* an action may yet size its view */
        if (op->plan->steps[i].begins_phase || op->plan->steps[i - 1].action)
            return NULL;
    int target = step->first_port + state->target;
    const View *view = view_at(op, ports_of(op->plan)[target].index);
    int64_t offset = state->done;
    ReceivedFrame *frame;
    LIST_EACH(frame, &stream->arrived, ReceivedFrame, in_queue)
        offset += frame->bytes;
    if (bytes != chunk_bytes_at(run, state, offset))
        return NULL;
    offset += run->ports[target].offset;
    if (view->segments)
        view = view_segment_at(view, &offset);
    return view->scattered || offset + bytes > view->bytes ? NULL : view->data + offset;
}

void run_frame(Engine *engine, Op *op, ReceivedFrame *frame)
{
    bool is_chunk = frame->header.kind == FRAME_CHUNK;
    int member = op->context->member_of[frame->peer], index;
    PortState *stream =
        member < 0 ? NULL : find_stream(op, member, frame->header.channel, is_chunk, &index);
    if (stream && is_chunk) {
        list_remove(&frame->in_queue);
        list_append(&stream->arrived, &frame->in_queue);
    } else {
        if (stream)
            stream->chunks = frame->header.digest;
        received_free(engine, frame);
    }
    op_schedule(engine, op);
}

/* Lets the writer go on, unless its window already reaches the end of the stream. */
static void acknowledge(Engine *engine, const Op *op, const Port *port, const PortState *stream,
                        const StepState *state)
{
    int window = peer_at(engine, op, port)->window, interval = (window + 1) / 2;
    int64_t allowed = (state->chunks - interval + window) * op->collective.run->chunk_bytes;
    if ((state->chunks % interval == 0 && allowed < state->bytes)
        || (stream->has_lent && state->done == state->bytes)) {
        Header header = {.kind = FRAME_ACK, .channel = port->index, .key = op->key,
                         .context = op->context->node.key, .digest = state->chunks,
                         .clock = op->clock};
        frame_send(engine, op->context->members[port->peer], &header);
    }
}

typedef enum { STEP_WAITS, STEP_MOVED, STEP_FAILED } Progress;

static Progress fail(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    collective_abandon(engine, op, outcome, culprit);
    return STEP_FAILED;
}

/* A step that has moved everything is finished once its readers are done with what it lent. */
static Progress finish_step(Engine *engine, Op *op, int index)
{
    Run *run = op->collective.run;
    const Step *step = &op->plan->steps[index];
    int first = step->first_port + step->input_count;
    for (int i = first; i < first + step->output_count; i++)
        if (run->ports[i].has_lent && run->ports[i].chunks < run->steps[index].chunks) {
            int reader = ports_of(op->plan)[i].peer;
            bool is_gone = presence_of(op->context, reader) >= LEFT;
            return is_gone ? fail(engine, op, OUTCOME_PEER_GONE, reader) : STEP_WAITS;
        }
    run->steps[index].finished = true;
    return STEP_MOVED;
}

static inline bool has_chunk(const PortState *stream)
{
    return !list_empty(&stream->arrived) && !(next_chunk(stream)->header.flags & CHUNK_TAKEN_BACK);
}

static bool is_skipped(const Op *op, const Step *step)
{
    char guard = 1;
    if (step->guard_offset >= 0)
        view_read(view_at(op, step->guard_view), step->guard_offset, 1, &guard);
    return !guard;
}

static Progress act(Engine *engine, Op *op, int index)
{
    Action action = op->plan->steps[index].action;
    Outcome outcome = slots_act(op, action);
    if (outcome == OUTCOME_NO_MEMORY)
        return fail(engine, op, outcome, op->context->rank);
    if (outcome != OUTCOME_SUCCESS) {
        collective_complete(engine, op, outcome);
        return STEP_FAILED;
    }
    for (int i = index + 1; action == ACTION_SIZE_OUTPUTS && i < op->plan->step_count; i++)
        measure_step(op, i);
    return finish_step(engine, op, index);
}

static Progress advance_step(Engine *engine, Op *op, int index)
{
    Context *context = op->context;
    Run *run = op->collective.run;
    const Step *step = &op->plan->steps[index];
    StepState *state = &run->steps[index];
    const Port *ports = ports_of(op->plan) + step->first_port;
    PortState *streams = run->ports + step->first_port;
    if (step->action)
        return act(engine, op, index);
    if (state->chunks ? state->done == state->bytes : is_skipped(op, step))
        return finish_step(engine, op, index);

    bool waits = step->trails && state[-1].chunks <= state->chunks;
    for (int i = 0; i < step->input_count + step->output_count; i++) {
        bool is_input = i < step->input_count;
        if (ports[i].peer == LOCAL || (is_input && has_chunk(&streams[i])))
            continue;
        if (presence_of(context, ports[i].peer) >= LEFT)
            return fail(engine, op, OUTCOME_PEER_GONE, ports[i].peer);
        expect_member(engine, context, ports[i].peer);
        waits |= is_input
                 || state->chunks >= streams[i].chunks + peer_at(engine, op, &ports[i])->window;
    }
    if (waits)
        return STEP_WAITS;

    int64_t bytes = chunk_bytes_at(run, state, state->done);
    if (!chunk_move(engine, op, index, bytes))
        return STEP_WAITS;
    state->done += bytes;
    state->chunks++;
    for (int i = 0; i < step->input_count; i++)
        if (ports[i].peer != LOCAL) {
            received_free(engine, next_chunk(&streams[i]));
            acknowledge(engine, op, &ports[i], &streams[i], state);
        }
    if (state->done == state->bytes && finish_step(engine, op, index) == STEP_FAILED)
        return STEP_FAILED;
    return STEP_MOVED;
}

void run_advance(Engine *engine, Op *op)
{
    Run *run = op->collective.run;
    const Plan *plan = op->plan;
    bool moved = false;
    for (int i = run->first_unfinished; i < plan->step_count; i++) {
        if (plan->steps[i].begins_phase && i > run->first_unfinished)
            break;
        Progress progress = run->steps[i].finished ? STEP_WAITS : advance_step(engine, op, i);
        if (progress == STEP_FAILED)
            return;
        moved |= progress == STEP_MOVED;
        run->first_unfinished += i == run->first_unfinished && run->steps[i].finished;
    }
    if (run->first_unfinished == plan->step_count)
        collective_complete(engine, op, OUTCOME_SUCCESS);
    else if (moved)
        op_schedule(engine, op);
}
