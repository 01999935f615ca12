/* Every AMX kernel uses all eight tile registers (TMMs) at their full size: 16 lines of 64 bytes.
 */
#ifndef BA_CPU_TILES_AMX_H
#define BA_CPU_TILES_AMX_H

#include "cpu/kernels/kernel.h"
#include "cpu/kernels/simd/vec.h"

/* A host such as ggml configures the registers once for each thread, so its configuration is saved.
 */
static void with_isa(configure_tiles)(ba_host_state *host) {
    /* Static, because GCC tells its optimiser that the instruction reads only 8 of these bytes. */
    static const struct {
        uint8_t palette, start_line, reserved[14];
        uint16_t line_bytes[16];
        uint8_t lines[16];
    } config = {1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_storeconfig(host->bytes);
    __asm__ volatile("" : : "r"(host) : "memory"); /* GCC takes the store for 8 bytes too */
    _tile_loadconfig(&config);
}

static void with_isa(release_tiles)(const ba_host_state *host) {
    const bool was_configured = host->bytes[0] != 0; /* the palette */
    if (was_configured)
        _tile_loadconfig(host->bytes);
    else
        _tile_release();
}

#endif
