#ifndef BA_API_CHECKS_GRADIENTS_H
#define BA_API_CHECKS_GRADIENTS_H

#include "api/checks/args.h"
#include "core/gradients.h"

/* Refuses the forms that have no backward pass. It needs only ba_check_sizes before it. */
bandattn_status ba_check_differentiable(const ba_call *call, bandattn_error *error);

/* Checks the gradients of a call that has passed ba_check_contents. */
bandattn_status ba_check_gradients(const ba_call *call, const bandattn_gradients *given,
                                   ba_gradients *g, bandattn_error *error);

#endif
