/* Making and unmaking an engine. */
#include "internal.h"
#include "queue_link.h"

static bool is_costly_to_ask(const Engine *engine, const Link *link)
{
    return link->needs_polling || (engine->network && link == engine->network->link);
}

static void add_link(Engine *engine, Link *link)
{
    for (int i = 0; i < engine->link_count; i++)
        if (engine->links[i] == link)
            return;
    if (engine->link_count == MAX_LINKS) { /* no routing gives more than three */
        fputs("aiocoll: too many links\n", stderr);
        abort();
    }
    int place = engine->link_count++;
    if (link->needs_polling)
        engine->polled = link;
    for (; place > 0 && is_costly_to_ask(engine, engine->links[place - 1]); place--)
        engine->links[place] = engine->links[place - 1];
    engine->links[place] = link;
}

Engine *engine_new(const Settings *settings, Link *const *routes, Network *network,
                   Mailbox *service)
{
    Engine *engine = allocate_zeroed(sizeof *engine);
    int size = settings->size;
    pthread_mutex_init(&engine->mutex, NULL);
    engine->settings = *settings;
    engine->service = service;
    engine->next_deadline = NEVER;
    if ((engine->network = network)) {
        network->place = frame_place;
        network->engine = engine;
    }
    engine->loopback = queue_link_new(size, settings->chunk_bytes, settings->chunk_bytes, NULL);
    engine->peers = allocate_zeroed(size * sizeof(Peer));
    for (int rank = 0; rank < size; rank++) {
        Peer *peer = &engine->peers[rank];
        peer->link = rank == settings->rank ? queue_link_base(engine->loopback) : routes[rank];
        peer->network = network && network->link == peer->link ? network : NULL;
        peer->window = larger(2, peer->link->window_bytes / settings->chunk_bytes);
        peer->process = settings->processes[rank];
        peer->credit = settings->credit_bytes;
        list_init(&peer->outbox);
        list_init(&peer->blocked);
        list_init(&peer->borrowed);
        list_init(&peer->in_congested);
        add_link(engine, peer->link);
    }

    Table *tables[] = {&engine->contexts, &engine->entries, &engine->sends, &engine->arrivals};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        table_init(tables[i]);
    List *lists[] = {&engine->all_contexts, &engine->ready,    &engine->congested, &engine->closing,
                     &engine->notices,      &engine->failures, &engine->stirred};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        list_init(lists[i]);
    for (int i = 0; i < 2; i++)
        engine->scratch[i] =
            must_have(allocate_payload(larger(settings->chunk_bytes, settings->inline_bytes)));
    engine->inputs = allocate(size * sizeof(char *));
    engine->inputs_partial = allocate(size * sizeof(bool));
    return engine;
}

void engine_stop(Engine *engine)
{
    progress_stop(engine);
    engine_lock(engine);
    for (int rank = 0; rank < engine->settings.size; rank++)
        frames_forget_peer(engine, rank);
    engine->link_count = 0;
    engine->polled = NULL;
    if (engine->network)
        engine->network->place = NULL;
    engine->network = NULL;
    contexts_advance_closing(engine);
    engine_unlock(engine);
}

void engine_free(Engine *engine)
{
    engine_stop(engine);
    contexts_free(engine);
    received_free_all(engine, &engine->notices);
    queue_link_free(engine->loopback);
    free(engine->contexts.buckets);
    free(engine->entries.buckets);
    free(engine->sends.buckets);
    free(engine->arrivals.buckets);
    free(engine->spare_entry);
    free(engine->spare_frame);
    free(engine->spare_message);
    free(engine->scratch[0]);
    free(engine->scratch[1]);
    free(engine->inputs);
    free(engine->inputs_partial);
    free(engine->peers);
    pthread_mutex_destroy(&engine->mutex);
    free(engine);
}

bool engine_is_lost(Engine *engine, int peer)
{
    engine_lock(engine);
    bool lost = engine->peers[peer].lost;
    engine_unlock(engine);
    return lost;
}
