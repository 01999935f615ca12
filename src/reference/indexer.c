/* The indexer by the definition. */
#include <stdlib.h>

#include "reference/reference.h"
#include "reference/row.h"

typedef struct scored_key {
    double score;
    int64_t position;
} scored_key;

static int by_position(const void *a, const void *b) {
    const scored_key *x = a, *y = b;
    return (x->position > y->position) - (x->position < y->position);
}

/* The best comes first: NaN, then by score, and then the earlier key. */
static int by_rank(const void *a, const void *b) {
    const double x = ((const scored_key *)a)->score, y = ((const scored_key *)b)->score;
    if (!isnan(x) != !isnan(y)) return isnan(x) ? -1 : 1;
    return x > y ? -1 : x < y ? 1 : by_position(a, b);
}

static double score(const ba_indexer *p, const ba_query *row, int64_t j) {
    const int64_t b = row->seq->index, token = row->seq->q_first + row->i;
    double sum = ba_mask_bias(row, j), key[BA_MAX_DIM], query[BA_MAX_DIM];
    if (sum == -INFINITY) return sum;
    ba_read_key(row, j, key);
    for (int64_t h = row->h * p->group; h < (row->h + 1) * p->group; h++) {
        ba_read_row(&p->keys.q, b, token, h, p->keys.dim, query);
        double dot = 0;
        for (int d = 0; d < p->keys.dim; d++)
            dot += query[d] * key[d];
        sum += ba_load_real(ba_at(&p->weights, b, token, h, 0), p->weights.dtype) *
               (dot < 0 ? 0 : dot);
    }
    return sum;
}

/* `keys` has room for the sequence's slots. */
static void index_row(const ba_indexer *p, const ba_query *row, scored_key *keys) {
    const ba_sequence *seq = row->seq;
    const ba_view *scores = &p->keys.out;
    const int64_t token = seq->q_first + row->i;
    for (int64_t s = 0; s < p->score_keys; s++)
        ba_store_real(ba_at(scores, seq->index, row->h, token, s), scores->dtype,
                      score(p, row, seq->kv_origin + s));
    if (!p->top) return;

    int64_t count = 0;
    for (int64_t j = ba_oldest_key(&p->keys.cache, seq); j < seq->kv_len; j++) {
        keys[count] = (scored_key){score(p, row, j), j};
        count += keys[count].score != -INFINITY;
    }
    qsort(keys, (size_t)count, sizeof *keys, by_rank);
    count = ba_min(count, p->top);
    qsort(keys, (size_t)count, sizeof *keys, by_position);
    for (int64_t n = 0; n < p->top; n++)
        ba_store_index(ba_at(&p->key_blocks, seq->index, row->h, token, n), p->key_blocks.dtype,
                       n < count ? keys[n].position : -1);
}

bandattn_status ba_reference_indexer(const ba_indexer *p) {
    const ba_problem *problem = &p->keys;
    scored_key *keys = malloc(sizeof *keys * (size_t)(problem->cache.slots.size + 1));
    if (!keys) return BANDATTN_NO_MEMORY;
    bool stopped = false;
    for (int64_t b = 0; b < ba_sequence_count(problem); b++) {
        const ba_sequence seq = ba_sequence_at(problem, b);
        for (int64_t n = 0; n < seq.q_size * problem->heads && goes_on(problem, &stopped); n++) {
            const ba_query row = {problem, &seq, n / problem->heads, n % problem->heads, {0}};
            index_row(p, &row, keys);
        }
    }
    free(keys);
    return stopped ? BANDATTN_INTERRUPTED : BANDATTN_OK;
}
