/* The same problem in another form: packed, paged or in a ring. */
#ifndef TEST_FORMS_H
#define TEST_FORMS_H

#include "support/calls.h"

/* Each takes a dense call whose unused slots hold NaN, and gives one with outputs of its own. */

/* Some sequences get padding, and some tokens may follow the last. */
call with_packed_queries(const call *c);
call with_packed_keys(const call *c);

/* A shuffled pool with spare pages. Pages that hold only NaN are -1 in the table. */
call with_pages(const call *c, int64_t page_size);

/* The smallest ring that holds every key in use, plus `spare` slots. */
call with_ring(const call *c, int64_t spare);

/* A random one of those forms, or a combination. */
call generate_form(const call *dense);

/* Whether each real row has the same bits as in `dense`, and every other sees no key. */
bool same_rows(const call *dense, const call *other);

/* The first entry of the first axis. */
bandattn_tensor without_batch(bandattn_tensor t);

/* `count` tokens of sequence b in a dense tensor, or from `begin` on in a packed one. */
bandattn_tensor tokens_of(const bandattn_tensor *t, int64_t b, int64_t begin, int64_t count);

#endif
