/* From the arguments of the gated delta rule to one checked problem. */
#ifndef BA_API_CHECKS_DELTA_ARGS_H
#define BA_API_CHECKS_DELTA_ARGS_H

#include "api/error.h"
#include "core/delta_rule.h"

/* The reference also takes F64. */
bandattn_status ba_check_delta_rule(const bandattn_delta_rule_args *given, bool for_reference,
                                    ba_delta_rule *p, bandattn_error *error);

#endif
