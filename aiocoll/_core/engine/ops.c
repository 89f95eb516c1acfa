/* The life of an operation: its entry, history record, watchers, deadline and single exit. */
#include "internal.h"
#include "task.h"

_Atomic uint64_t finish_count, failure_count;

Entry *entry_find(Engine *engine, uint64_t context, uint64_t key)
{
    return (Entry *)table_find(&engine->entries, context, key);
}

Entry *entry_require(Engine *engine, Context *context, uint64_t key)
{
    Entry *entry = entry_find(engine, context->node.key, key);
    if (!entry) {
        entry = take_spare(&engine->spare_entry, sizeof *entry);
        entry->context = context;
        list_init(&entry->ops);
        list_init(&entry->unexpected);
        entry->posted = entry->by_source = entry->by_age = NULL;
        list_append(&context->entries, &entry->in_context);
        table_insert(&engine->entries, &entry->node, context->node.key, key);
    }
    return entry;
}

void entry_tidy(Engine *engine, Entry *entry)
{
    if (list_empty(&entry->ops) && list_empty(&entry->unexpected) && !entry->posted
        && !entry->by_age) {
        table_remove(&engine->entries, &entry->node);
        list_remove(&entry->in_context);
        keep_spare(&engine->spare_entry, entry);
    }
}

Op *op_new(OpKind kind, Context *context, int64_t started, void **spare)
{
    /* Field by field: clearing the whole record costs more than the rest of this function. */
    Op *op = spare ? take_spare(spare, sizeof *op) : allocate(sizeof *op);
    op->kind = kind;
    op->context = context;
    op->key = op->digest = op->dtype = op->clock = op->finish_order = 0;
    op->found_key = op->found_dtype = 0;
    op->count = op->matched_at = op->finished_at = op->found_bytes = 0;
    op->started = started;
    op->deadline = op->by_deadline.major = NEVER;
    op->peer = op->culprit = ANY_RANK;
    op->views = NULL;
    op->plan = NULL;
    op->uneven = NULL;
    op->element = ELEMENT_OPAQUE;
    op->reduction = REDUCE_SUM;
    op->view_count = op->op_type = op->name_bytes = op->turn = op->axis_order = 0;
    op->scalar_type = op->note_bytes = op->found_note_bytes = 0;
    op->identity = op->found_note = NULL;
    op->is_array = op->is_own = op->is_probe = op->folds = op->is_taken_over = false;
    op->has_own_deadline = op->is_deadlocked = false;
    op->promotion = NULL;
    op->owner = NULL;
    op->task = NULL;
    op->outcome = OUTCOME_SUCCESS;
    atomic_init(&op->state, STATE_PENDING);
    atomic_init(&op->references, 1);
    list_init(&op->in_context);
    list_init(&op->in_entry);
    list_init(&op->in_queue);
    op->entry = NULL;
    op->watches = NULL;
    op->record = NULL;
    op->moving = op->was_matched = op->was_promoted = op->was_behind = false;
    op->receive.message = NULL;
    return op;
}

void op_release(Op *op, void **spare)
{
    if (atomic_load_explicit(&op->references, memory_order_acquire) == 1
        || atomic_fetch_sub(&op->references, 1) == 1)
        spare ? keep_spare(spare, op) : free(op);
}

static void count_in_flight(Engine *engine, int change)
{
    atomic_store_explicit(&engine->in_flight, engine_in_flight(engine) + change,
                          memory_order_relaxed);
}

int engine_in_flight(const Engine *engine)
{
    return atomic_load_explicit(&engine->in_flight, memory_order_relaxed);
}

/* Takes the next line of the history that no unfinished op holds. Some always stay free, which
   keeps the search short. */
static void record_start(Engine *engine, Op *op)
{
    int length = engine->settings.history_length;
    if (engine->records_held >= length - length / 32)
        return;
    Record *record;
    do {
        record = &engine->settings.history[engine->history_cursor];
        if (++engine->history_cursor == length)
            engine->history_cursor = 0;
    } while (record->serial && record->state != STATE_FINISHED);
    engine->records_held++;
    record->serial = ++engine->serial;
    record->context = op->context->node.key;
    record->key = op->key;
    record->dtype = op->dtype;
    record->count = op->count;
    record->started = op->started;
    record->peer = op->peer;
    record->op_type = op->op_type;
    record->state = STATE_PENDING;
    record->name_bytes = smaller(op->name_bytes, LABEL_BYTES);
    if (op->name_bytes)
        memcpy(record->name, op->name, record->name_bytes);
    record->site = *op->site;
    op->record = record;
}

static inline void forget_deadline(Engine *engine, Op *op)
{
    if (op->by_deadline.major != NEVER)
        tree_remove(&engine->deadlines, &op->by_deadline, NULL);
    op->by_deadline.major = NEVER;
}

static inline void review_deadline_at(Engine *engine, Op *op, int64_t when)
{
    forget_deadline(engine, op);
    if (when != NEVER) {
        tree_insert(&engine->deadlines, &op->by_deadline, when, ++engine->deadlines_seen, NULL);
        progress_expect(engine, when);
    }
}

void engine_set_site(Engine *engine, Op *op, const Site *site)
{
    engine_lock(engine);
    if (op->record && op_state(op) < STATE_FINISHED) /* or else it may be another's by now */
        op->record->site = *site;
    engine_unlock(engine);
}

void op_set_deadline(Engine *engine, Op *op, int64_t deadline)
{
    review_deadline_at(engine, op, op->deadline = deadline);
}

/* A rank that is leaving may still need a communicator for them. */
static bool is_for_last_messages(const Op *op)
{
    return op->context->phase == CONTEXT_LEAVING && op->task && op->task->route == ROUTE_CONNECT;
}

static void expect_sources(Engine *engine, const Op *op)
{
    if (op->peer != ANY_RANK)
        expect_member(engine, op->context, op->peer);
    for (int member = 0; op->peer == ANY_RANK && !op->context->expects_all
                         && member < op->context->size; member++)
        expect_member(engine, op->context, member);
    op->context->expects_all |= op->peer == ANY_RANK;
}

void engine_submit(Engine *engine, Op *op)
{
    Context *context = op->context;
    caller_enter(engine);
    count_in_flight(engine, 1);
    if (op->deadline != NEVER)
        op_set_deadline(engine, op, op->deadline);
    if (engine->network && op->kind == OP_RECEIVE)
        expect_sources(engine, op);
    if (op->kind == OP_CLOSE) {
        context_close(engine, op);
    } else if (context->phase != CONTEXT_OPEN && !is_for_last_messages(op)) {
        op->task = NULL;
        op_finish(engine, op, OUTCOME_CLOSED, ANY_RANK);
    } else if (op->task && !task_enlist(engine, op)) {
        list_append(&context->ops, &op->in_context);
        if (op->kind == OP_COLLECTIVE)
            record_start(engine, op);
        task_start_unmatched(engine, op);
    } else {
        if (op->kind == OP_COLLECTIVE && op->key == NEXT_IN_ORDER)
            op->key = ++context->collectives_called;
        list_append(&context->ops, &op->in_context);
        record_start(engine, op);
        if (op->kind == OP_COLLECTIVE)
            collective_start(engine, op);
        else if (op->kind == OP_SEND)
            send_start(engine, op);
        else if (op->kind == OP_RECEIVE)
            receive_start(engine, op);
    }
    if (engine->naps_long && op_state(op) != STATE_FINISHED
        && !(op->kind == OP_COLLECTIVE && collective_has_done_its_part(op)))
        progress_end_long_nap(engine);
    caller_leave(engine);
}

void op_schedule(Engine *engine, Op *op)
{
    list_remove(&op->in_queue);
    list_append(&engine->ready, &op->in_queue);
}

static void set_state(Op *op, OpState state)
{
    if (op->record) {
        op->record->outcome = op->outcome;
        op->record->state = state == STATE_LAUNCHED ? STATE_FINISHED : state;
    }
    atomic_store_explicit(&op->state, state, memory_order_release);
}

void op_matched(Engine *engine, Op *op)
{
    op->was_matched = true;
    set_state(op, STATE_MATCHED);
    if (engine->settings.tracing)
        op->matched_at = clock_now();
}

void op_adopt(Engine *engine, Op *op)
{
    count_in_flight(engine, 1);
    list_append(&op->context->ops, &op->in_context);
    op->record = NULL;
    op->was_matched = true;
    set_state(op, STATE_MATCHED);
    op_set_deadline(engine, op, op->deadline);
}

void op_alert(Op *op)
{
    TreeNode *node = tree_first(op->watches);
    for (; node; node = tree_first_from(op->watches, node->major + 1)) {
        const Watch *watch = CONTAINER(node, Watch, in_op);
        if (watch->when_matched)
            watch_post(watch_new(watch->mailbox, watch->watch_id, false));
    }
}

/* Marks the start or end of a transfer in chunks. */
void op_moving(Engine *engine, Op *op, bool moving)
{
    engine->transfers += moving - op->moving;
    op->moving = moving;
    if (moving)
        op_alert(op);
}

static bool needs_diagnosis(const Op *op)
{
    if ((op->kind != OP_COLLECTIVE && !op->is_deadlocked) || op_state(op) == STATE_DIAGNOSING)
        return false;
    /* Another member's word of a departure can outrun the goodbye, which gives the reason. */
    if (op->outcome == OUTCOME_PEER_GONE)
        return presence_of(op->context, op->culprit) == PRESENT;
    if (op->outcome == OUTCOME_SUCCESS)
        return op->is_taken_over;
    return op->outcome == OUTCOME_MISMATCH || op->outcome == OUTCOME_TIMEOUT;
}

/* The owner may free the op as soon as its state says so. */
static inline void hand_back(Engine *engine, Op *op, OpState state)
{
    TreeNode *watches = op->watches;
    bool has_failed = op->outcome != OUTCOME_SUCCESS, has_owner = op->owner;
    op->watches = NULL;
    list_remove(&op->in_context);
    if (op->context->phase == CONTEXT_LEAVING)
        context_close_if_idle(engine, op->context);
    forget_deadline(engine, op);
    count_in_flight(engine, -1);
    engine->records_held -= op->record != NULL;
    if (engine->settings.tracing)
        op->finished_at = clock_now();
    op->finish_order = count_finish();
    set_state(op, state);
    if (has_failed)
        count_failure();
    if (!has_owner)
        op_release(op, NULL);

    for (TreeNode *node; (node = tree_first(watches));) {
        tree_remove(&watches, node, NULL);
        watch_post(CONTAINER(node, Watch, in_op));
    }
}

void op_park(Engine *engine, Op *op)
{
    task_detach(engine, op, OUTCOME_SUCCESS, ANY_RANK);
    hand_back(engine, op, STATE_LAUNCHED);
}

/* The one exit. */
void op_finish(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    op->outcome = outcome;
    op->culprit = culprit;
    list_remove(&op->in_queue);
    if (op->moving)
        op_moving(engine, op, false);
    if (op->task) {
        op->was_behind = op->task->is_behind;
        task_detach(engine, op, outcome, culprit);
    }
    if (needs_diagnosis(op)) {
        if (outcome == OUTCOME_PEER_GONE)
            expect_member(engine, op->context, culprit);
        op->deadline = NEVER;
        set_state(op, STATE_DIAGNOSING);
        list_append(&engine->failures, &op->in_queue);
        mailbox_ring(engine->service);
    } else {
        hand_back(engine, op, STATE_FINISHED);
    }
}

void op_fail(Engine *engine, Op *op, Outcome outcome, int culprit)
{
    if (op->task && task_fail(engine, op, outcome, culprit))
        return;
    if (op->kind >= OP_CLOSE || op_state(op) == STATE_DIAGNOSING)
        op_finish(engine, op, outcome, culprit);
    else if (op->kind == OP_COLLECTIVE)
        collective_abandon(engine, op, outcome, culprit);
    else if (op->kind == OP_SEND)
        send_fail(engine, op, outcome, culprit);
    else
        receive_fail(engine, op, outcome, culprit);
}

static void expire(Engine *engine, Op *op)
{
    Context *context = op->context;
    if (op->kind == OP_COLLECTIVE)
        for (int member = 0; member < context->size; member++)
            if (presence_of(context, member) >= FAILED) {
                op_fail(engine, op, OUTCOME_PEER_GONE, member);
                return;
            }
    op_fail(engine, op, OUTCOME_TIMEOUT, context->rank);
}

void ops_expire(Engine *engine, int64_t now)
{
    TreeNode *first;
    while ((first = tree_first(engine->deadlines)) && (int64_t)first->major <= now) {
        Op *op = CONTAINER(first, Op, by_deadline);
        int64_t left = op->deadline - op->started - running_time(op->started);
        if (left > 0) { /* it has been postponed, or this process was stopped */
            review_deadline_at(engine, op, op->deadline == NEVER ? NEVER : now + left);
            continue;
        }
        forget_deadline(engine, op);
        atomic_fetch_add(&op->references, 1);
        expire(engine, op);
        op_release(op, NULL);
    }
    /* Deadlines that are close together share one wake. */
    engine->next_deadline = first ? larger(first->major, now + MILLISECOND) : NEVER;
}

void engine_watch(Engine *engine, Op *op, Mailbox *mailbox, uint64_t watch_id, bool when_matched)
{
    engine_lock(engine);
    if (op_state(op) != STATE_FINISHED) {
        Watch *watch = watch_new(mailbox, watch_id, when_matched);
        tree_insert(&op->watches, &watch->in_op, watch_id, (uintptr_t)watch, NULL);
    }
    engine_unlock(engine);
}

void engine_unwatch(Engine *engine, Op *op, uint64_t watch_id)
{
    engine_lock(engine);
    TreeNode *node = tree_first_with(op->watches, watch_id);
    if (node) {
        tree_remove(&op->watches, node, NULL);
        watch_discard(CONTAINER(node, Watch, in_op));
    }
    engine_unlock(engine);
}

void *engine_next_failure(Engine *engine)
{
    engine_lock(engine);
    Op *op = LIST_FIRST(&engine->failures, Op, in_queue);
    void *owner = op ? op->owner : NULL;
    if (op)
        list_remove(&op->in_queue);
    engine_unlock(engine);
    return owner;
}

void engine_conclude(Engine *engine, Op *op)
{
    caller_enter(engine);
    if (op_state(op) == (op->kind == OP_MANUAL ? STATE_PENDING : STATE_DIAGNOSING))
        op_finish(engine, op, op->outcome, op->culprit);
    caller_leave(engine);
}

int engine_unfinished(Engine *engine, Context *context, unsigned kinds, void **owners, int capacity)
{
    int count = 0;
    Op *op;
    engine_lock(engine);
    LIST_EACH(op, &context->ops, Op, in_context) {
        if (count == capacity)
            break;
        if (kinds >> op->kind & 1 && op_state(op) != STATE_DIAGNOSING)
            owners[count++] = op->owner;
    }
    engine_unlock(engine);
    return count;
}
