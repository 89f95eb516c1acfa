/* What a header from the network must satisfy before it sizes or indexes anything.

   Its sender knows the secret, so this guards against another version or a damaged stream. A peer
   that fails a check counts as lost. */
#include "device.h"
#include "message.h"

/* Fragments carry inline payloads, tracebacks and notices, all of which are far shorter. */
#define LONGEST_ASSEMBLY (INT64_C(64) << 20)
#define LONGEST_MESSAGE (UINT64_C(1) << 56)

static bool names_a_member(const Engine *engine, const Header *header)
{
    const Context *context = (const Context *)table_find(&engine->contexts, 0, header->context);
    int size = context && context->size ? context->size : engine->settings.size;
    int32_t member = header->aux;
    bool is_needed = header->channel == OUTCOME_PEER_GONE;
    return header->channel <= OUTCOME_AT_LIMIT && member < size
           && member >= (is_needed ? 0 : ANY_RANK);
}

static bool names_a_failure(const Engine *engine, const Header *header)
{
    return header->channel != OUTCOME_SUCCESS && header->channel != OUTCOME_WITHDRAWN
           && names_a_member(engine, header);
}

static bool comes_from_a_member(const Engine *engine, int peer, const Header *header)
{
    const Context *context = (const Context *)table_find(&engine->contexts, 0, header->context);
    return !context || !context->member_of || context->member_of[peer] >= 0;
}

static inline const Message *arrival(const Engine *engine, int peer, const Header *header)
{
    return (const Message *)table_find(&engine->arrivals, peer, header->aux);
}

static bool is_sound_rts(const Engine *engine, int peer, const Header *header, int64_t bytes)
{
    if (header->flags & MESSAGE_EAGER)
        return !(header->flags & MESSAGE_OFFLOADED) && header->clock <= (uint64_t)bytes;
    return header->clock < LONGEST_MESSAGE && !arrival(engine, peer, header);
}

static bool is_sound_piece(const Message *message, int64_t bytes)
{
    return !message
           || (message->accepted && !message->is_offloaded
               && bytes <= message->bytes - message->received);
}

static bool is_sound_cts(const Engine *engine, int peer, const Header *header)
{
    const TableNode *node = table_find(&engine->sends, 0, header->aux);
    const Op *op = node ? CONTAINER(node, Op, send.by_id) : NULL;
    return header->channel <= PAIRS + engine->settings.size
           && (!op || op->context->members[op->peer] == peer);
}

bool is_well_formed(const Engine *engine, int rank, const Header *header, int64_t bytes)
{
    const Peer *peer = &engine->peers[rank];
    if (peer->assembly) {
        bytes += peer->assembled;
        bool is_last = header->kind != FRAME_FRAGMENT;
        if (is_last ? bytes != peer->assembly_bytes : bytes > peer->assembly_bytes)
            return false;
    }
    bool has_tag = (header->key & (NAMED_KEY | TAG_KEY)) == TAG_KEY;
    bool is_for_messages = has_tag || header->key == ANY_TAG_KEY;
    switch ((FrameKind)header->kind) {
    case FRAME_FRAGMENT:
        return header->digest <= (uint64_t)LONGEST_ASSEMBLY && bytes <= (int64_t)header->digest;
    case FRAME_HANDSHAKE:
        return !is_for_messages && comes_from_a_member(engine, rank, header)
               && (!(header->flags & HANDSHAKE_ABANDONED) || names_a_failure(engine, header));
    case FRAME_FAIL:
        return !is_for_messages && comes_from_a_member(engine, rank, header)
               && names_a_failure(engine, header);
    case FRAME_CHUNK: /* only neighbours lend their memory */
        return !is_for_messages && !header->flags && bytes <= engine->settings.chunk_bytes;
    case FRAME_ACK:
    case FRAME_ORDER: return !is_for_messages;
    case FRAME_RTS:
        return has_tag && comes_from_a_member(engine, rank, header)
               && is_sound_rts(engine, rank, header, bytes);
    case FRAME_RETRACT: return header->channel <= OUTCOME_AT_LIMIT;
    case FRAME_LEAVING:
    case FRAME_GOODBYE: return header->channel > PRESENT && header->channel < LOST;
    case FRAME_BREAK:
        return names_a_member(engine, header) && (!bytes || (int32_t)header->aux >= 0)
               && (header->digest <= PAIRS || (int)header->digest == NO_COMMUNICATOR);
    case FRAME_CTS: return is_sound_cts(engine, rank, header);
    case FRAME_GO: return !arrival(engine, rank, header) || arrival(engine, rank, header)->fetcher;
    case FRAME_PIECE: return is_sound_piece(arrival(engine, rank, header), bytes);
    case FRAME_CREDIT: return header->digest <= (uint64_t)engine->settings.credit_bytes;
    case FRAME_NOTICE: return true;
    }
    return false;
}

bool check_length(Engine *engine, const ReceivedFrame *frame, int64_t bytes)
{
    const Peer *peer = &engine->peers[frame->peer];
    if (frame->bytes != bytes && peer->network && !peer->lost)
        peer->network->drop(peer->link, frame->peer);
    return frame->bytes == bytes || !peer->network;
}
