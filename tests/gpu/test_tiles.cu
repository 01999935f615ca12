/* The tile layer's layouts: one warp computes (A B^T) C on numbers that every type holds exactly.
 */
#include "gpu/kernels/products.h"
#include "gpu/queue.h"

extern "C" {
#include "support/check.h"
#include "support/tensors.h"
}

using namespace ba;

constexpr int ROWS = 16, WIDTH = 128;

struct products {
    ba_view operands[3];
    float *out, *row_sums;
};

struct memory {
    chunk b[ROWS * WIDTH / 8], c[ROWS * WIDTH / 8];
    resident<1, WIDTH>::memory a;
};

template <int32_t T> GPU_KERNEL(THREADS) void multiply_twice(GPU_ARGUMENT(products) p) {
    memory &shared = *(memory *)shared_memory();
    const auto from = [&](int n) { return source{p.operands[n], BY_COPY, 0, WIDTH}; };
    const auto rows = [&](int n) {
        return
            [&p, n](int row) { return row < ROWS ? ba_at(&p.operands[n], 0, 0, row, 0) : nullptr; };
    };
    resident<1, WIDTH> a;
    filling<T, ROWS, WIDTH> b({shared.b}), c({shared.c});
    a.load<T>(shared.a, from(0), rows(0));
    b.start(from(1), rows(1));
    c.start(from(2), rows(2));
    b.finish();
    c.finish();
    barrier();
    if (warp_index()) return;
    sums first[1][1], second[1][WIDTH / 16] = {};
    dot_rows<T>(first, a, b.to, WIDTH);
    add_weighted<T>(second, first, c.to);
    UNROLL
    for (int slot = 0; slot < SLOTS; slot++) {
        float sum = 0;
        for_channels(second[0], slot, 0, WIDTH,
                     [&](float x, int, int e) { sum += p.out[row_of(slot) * WIDTH + e] = x; });
        p.row_sums[row_of(slot)] = row_sum(sum);
    }
}

template <int32_t T> static void check_layouts() {
    const int64_t shape[] = {ROWS, WIDTH};
    const bandattn_tensor out = new_tensor(BANDATTN_F32, PLAIN, 2, shape),
                          totals = new_tensor(BANDATTN_F32, PLAIN, 1, shape);
    bandattn_tensor x[3];
    products p = {{}, (float *)out.data, (float *)totals.data};
    for (int n = 0; n < 3; n++) {
        x[n] = new_tensor(T, PLAIN, 2, shape);
        p.operands[n] = ba_view_of(&x[n], 4);
        for (int at = 0; at < ROWS * WIDTH; at++)
            put(&x[n], at, (double)random_int(-1, 1));
    }
    const ba_device device = {DEVICE, 0, nullptr};
    queue launches(&device, nullptr);
    launches.launch(multiply_twice<T>, 1, THREADS, sizeof(memory), p);
    CHECK(!launches.finish(), "the launch failed");

    for (int row = 0; row < ROWS; row++) {
        double total = 0;
        for (int column = 0; column < WIDTH; column++) {
            double wanted = 0;
            for (int n = 0; n < ROWS * WIDTH; n++)
                wanted += get(&x[0], row * WIDTH + n % WIDTH) * get(&x[1], n) *
                          get(&x[2], n / WIDTH * WIDTH + column);
            CHECK(get(&out, row * WIDTH + column) == wanted, "(%d, %d) is wrong", row, column);
            total += wanted;
        }
        CHECK(get(&totals, row) == total, "the sum of row %d is wrong", row);
    }
}

int main() {
    const test tests[] = {{"f16", check_layouts<BANDATTN_F16>, false},
                          {"bf16", check_layouts<BANDATTN_BF16>, false}};
    return run_on_every_kernel(tests, COUNT(tests));
}
