/* What a header from the network must satisfy before it sizes or indexes anything.

   Its sender knows the secret, so this guards against another version or a damaged stream. A peer
   that fails a check counts as lost. */
#include "internal.h"

/* Fragments carry inline payloads, tracebacks and notices, all of which are far shorter. */
#define LONGEST_ASSEMBLY (INT64_C(64) << 20)

static bool names_a_member(const Engine *engine, const Header *header)
{
    const Context *context = (const Context *)table_find(&engine->contexts, 0, header->context);
    int size = context && context->size ? context->size : engine->settings.size;
    int32_t member = header->aux;
    bool is_needed = header->channel == OUTCOME_PEER_GONE;
    return header->channel <= OUTCOME_AT_LIMIT && member < size
           && member >= (is_needed ? 0 : ANY_RANK);
}

static bool comes_from_a_member(const Engine *engine, int peer, const Header *header)
{
    const Context *context = (const Context *)table_find(&engine->contexts, 0, header->context);
    return !context || !context->member_of || context->member_of[peer] >= 0;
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
    bool is_for_messages = (header->key & (NAMED_KEY | TAG_KEY)) == TAG_KEY;
    switch ((FrameKind)header->kind) {
    case FRAME_FRAGMENT:
        return header->digest <= (uint64_t)LONGEST_ASSEMBLY && bytes <= (int64_t)header->digest;
    case FRAME_HANDSHAKE:
        return !is_for_messages && comes_from_a_member(engine, rank, header)
               && (!(header->flags & HANDSHAKE_ABANDONED) || names_a_member(engine, header));
    case FRAME_FAIL:
        return !is_for_messages && comes_from_a_member(engine, rank, header)
               && names_a_member(engine, header);
    case FRAME_CHUNK: /* only neighbours lend their memory */
        return !is_for_messages && !header->flags && bytes <= engine->settings.chunk_bytes;
    case FRAME_ACK:
    case FRAME_ORDER: return !is_for_messages;
    case FRAME_RTS:
        return is_for_messages && comes_from_a_member(engine, rank, header)
               && (int64_t)header->clock >= 0
               && (!(header->flags & MESSAGE_EAGER) || (int64_t)header->clock == bytes);
    case FRAME_RETRACT: return header->channel <= OUTCOME_AT_LIMIT;
    case FRAME_LEAVING:
    case FRAME_GOODBYE: return header->channel > PRESENT && header->channel < LOST;
    case FRAME_BREAK: return names_a_member(engine, header);
    case FRAME_CTS:
    case FRAME_GO:
    case FRAME_PIECE:
    case FRAME_CREDIT:
    case FRAME_NOTICE: return true;
    }
    return false;
}
