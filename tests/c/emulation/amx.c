/* AMX's tile registers, and the rule by which Linux grants them. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "immintrin.h"
#include "runtime/cpu.h"

enum { TILES = 8, MAX_LINES = 16, MAX_BYTES = 64 };

static _Atomic bool granted;
static _Thread_local struct {
    uint8_t palette, start_line, reserved[14];
    uint16_t bytes[16];
    uint8_t lines[16];
} config;
static _Thread_local __m512 tiles[TILES][MAX_LINES];

bool ba_cpu_request_amx(void) {
    stack_t stack;
    sigaltstack(NULL, &stack);
    granted = stack.ss_flags & SS_DISABLE || stack.ss_size > sizeof tiles + sizeof config + 3000;
    return granted;
}

static void require(bool rule, const char *fault) {
    if (rule) return;
    (void)fprintf(stderr, "AMX fault: %s\n", fault);
    abort();
}

static void use(int tile) {
    require(granted, "the process has no permission");
    require(config.palette == 1 && tile < TILES && config.lines[tile],
            "the tile is not configured");
}

void _tile_loadconfig(const void *given) {
    memcpy(&config, given, sizeof config);
    memset(tiles, 0, sizeof tiles);
    require(config.palette == 1, "unknown palette");
    LANES(14) require(!config.reserved[i], "a reserved byte is set");
    LANES(16)
    require(config.bytes[i] <= (i < TILES ? MAX_BYTES : 0) && config.lines[i] <= MAX_LINES &&
                !config.bytes[i] == !config.lines[i],
            "a tile has a bad size");
}

void _tile_storeconfig(void *to) { memcpy(to, &config, sizeof config); }

void _tile_release(void) { memset(&config, 0, sizeof config); }

void _tile_zero(int tile) {
    use(tile);
    memset(tiles[tile], 0, sizeof tiles[tile]);
}

void _tile_loadd(int tile, const void *base, long stride) {
    _tile_zero(tile);
    LANES(config.lines[tile])
    memcpy(&tiles[tile][i], (const char *)base + i * stride, config.bytes[tile]);
}

void _tile_stored(int tile, void *base, long stride) {
    use(tile);
    LANES(config.lines[tile])
    memcpy((char *)base + i * stride, &tiles[tile][i], config.bytes[tile]);
}

/* A product of two bf16 numbers is exact in f32, and the kernels run with subnormals flushed. */
void _tile_dpbf16ps(int c, int a, int b) {
    use(c);
    use(a);
    use(b);
    require(c != a && c != b && a != b, "a tile is used twice");
    require(config.lines[c] == config.lines[a] && config.bytes[c] == config.bytes[b] &&
                config.bytes[a] == 4 * config.lines[b],
            "the shapes do not match");
    for (int m = 0; m < config.lines[c]; m++) {
        float even[16] = {0}, odd[16] = {0};
        for (ptrdiff_t k = 0; k < config.lines[b]; k++) {
            const uint16_t *pair = tiles[a][m].h + 2 * k;
            LANES(16) even[i] += ba_from_bf16(pair[0]) * EVEN(tiles[b][k]);
            LANES(16) odd[i] += ba_from_bf16(pair[1]) * ODD(tiles[b][k]);
        }
        LANES(config.bytes[c] / 4) tiles[c][m].f[i] += even[i] + odd[i];
    }
}
