// A mixture of experts: routing, the products for a few rows, and the sum of the outputs.

struct Choice {
    u32 expert;
    float weight;
};

struct Router {
    const float *biases, *scales;
    u32 top_k, is_softmax, normalizes;
    float eps;
};

// A warp takes a row. Each choice is the best expert of those that rank below the choice before it.
KERNEL route_rows(View logits, Router router, Choice* choices) {
    u32 row = blockIdx.x * WARPS + WARP;
    if (row >= logits.rows) return;
    choices += (u64)row * router.top_k;
    float peak = -INF, total = 0;
    for (u32 expert = LANE; expert < logits.cols; expert += 32) peak = fmaxf(peak, load(logits, row, expert));
    peak = warp_reduce(peak, Most());
    for (u32 expert = LANE; expert < logits.cols; expert += 32) total += expf(load(logits, row, expert) - peak);
    total = warp_reduce(total, Sum());
    auto score = [&](u32 expert) {
        float logit = load(logits, row, expert);
        return router.is_softmax ? expf(logit - peak) / total : sigmoid(logit);
    };

    u64 last = ~0ull;
    float chosen = 0;
    for (u32 index = 0; index < router.top_k; index++) {
        u64 best = 0;
        for (u32 expert = LANE; expert < logits.cols; expert += 32) {
            u64 rank = rank_of(score(expert) + router.biases[expert], logits.cols - expert);
            if (rank < last) best = most(best, rank);
        }
        last = warp_reduce(best, Most());
        u32 expert = logits.cols - (u32)last;
        chosen += score(expert);
        if (LANE == 0) choices[index] = {expert, score(expert) * router.scales[expert]};
    }
    if (LANE != 0 || !router.normalizes) return;
    for (u32 index = 0; index < router.top_k; index++) choices[index].weight /= chosen + router.eps;
}

// Returns to a whole warp the dot product of two rows. Wide rows are bf16, and can be read 16 bytes at a time.
INLINE float dot_rows(const View& x, u32 row, const View& weights, u32 output, bool is_wide) {
    float sum = 0;
    if (is_wide) {
        const Eight* inputs = (const Eight*)((const u16*)x.data + row * x.stride);
        const Eight* own = (const Eight*)((const u16*)weights.data + output * weights.stride);
#pragma unroll 4
        for (u32 eight = LANE; eight < x.cols / 8; eight += 32) {
            Eight a = inputs[eight], b = own[eight];
#pragma unroll
            for (int i = 0; i < 8; i++) sum += from_bf16(a.pairs[i / 2] >> i % 2 * 16) * from_bf16(b.pairs[i / 2] >> i % 2 * 16);
        }
    } else {
        for (u32 column = LANE; column < x.cols; column += 32) sum += load(x, row, column) * load(weights, output, column);
    }
    return warp_reduce(sum, Sum());
}

// A warp computes one output for one choice. `weights` gives the experts' shape, and `experts` their addresses.
KERNEL multiply_experts(View x, View weights, char* const* experts, const Choice* choices, u32 is_wide, Epilogue epilogue, View out) {
    Tile tile = tile_of(out.cols, WARPS);
    u32 output = tile.first + WARP, row = tile.row / (out.rows / x.rows);
    if (output >= tile.end) return;
    weights.data = experts[choices[tile.row].expert];
    float sum = dot_rows(x, row, weights, output, is_wide);
    float up = is_gated(epilogue) ? dot_rows(x, row, weights, out.cols + output, is_wide) : 0.0f;
    if (LANE == 0) emit(epilogue, out, out.cols, tile.row, output, sum, up);
}

KERNEL mix_experts(View outputs, const Choice* choices, View out) {
    Tile tile = tile_of(out.cols, THREADS);
    u32 column = own_column(tile, 0), top_k = outputs.rows / out.rows;
    if (column >= tile.end) return;
    float sum = 0;
    for (u32 choice = tile.row * top_k; choice < (tile.row + 1) * top_k; choice++) sum += choices[choice].weight * load(outputs, choice, column);
    store(out, tile.row, column, sum);
}
