/* Checks of key_blocks and block_size: one half for shapes, and one for contents. */
#ifndef BA_API_CHECKS_KEY_BLOCKS_H
#define BA_API_CHECKS_KEY_BLOCKS_H

#include "api/checks/tensor.h"
#include "core/problem.h"

/* For a problem that has its sizes. */
bandattn_status ba_size_key_blocks(const bandattn_args *a, ba_problem *p, bandattn_error *error);

/* For a problem that has its band. It reads only the lists of real queries. */
bandattn_status ba_check_key_blocks(const bandattn_args *a, ba_problem *p, bandattn_error *error);

#endif
