/* Finds the calls for which the library's result may not be the runtime's.
 *
 * The two agree on ordinary numbers. But the runtime multiplies hidden keys by zero where the
 * library skips them, and each operator has its own answer for a row that is wholly masked. */
#ifndef PLUGIN_DOUBTS_H
#define PLUGIN_DOUBTS_H

#include "common/run.h"

/* With a scale up to this size, queries and keys that raise no doubt give scores under 2^74. */
#define LARGEST_SCALE 0x1p16

/* In f32, such a score plus this number or a lower one is that number. */
#define SWAMPS_SCORES (-1e30f)

/* Which rows of an operator are as the library defines them. */
typedef struct row_rules {
    bool empty_is_zero;     /* a row that sees no key gives zeros */
    float lowest_lse;       /* a row that is masked down to here is still a softmax */
    bool has_several_masks; /* which the runtime adds in another order */
} row_rules;

/* Looks for extreme numbers in keys and values that some query does not see. Those that no query
 * sees by its position are unused, and not read. The call has passed the library's checks. */
OrtStatus *doubt_hidden_keys(node_run *run, const bandattn_args *args);

/* The same for a call whose mask is not at hand, and may hide any key. */
OrtStatus *doubt_keys_in_use(node_run *run, const bandattn_args *args);

/* Looks for extreme numbers in queries or keys. */
OrtStatus *doubt_operand(node_run *run, const bandattn_tensor *x);

/* Runs the call, on the float64 reference if so told, and looks at its rows. A q_len must be I64.
 */
OrtStatus *attend_and_doubt(node_run *run, const bandattn_args *args, row_rules rules,
                            bool in_float64);

#endif
