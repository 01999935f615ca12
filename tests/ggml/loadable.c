/* What GGML_BACKEND_DL adds to a back end, with the score that it is compiled with. */
#include "ggml-cpu.h"

ggml_backend_reg_t ggml_backend_init(void) { return ggml_backend_cpu_reg(); }

#ifdef SCORE
int ggml_backend_score(void) { return SCORE; }
#endif
