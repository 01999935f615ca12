#include "support/tensors.h"

#include <stdlib.h>

#include "support/check.h"
#include "support/pages.h"

enum { POISON = 0xff };

/* Room for offsets past 32 bits. A GPU may be shared, and may back all that is asked of it. */
#define MOST_ON_GPU ((size_t)6 << 30)

typedef struct mapping {
    char *pages; /* after the first guard page */
    char *start; /* the same, unless a GPU needs other memory */
    size_t bytes;
} mapping;

static mapping mappings[4096];
static int mapping_count;

/* Mapping pages and faulting them in would take a sixth of the tests' time, so small mappings are
 * reused: those of each size form a list, linked through their first bytes. */
enum { MOST_SPARE_PAGES = 256 };
static char *spare[MOST_SPARE_PAGES + 1];

static char **spare_list(size_t bytes) {
    return bytes && bytes <= MOST_SPARE_PAGES * page_size() ? &spare[bytes / page_size()] : NULL;
}

static char *new_pages(size_t bytes) {
    char *all = reserve_pages(bytes + 2 * page_size());
    if (!all || (bytes && !allow_access(all + page_size(), bytes))) abort();
    return all + page_size();
}

static const mapping *new_mapping(size_t bytes, bool zeroed) {
    bytes = (bytes + page_size() - 1) / page_size() * page_size();
    size_t total = bytes;
    for (int n = 0; test_on_gpu && n < mapping_count; n++)
        total += mappings[n].bytes;
    CHECK(!test_on_gpu || total <= MOST_ON_GPU, "a test takes %zu MiB of the GPU", total >> 20);
    if (mapping_count == COUNT(mappings)) abort();
    char **list = zeroed ? NULL : spare_list(bytes), *pages = list ? *list : NULL;
    if (pages)
        memcpy(list, pages, sizeof *list);
    else
        pages = new_pages(bytes);
    char *start = share_with_device && bytes ? share_with_device(pages, bytes) : pages;
    mappings[mapping_count] = (mapping){pages, start, bytes};
    return &mappings[mapping_count++];
}

void *new_sparse(size_t bytes) { return new_mapping(bytes, true)->start; }

void free_tensors(void) {
    for (; mapping_count; mapping_count--) {
        const mapping *m = &mappings[mapping_count - 1];
        if (stop_sharing && m->bytes) stop_sharing(m->start);
        char **list = spare_list(m->bytes);
        if (list) {
            memcpy(m->pages, list, sizeof *list);
            *list = m->pages;
        } else {
            release_pages(m->pages - page_size(), m->bytes + 2 * page_size());
        }
    }
}

bandattn_tensor new_tensor(int32_t dtype, layout how, int rank, const int64_t *shape) {
    bandattn_tensor t = bandattn_tensor_of(NULL, dtype, rank, shape);
    int64_t stride = how == SPACED ? 2 : 1, last = 0;
    for (int n = rank - 1; n >= 0; n--) {
        const int axis = how == SWAPPED && rank > 2 && (n == 1 || n == 2) ? 3 - n : n;
        t.stride[axis] = how == BACKWARDS ? -stride : stride;
        last += stride * ba_max(shape[axis] - 1, 0);
        stride = stride * ba_max(shape[axis], 1) + (how == GAPPED && n == rank - 1 ? 3 : 0);
    }
    const size_t size = (size_t)ba_dtype_size(dtype);
    const size_t bytes = count_of(&t) ? (size_t)(last + 1) * size : 0;
    const mapping *m = new_mapping(bytes, false);
    memset(m->start, POISON, m->bytes);
    char *start = m->start + (how == AT_START ? 0 : m->bytes - bytes);
    t.data = how == BACKWARDS && bytes ? start + bytes - size : start;
    return t;
}

bandattn_tensor new_list(int32_t dtype, int count, const double *values) {
    const bandattn_tensor t = TENSOR(dtype, PLAIN, count);
    for (int n = 0; n < count; n++)
        put(&t, n, values[n]);
    return t;
}

int64_t count_of(const bandattn_tensor *t) {
    int64_t count = t->dtype != 0;
    for (int axis = 0; axis < t->rank; axis++)
        count *= t->shape[axis];
    return count;
}

void *address_of(const bandattn_tensor *t, int64_t n) {
    int64_t contiguous = 1, offset = 0;
    for (int axis = t->rank - 1; axis >= 0 && t->stride[axis] == contiguous; axis--)
        contiguous *= t->shape[axis];
    if (n >= 0 && n < contiguous) /* Most elements need no division. */
        offset = n;
    else
        for (int axis = t->rank - 1; axis >= 0; n /= t->shape[axis--])
            offset += n % t->shape[axis] * t->stride[axis];
    return (char *)t->data + offset * ba_dtype_size(t->dtype);
}

static inline double load(const void *p, int32_t dtype) {
    switch (dtype) {
    case BANDATTN_BOOL: return *(const uint8_t *)p;
    case BANDATTN_I32:
    case BANDATTN_I64: return (double)ba_load_index(p, dtype);
    default: return ba_load_real(p, dtype); /* NaN for an unknown type */
    }
}

static inline void store(void *p, int32_t dtype, double value) {
    switch (dtype) {
    case BANDATTN_BOOL: *(uint8_t *)p = (uint8_t)value; break;
    case BANDATTN_I32: *(int32_t *)p = (int32_t)value; break;
    case BANDATTN_I64: *(int64_t *)p = (int64_t)value; break;
    default: ba_store_real(p, dtype, value);
    }
}

double get(const bandattn_tensor *t, int64_t n) { return load(address_of(t, n), t->dtype); }
void put(const bandattn_tensor *t, int64_t n, double value) {
    store(address_of(t, n), t->dtype, value);
}

/* Visits elements from the last to the first. The divisions of address_of took a quarter of the
 * tests' time, and this makes them once a row. */
typedef struct walk {
    const bandattn_tensor *t;
    int64_t left, left_in_row;
    char *at;
    ptrdiff_t stride;
} walk;

static walk walk_over(const bandattn_tensor *t, int64_t count) {
    return (walk){t, count, 0, NULL,
                  t->rank ? t->stride[t->rank - 1] * ba_dtype_size(t->dtype) : 0};
}

static inline char *next(walk *w) {
    w->left--;
    if (w->left_in_row--) return w->at -= w->stride;
    w->left_in_row = w->t->rank ? w->left % w->t->shape[w->t->rank - 1] : 0;
    return w->at = address_of(w->t, w->left);
}

void fill(const bandattn_tensor *t, double value) {
    for (walk w = walk_over(t, count_of(t)); w.left;)
        store(next(&w), t->dtype, value);
}

void fill_normal(const bandattn_tensor *t, double deviation) {
    for (walk w = walk_over(t, count_of(t)); w.left;)
        store(next(&w), t->dtype, deviation * random_normal());
}

void copy_into(const bandattn_tensor *to, const bandattn_tensor *from) {
    for (walk w = walk_over(to, count_of(to)), r = walk_over(from, w.left); w.left;)
        store(next(&w), to->dtype, load(next(&r), from->dtype));
}

bandattn_tensor copy_of(const bandattn_tensor *t, int32_t dtype, layout how) {
    const bandattn_tensor copy = new_tensor(dtype, how, t->rank, t->shape);
    copy_into(&copy, t);
    return copy;
}

bandattn_tensor slice(bandattn_tensor t, int axis, int64_t begin, int64_t count) {
    t.data = (char *)t.data + begin * t.stride[axis] * ba_dtype_size(t.dtype);
    t.shape[axis] = count;
    return t;
}

bool same_bits(const bandattn_tensor *a, const bandattn_tensor *b) {
    if (a->dtype != b->dtype || count_of(a) != count_of(b)) return false;
    for (walk x = walk_over(a, count_of(a)), y = walk_over(b, x.left); x.left;)
        if (memcmp(next(&x), next(&y), (size_t)ba_dtype_size(a->dtype)) != 0) return false;
    return true;
}

static bool poison_remains(const bandattn_tensor *t, bool except_elements) {
    const mapping *m = mappings;
    while ((char *)t->data < m->start || (char *)t->data > m->start + m->bytes)
        m++;
    uint8_t *bytes = malloc(m->bytes + 1);
    memcpy(bytes, m->start, m->bytes);
    for (walk w = walk_over(t, except_elements ? count_of(t) : 0); w.left;)
        memset(bytes + (next(&w) - m->start), POISON, (size_t)ba_dtype_size(t->dtype));
    size_t at = 0;
    while (at < m->bytes && bytes[at] == POISON)
        at++;
    free(bytes);
    return at == m->bytes;
}

bool untouched(const bandattn_tensor *t) { return poison_remains(t, false); }
bool surroundings_untouched(const bandattn_tensor *t) { return poison_remains(t, true); }
