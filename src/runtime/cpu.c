#include "runtime/cpu.h"

#if defined(__x86_64__)

#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define BIT(n) (1U << (n))

static bool has(unsigned word, unsigned bits) { return (word & bits) == bits; }

typedef struct leaf {
    unsigned eax, ebx, ecx, edx;
} leaf;

/* A leaf that the CPU lacks is all zeros. */
static leaf cpuid(unsigned number, unsigned subleaf) {
    leaf l = {0};
    __get_cpuid_count(number, subleaf, &l.eax, &l.ebx, &l.ecx, &l.edx);
    return l;
}

ba_features ba_cpu_detect(void) {
    const unsigned fma_osxsave_avx_f16c = BIT(12) | BIT(27) | BIT(28) | BIT(29);
    const unsigned avx512_f_dq_bw_vl = BIT(16) | BIT(17) | BIT(30) | BIT(31);
    const unsigned amx_bf16_tile = BIT(22) | BIT(24);
    /* The registers that the operating system saves, in XCR0. */
    const unsigned ymm = BIT(1) | BIT(2), zmm = BIT(5) | BIT(6) | BIT(7), tmm = BIT(17) | BIT(18);

    if (!has(cpuid(1, 0).ecx, fma_osxsave_avx_f16c)) return 0;
    unsigned saved, unused;
    __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    const leaf extended = cpuid(7, 0);
    ba_features found = 0;
    if (has(saved, ymm) && has(extended.ebx, BIT(5))) found |= BA_CPU_AVX2;
    if (has(saved, zmm) && has(extended.ebx, avx512_f_dq_bw_vl)) found |= BA_CPU_AVX512;
    if (has(cpuid(7, 1).eax, BIT(5))) found |= BA_CPU_AVX512_BF16;
    if (has(cpuid(7, 1).eax, BIT(4))) found |= BA_CPU_AVX_VNNI;
    if (has(extended.ecx, BIT(11))) found |= BA_CPU_AVX512_VNNI;
    if (cpuid(0, 0).ebx == signature_AMD_ebx) found |= BA_CPU_FAST_DPBF16;
    /* The families 0x15 to 0x18 are AMD's from Bulldozer to Zen 2, and Hygon's. */
    const unsigned version = cpuid(1, 0).eax,
                   family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
    if (family < 0x15 || family >= 0x19) found |= BA_CPU_FAST_MADDWD;
    if (has(saved, tmm) && has(extended.edx, amx_bf16_tile)) found |= BA_CPU_AMX_BF16;
    return found;
}

#elif defined(__aarch64__) && defined(__linux__)

#include <asm/hwcap.h>
#include <sys/auxv.h>

ba_features ba_cpu_detect(void) {
    return BA_CPU_NEON | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? BA_CPU_NEON_DOT : 0) |
           (getauxval(AT_HWCAP2) & HWCAP2_BF16 ? BA_CPU_NEON_BF16 : 0);
}

#elif defined(__aarch64__) && defined(__APPLE__)

#include <sys/sysctl.h>

static bool has_feature(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}

ba_features ba_cpu_detect(void) {
    ba_features found = 0;
    if (has_feature("hw.optional.neon") || has_feature("hw.optional.AdvSIMD")) found |= BA_CPU_NEON;
    if (has_feature("hw.optional.arm.FEAT_DotProd")) found |= BA_CPU_NEON_DOT;
    if (has_feature("hw.optional.arm.FEAT_BF16")) found |= BA_CPU_NEON_BF16;
    return found;
}

#else

ba_features ba_cpu_detect(void) { return 0; }

#endif

/* Without the grant, the first tile instruction raises SIGILL. Linux refuses it if any thread has
 * an alternate signal stack too small for the tiles. */
bool ba_cpu_request_amx(void) {
#if defined(__x86_64__) && defined(__linux__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}
