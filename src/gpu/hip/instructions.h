/* The CDNA instructions under the tile layer, one function each. */
#ifndef BA_GPU_INSTRUCTIONS_H
#define BA_GPU_INSTRUCTIONS_H

#include <hip/hip_runtime.h>

#include "gpu/dialect.h"

#if defined(__HIP_DEVICE_COMPILE__) && \
    !(defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__))
#error "bandattn's HIP kernels are for AMD Instinct: gfx90a, gfx942 or gfx950"
#endif

#define GPU_ARGUMENT(type) const type

namespace ba {

#ifdef __gfx90a__
constexpr bool FLUSHES_SUBNORMALS = true;
#else
constexpr bool FLUSHES_SUBNORMALS = false;
#endif

template <class Element, int COUNT> using vector = Element __attribute__((ext_vector_type(COUNT)));

/* Tells the compiler that all lanes hold the same number, so that it branches on a scalar. */
GPU_FN int uniform(int x) { return __builtin_amdgcn_readfirstlane(x); }

/* Hides where a number comes from. Else the compiler computes all that follows from it before the
 * loop, for rare paths too, and holds that in hundreds of registers. */
template <class Word> GPU_FN Word afresh(Word x) {
    asm volatile("" : "+v"(x));
    return x;
}

/* The kernel's argument where the launch put it. Clang 15 would copy it to scratch to index it. */
template <class Argument> GPU_FN const Argument &in_place(const Argument & /*copy*/) {
    return *(const Argument *)__builtin_amdgcn_kernarg_segment_ptr();
}

GPU_FN void warp_barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

GPU_FN uint32_t shuffle_xor(uint32_t x, int lanes) {
    return (uint32_t)__builtin_amdgcn_ds_bpermute((thread_index() % 64 ^ lanes) * 4, (int)x);
}

/* Taking the operands as whole vectors keeps each in adjacent registers from turn to turn. */
template <int32_t T> GPU_FN void mfma_16x16x16(float *d, const uint32_t *a, const uint32_t *b) {
    using halves = const vector<_Float16, 4>;
    using shorts = const vector<short, 4>;
    auto &c = *(vector<float, 4> *)d;
    if constexpr (T == BANDATTN_F16)
        c = __builtin_amdgcn_mfma_f32_16x16x16f16(*(halves *)a, *(halves *)b, c, 0, 0, 0);
    else
        c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(*(shorts *)a, *(shorts *)b, c, 0, 0, 0);
}

/* Byte n of the result is the byte of high:low that byte n of `choice` numbers. */
GPU_FN uint32_t permute(uint32_t high, uint32_t low, uint32_t choice) {
    return __builtin_amdgcn_perm(high, low, choice);
}

/* A load through a plain pointer might be from LDS, so every wait for LDS would wait for it too. */
GPU_FN chunk load_global(const char *from) {
    using global = const __attribute__((address_space(1))) vector<uint32_t, 4>;
    const vector<uint32_t, 4> x = *(global *)(uintptr_t)from;
    return {{x[0], x[1], x[2], x[3]}};
}

GPU_FN float from_f16(uint16_t h) { return __builtin_bit_cast(_Float16, h); }
GPU_FN uint16_t to_f16(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }

/* CDNA's own conversion of a pair rounds toward zero. */
template <int32_t T> GPU_FN uint32_t round_pair(float low, float high) {
    if constexpr (T == BANDATTN_F16)
        return (uint32_t)to_f16(high) << 16 | to_f16(low);
    else
        return (uint32_t)ba_to_bf16(high) << 16 | ba_to_bf16(low);
}

/* A bare v_exp_f32. Before clang 17, that is what exp2f becomes. */
GPU_FN float fast_exp2(float x) {
#if __has_builtin(__builtin_amdgcn_exp2f)
    return __builtin_amdgcn_exp2f(x);
#else
    return __builtin_exp2f(x);
#endif
}

} // namespace ba

#endif
