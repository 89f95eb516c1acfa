/* Uneven collectives, whose parts have sizes that only their senders know. Objects are such parts.

   Each part has a label. A rank that brings its own output arrays also has the labels that it
   expects, and no rank writes until all have found that theirs fit.

   Inline, a rank's labels and parts travel as one bundle, and every rank checks all the others.
   Otherwise a plan exchanges slots, which hold a label and, if it is small, the part. The ranks
   then pool their verdicts, and the larger parts follow. See _plans/uneven.py. */
#include "run.h"

#define SLOT_ROOM 256

typedef struct {
    Label label;
    char part[SLOT_ROOM];
} Slot;

_Static_assert(sizeof(Slot) == SLOT_BYTES && offsetof(Slot, label.follows) == 0,
               "plans guard their steps with the first byte of a slot");

/* Followed by the labels that are sent, those that are expected, and the parts. */
typedef struct {
    uint32_t bytes;
    uint16_t sent_count, expected_count;
} Bundle;

_Static_assert(sizeof(Bundle) == BUNDLE_HEAD, "");

Uneven *uneven_new(Op *op, int sent_count, int received_count, int expected_count)
{
    op->view_count = FIRST_PART + sent_count + received_count + 1;
    size_t label_bytes = (sent_count + received_count + expected_count) * sizeof(Label);
    size_t bytes = sizeof(Uneven) + op->view_count * sizeof(View) + label_bytes;
    Uneven *uneven = op->uneven = allocate(bytes);
    explicit_bzero(uneven, bytes); /* calloc skips malloc's cache, and memset would become calloc */
    op->views = (View *)(uneven + 1);
    op->element = ELEMENT_UINT8; /* for the verdicts */
    op->reduction = REDUCE_BOR;
    uneven->sent_count = sent_count;
    uneven->received_count = received_count;
    uneven->expected_count = expected_count;
    uneven->parts = op->views + FIRST_PART;
    uneven->outputs = uneven->parts + sent_count;
    uneven->sent = (Label *)(op->views + op->view_count);
    uneven->expected = uneven->sent + sent_count;
    uneven->received = uneven->expected + expected_count;
    uneven->misfit = NO_MISFIT;
    return uneven;
}

static inline int64_t part_bytes(const Label *label) { return label->bytes + label->note_bytes; }

/* The first part that does not fit; or `count` if only their total does not; or NO_MISFIT. */
static int find_misfit(const Label *expected, const Label *found, int count)
{
    int64_t rows = 0, bytes = 0;
    for (int i = 0; i < count; i++) {
        bool fits = expected->is_total ? found[i].form == expected->form && found[i].rows != NO_ROWS
                                       : found[i].form == expected[i].form
                                             && found[i].rows == expected[i].rows
                                             && found[i].bytes == expected[i].bytes;
        if (!fits)
            return i;
        rows += found[i].rows;
        bytes += found[i].bytes;
    }
    bool adds_up = !expected->is_total || (rows == expected->rows && bytes == expected->bytes);
    return adds_up ? NO_MISFIT : count;
}

/* Gives each output the size of the part that it is to take. False if there is no memory. */
static bool size_outputs(Uneven *uneven)
{
    const View *whole = &uneven->outputs[uneven->received_count];
    int64_t offset = 0;
    for (int i = 0; i < uneven->received_count; i++) {
        View *output = &uneven->outputs[i];
        const Label *label = &uneven->received[i];
        if (output->unsized) {
            if (!view_allocate(output, part_bytes(label)))
                return false;
            continue;
        }
        if (uneven->expected->is_total)
            view_init_window(output, whole, offset, label->bytes);
        offset += label->bytes;
        if (label->note_bytes) { /* an array of the caller's own needs no description */
            View *note = view_append(output, allocate(label->note_bytes), label->note_bytes);
            note->unsized = true;
        }
    }
    return true;
}

/* ---- Inline ---- */

static inline Bundle bundle_at(const char *at)
{
    Bundle bundle;
    return *(Bundle *)memcpy(&bundle, at, sizeof bundle);
}

static inline Label label_in(const char *bundle, int index)
{
    Label label;
    return *(Label *)memcpy(&label, bundle + sizeof(Bundle) + index * sizeof label, sizeof label);
}

int64_t bundle_bytes(const Op *op, const char *bundle)
{
    if (bundle)
        return bundle_at(bundle).bytes;
    const Uneven *uneven = op->uneven;
    int64_t bytes = sizeof(Bundle) + (uneven->sent_count + uneven->expected_count) * sizeof(Label);
    for (int i = 0; i < uneven->sent_count; i++)
        bytes += uneven->parts[i].bytes;
    return bytes;
}

void bundle_write(const Op *op, char *to)
{
    const Uneven *uneven = op->uneven;
    Bundle bundle = {bundle_bytes(op, NULL), uneven->sent_count, uneven->expected_count};
    size_t label_bytes = (uneven->sent_count + uneven->expected_count) * sizeof(Label);
    to = mempcpy(mempcpy(to, &bundle, sizeof bundle), uneven->sent, label_bytes);
    for (int i = 0; i < uneven->sent_count; to += uneven->parts[i++].bytes)
        view_read(&uneven->parts[i], 0, uneven->parts[i].bytes, to);
}

/* Whether the parts that are meant for `member` fit what it expects. */
static bool member_fits(const Op *op, const char **bundles, int member)
{
    Bundle bundle = bundle_at(bundles[member]);
    if (!bundle.expected_count)
        return true;
    const Uneven *uneven = op->uneven;
    int count = uneven->source == ANY_RANK ? op->context->size : 1;
    Label *found = allocate((count + bundle.expected_count) * sizeof(Label));
    for (int i = 0; i < count; i++)
        found[i] = label_in(bundles[uneven->source == ANY_RANK ? i : uneven->source],
                            uneven->deals ? member : 0);
    for (int i = 0; i < bundle.expected_count; i++)
        found[count + i] = label_in(bundles[member], bundle.sent_count + i);
    int misfit = find_misfit(found + count, found, count);
    if (member == op->context->rank)
        op->uneven->misfit = misfit;
    free(found);
    return misfit == NO_MISFIT;
}

Outcome bundles_finish(Op *op, const char **bundles)
{
    Uneven *uneven = op->uneven;
    const char **sources = bundles + (uneven->source == ANY_RANK ? 0 : uneven->source);
    int own_part = uneven->deals ? op->context->rank : 0;
    for (int i = 0; i < uneven->received_count; i++)
        uneven->received[i] = label_in(sources[i], own_part);
    bool all_fit = true;
    if (op->collective.flags & HANDSHAKE_EXPECTS)
        for (int member = 0; member < op->context->size; member++)
            all_fit &= member_fits(op, bundles, member);
    if (!all_fit)
        return OUTCOME_MISMATCH;
    if (!size_outputs(uneven))
        return OUTCOME_NO_MEMORY;

    for (int i = 0; i < uneven->received_count; i++) {
        Bundle bundle = bundle_at(sources[i]);
        int label_count = bundle.sent_count + bundle.expected_count;
        int64_t offset = sizeof bundle + label_count * sizeof(Label);
        for (int earlier = 0; earlier < own_part; earlier++) {
            Label label = label_in(sources[i], earlier);
            offset += part_bytes(&label);
        }
        view_write(&uneven->outputs[i], 0, uneven->outputs[i].bytes, sources[i] + offset);
    }
    return OUTCOME_SUCCESS;
}

/* ---- By a plan ---- */

static void *own_view(View *view, int64_t bytes)
{
    view_init_dense(view, allocate_zeroed(bytes), bytes, 1);
    view->unsized = true;
    return view->data;
}

void slots_fill(Op *op)
{
    const Uneven *uneven = op->uneven;
    Slot *slots = own_view(&op->views[SLOTS_SENT], uneven->sent_count * sizeof(Slot));
    own_view(&op->views[SLOTS_RECEIVED], uneven->received_count * sizeof(Slot));
    bool *verdict = own_view(&op->views[VERDICT], 2);
    verdict[0] = op->collective.flags & HANDSHAKE_EXPECTS;
    for (int i = 0; i < uneven->sent_count; i++) {
        slots[i].label = uneven->sent[i];
        if (!(slots[i].label.follows = uneven->parts[i].bytes > SLOT_ROOM))
            view_read(&uneven->parts[i], 0, uneven->parts[i].bytes, slots[i].part);
    }
}

Outcome slots_act(Op *op, Action action)
{
    Uneven *uneven = op->uneven;
    const Slot *slots = (const Slot *)op->views[SLOTS_RECEIVED].data;
    char *has_misfit = op->views[VERDICT].data + 1;
    if (action == ACTION_CHECK_LABELS) {
        for (int i = 0; i < uneven->received_count; i++)
            uneven->received[i] = slots[i].label;
        if (uneven->expected_count)
            uneven->misfit =
                find_misfit(uneven->expected, uneven->received, uneven->received_count);
        *has_misfit = uneven->misfit != NO_MISFIT;
        return OUTCOME_SUCCESS;
    }
    if (*has_misfit)
        return OUTCOME_MISMATCH;
    if (!size_outputs(uneven))
        return OUTCOME_NO_MEMORY;
    for (int i = 0; i < uneven->received_count; i++)
        if (!slots[i].label.follows)
            view_write(&uneven->outputs[i], 0, uneven->outputs[i].bytes, slots[i].part);
    return OUTCOME_SUCCESS;
}
