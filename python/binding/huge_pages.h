#ifndef BINDING_HUGE_PAGES_H
#define BINDING_HUGE_PAGES_H

#include <stdint.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

/* An array this large is newly mapped memory, whose page faults show in a windowed prefill's time.
 * NumPy asks for huge pages by itself from this size on, and torch does not. */
#define HUGE_PAGE_THRESHOLD (4 << 20)

/* For an output that is still unwritten. It is only advice, so it cannot fail. */
static inline void ask_for_huge_pages(void *data, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    const int64_t huge = 2 << 20, skipped = -(intptr_t)data & (huge - 1);
    if (bytes >= HUGE_PAGE_THRESHOLD)
        (void)madvise((char *)data + skipped, (size_t)((bytes - skipped) / huge * huge),
                      MADV_HUGEPAGE);
#endif
}

#endif
