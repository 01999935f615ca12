/* Built for the baseline, so that it can skip a test whose instructions the CPU lacks. */
#include "runtime/cpu.h"

int test_vec(void);

int main(void) { return (ba_cpu_detect() & (NEEDS)) == (NEEDS) ? test_vec() : SKIPPED; }
