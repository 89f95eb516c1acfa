# The C engine's interface. The headers say what each function does.
from libc.stdint cimport int64_t, intptr_t, uint32_t, uint64_t, uintptr_t

from aiocoll._arrays.descriptor cimport Extent

cdef extern from "engine.h" nogil:
    const int64_t NEVER, MICROSECOND, MILLISECOND, SECOND
    const uint64_t NAMED_KEY, TAG_KEY, ANY_TAG_KEY
    const int ANY_RANK, MAX_IN_FLIGHT, HEADER_BYTES, NO_ROWS, NO_MISFIT

    int64_t clock_now()
    uint64_t mix(uint64_t, uint64_t)
    void *allocate(size_t)
    void *allocate_zeroed(size_t)

    ctypedef enum Element:
        ELEMENT_UINT8
        ELEMENT_BFLOAT16
        ELEMENT_FLOAT64
        ELEMENT_OPAQUE
        ELEMENT_KINDS
    ctypedef enum Reduction:
        REDUCE_SUM
        REDUCE_PROD
        REDUCE_AVG
        REDUCE_BOR
        REDUCE_ANY
        REDUCE_KINDS
    const char *kernels_select(const char *)
    bint reduction_defined(Element, Reduction)
    bint is_half(Element)
    ctypedef struct Fold:
        Element element
        Reduction reduction
        int terms
        const void *is_partial
    void c_reduce "reduce"(const Fold *, const char **, int, int64_t, char *, char *)

    ctypedef struct View:
        char *data
        int64_t bytes, itemsize
        View *segments
        bint scattered, unsized, is_mixed
        int element, reduction
    void view_init(View *, char *, int64_t, int, const intptr_t *, const intptr_t *,
                   const uint32_t *)
    void view_init_dense(View *, char *, int64_t, int64_t)
    void view_init_segments(View *, int, int64_t)
    void view_join(View *)
    void view_init_window(View *, const View *, int64_t, int64_t)
    View *view_append(View *, char *, int64_t)
    char *allocate_payload(int64_t)
    void view_clear(View *)
    void view_set_flattened(View *, bint)

    ctypedef struct Mailbox:
        pass
    ctypedef struct Watch:
        Watch *next
        uint64_t watch_id
    Mailbox *mailbox_new(bint)
    void mailbox_release(Mailbox *)
    int mailbox_descriptor(const Mailbox *)
    void mailbox_ring(Mailbox *)
    bint mailbox_sleep(Mailbox *, int64_t)
    Watch *mailbox_collect(Mailbox *)
    Watch *watch_new(Mailbox *, uint64_t, bint)
    void watch_post(Watch *)

    ctypedef struct Link:
        size_t frame_bytes
    ctypedef struct Network:
        pass
    ctypedef struct CEngine "Engine":
        pass
    ctypedef struct Context:
        pass
    ctypedef struct Plan:
        pass
    ctypedef struct Record:
        pass
    ctypedef enum OpKind:
        OP_COLLECTIVE
        OP_SEND
        OP_RECEIVE
        OP_CLOSE
        OP_MANUAL
    ctypedef enum OpState:
        STATE_DIAGNOSING
        STATE_FINISHED
        STATE_LAUNCHED
    ctypedef enum Outcome:
        OUTCOME_SUCCESS
        OUTCOME_MISMATCH
        OUTCOME_CLOSED
        OUTCOME_WITHDRAWN

    ctypedef struct Label:
        bint is_total
        int note_bytes
        int64_t bytes, rows
        uint64_t form
    ctypedef struct Uneven:
        int source, sent_count, received_count, expected_count, misfit
        bint deals
        View *parts
        View *outputs
        Label *sent
        Label *expected
        Label *received

    enum: SCALAR_BYTES
    ctypedef struct Promotion:
        const Plan *plan
        bint is_wanted
        char record[SCALAR_BYTES]

    ctypedef struct Site:
        int line
        char file[36]

    ctypedef struct Op:
        OpKind kind
        uint64_t key, digest, dtype, clock, found_key, found_dtype, finish_order
        int64_t count, started, deadline, found_bytes, matched_at, finished_at
        int peer, view_count, op_type, name_bytes, culprit, turn
        View *views
        const Plan *plan
        Uneven *uneven
        Element element
        Reduction reduction
        const char *name
        const char *note
        const char *identity
        bint is_array, is_own, is_probe, folds, is_taken_over
        char *found_note
        int note_bytes, found_note_bytes
        void *owner
        void *task
        Outcome outcome
        uint32_t axis_order, scalar_type
        const Promotion *promotion
        const Site *site
        bint has_own_deadline, was_matched, was_promoted, was_behind
    Op *op_new(OpKind, Context *, int64_t, void **)
    void op_release(Op *, void **)
    Uneven *uneven_new(Op *, int, int, int)
    uint64_t count_finish()
    void count_failure()
    uint64_t failures_so_far()
    void op_skip(Op *)
    void op_set_launched(Op *)
    OpState op_state(const Op *)

    ctypedef struct Settings:
        int rank, size, history_length
        int64_t chunk_bytes, inline_bytes, eager_bytes, credit_bytes, uncached_bytes, longest_spin
        const uint64_t *processes
        bint oversubscribed, tracing
        Record *history
    CEngine *engine_new(const Settings *, Link **, Network *, Mailbox *)
    int engine_start(CEngine *)
    void engine_stop(CEngine *)
    void engine_free(CEngine *)
    void engine_lock(CEngine *)
    void engine_unlock(CEngine *)
    int engine_in_flight(const CEngine *)
    void engine_submit(CEngine *, Op *)
    void engine_refuse(CEngine *, Context *, uint64_t)
    void engine_set_site(CEngine *, Op *, const Site *)
    bint engine_drive(CEngine *, Op *, int64_t, int64_t)
    bint engine_may_spin(CEngine *, int64_t)
    void engine_note_wait(CEngine *, int64_t)
    void engine_hand_off(CEngine *, bint)
    void engine_watch(CEngine *, Op *, Mailbox *, uint64_t, bint)
    void engine_unwatch(CEngine *, Op *, uint64_t)
    bint engine_detach(CEngine *, Op *)
    void engine_acknowledge(CEngine *, Op *)
    ctypedef enum Withdrawal:
        WITHDRAWN
        NO_ROOM_FOR_MESSAGE
    Withdrawal engine_withdraw(CEngine *, Op *)
    bint engine_read(CEngine *, Op *, bint)
    bint engine_preserve(CEngine *, Op *)
    void engine_notify(CEngine *, int, const char *, size_t, bint)
    char *engine_next_notice(CEngine *, int *, size_t *)
    void *engine_next_failure(CEngine *)
    void engine_conclude(CEngine *, Op *)
    int engine_unfinished(CEngine *, Context *, unsigned, void **, int)
    bint engine_has_called(CEngine *, uint64_t, uint64_t, int, bint)
    int64_t c_running_time "running_time"(int64_t)
    void running_time_forget_parent()
    bint engine_has_unsent(CEngine *)
    bint engine_is_lost(CEngine *, int)

    ctypedef struct Traffic:
        pass
    ctypedef struct Unreceived:
        int source
        uint64_t key, order
    uint64_t engine_activity(CEngine *)
    bint engine_is_at_rest(CEngine *, Traffic *)
    void engine_break_deadlock(CEngine *, Op *)
    uint64_t context_collectives_called(CEngine *, Context *)
    int context_unreceived(CEngine *, Context *, int, Unreceived *, int)

    Context *context_open(CEngine *, uint64_t, const int *, int, int, const int *, int)
    void context_abort(CEngine *, Context *, const char *, size_t)
    void context_give_up(CEngine *, Context *, int, const char *, size_t)
    void context_end_grace(CEngine *, Context *, uint64_t)
    void context_release(CEngine *, Context *)
    int context_presence(CEngine *, Context *, int, const char **, size_t *)

cdef extern from "task.h" nogil:
    const int PREPARE
    ctypedef enum CommandKind:
        COMMAND_COPY
        COMMAND_SEND
        COMMAND_RECEIVE
    ctypedef struct Command:
        int64_t kind, source, target, count
    ctypedef struct Offload:
        pass
    ctypedef struct CDevice "Device":
        pass
    ctypedef enum Route:
        ROUTE_ORDERED
        ROUTE_UNCHECKED
        ROUTE_MESSAGE
        ROUTE_STAGED
        ROUTE_CONNECT
    ctypedef struct Task:
        Route route
        uintptr_t stream, buffer
        const Command *commands
        int command_count, transfer
        uint64_t signature, kind, world
        bint is_tracked, is_sync, is_tentative, has_kernels, needs_preparing
        const char *(*call_back)(void *, int64_t) noexcept nogil
        void *owner
        CDevice *device
    CDevice *device_new(Offload *, bint, int64_t)
    void device_count_groups(CDevice *, int)
    void device_join(CDevice *, int64_t)
    bint device_is_capturing(CDevice *, uintptr_t)
    const char *device_copy(CDevice *, uintptr_t, uintptr_t, int64_t, uintptr_t)
    const char *task_start_after(Task *, uintptr_t)
    const char *task_order_before(Task *, uintptr_t)
    void task_follow(Task *, Op *, int64_t)
    void task_init(Task *, CDevice *, CEngine *)
    void task_clear(Task *)
    void task_pair(Task *, Task *)
    void task_end_with_start_of(Task *, Task *)
    void task_use_communicator_of(Task *, const Task *)
    int task_communicator(const Task *)
    bint task_is_spoilt(const Task *)
    bint task_is_launched(const Task *)
    bint task_is_held(const Task *)
    bint task_is_behind(const Task *)
    uint64_t task_propose_connection(Task *)
    bint engine_knows_kind(CEngine *, Context *, uint64_t)
    void engine_introduce(CEngine *, Context *, int, const char *, const int *, int, Task *,
                          uint64_t)
    void engine_break(CEngine *, Context *, int, Outcome, int, const char *)
    Outcome engine_breakage(CEngine *, Context *, int, int *)
    char *engine_fault_of(CEngine *, Context *, int)

cdef extern from "queue_link.h" nogil:
    ctypedef struct QueueLink:
        pass
    ctypedef struct RawHeader:
        pass
    ctypedef struct QueuedFrame:
        int peer
        bint lost
        size_t bytes
        RawHeader header
    QueueLink *queue_link_new(int, size_t, size_t, Mailbox *)
    void queue_link_free(QueueLink *)
    Link *queue_link_base(QueueLink *)
    QueuedFrame *queue_link_take(QueueLink *)
    bint queue_link_has_outgoing(QueueLink *)
    bint queue_link_was_full(QueueLink *)
    void queue_link_sent(QueueLink *, QueuedFrame *)
    void queue_link_deliver(QueueLink *, QueuedFrame *)
    QueuedFrame *queued_frame_new(size_t)
    void queued_frame_free(QueuedFrame *)

cdef extern from "float_mode.h":
    ctypedef uint64_t FloatMode
    const FloatMode DEFAULT_MODE
    FloatMode float_mode()
    void set_float_mode(FloatMode)

cdef extern from "claims.h":
    ctypedef struct TreeNode:
        pass
    ctypedef struct Claim:
        Extent extent
        bint writes
        void *owner
        void *array
        Claim *next_of_owner
    void claims_insert(TreeNode **, Claim *, const Extent *)
    void claims_remove(TreeNode **, Claim *)
    void claims_search(TreeNode *, const Claim *, void (*)(Claim *, void *) noexcept, void *)
