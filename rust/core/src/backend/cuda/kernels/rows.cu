// The work on rows between matrix products. Each kernel writes the type that the next product reads.

enum Finish : u32 { PLAIN, SILU, SOFTCAP, GATED_SILU, GATED_GELU };

struct Epilogue {
    const float* bias;
    u32 finish;
    float cap;
    u32 add, unused;
};

// Rows of `x`, all or those listed. An id beyond it gives zeros.
KERNEL gather(View x, const u32* ids, float scale, View out, u32 offset) {
    Tile tile = tile_of(x.cols);
    u32 row = ids ? ids[tile.row] : tile.row;
    for (u32 column = tile.first + threadIdx.x; column < tile.end; column += THREADS) {
        store(out, tile.row, offset + column, row < x.rows ? scale * load(x, row, column) : 0.0f);
    }
}

KERNEL concat(View a, View b, View c, View d, View out) {
    Tile tile = tile_of(out.cols);
    for (u32 column = tile.first + threadIdx.x; column < tile.end; column += THREADS) {
        u32 in_b = column - a.cols, in_c = in_b - b.cols, in_d = in_c - c.cols;
        float value = column < a.cols ? load(a, tile.row, column)
                      : in_b < b.cols ? load(b, tile.row, in_b)
                      : in_c < c.cols ? load(c, tile.row, in_c)
                                      : load(d, tile.row, in_d);
        store(out, tile.row, column, value);
    }
}

KERNEL rms_norm(View x, const float* weight, float eps, View out) {
    float squares = 0;
    for (u32 column = threadIdx.x; column < x.cols; column += THREADS) {
        float value = load(x, blockIdx.x, column);
        squares += value * value;
    }
    float scale = rsqrtf(block_reduce(squares, Sum()) / x.cols + eps);
    for (u32 column = threadIdx.x; column < x.cols; column += THREADS) {
        store(out, blockIdx.x, column, load(x, blockIdx.x, column) * scale * weight[column]);
    }
}

KERNEL add_scaled(View x, View y, float scale) {
    Tile tile = tile_of(x.cols);
    for (u32 column = tile.first + threadIdx.x; column < tile.end; column += THREADS) {
        store(x, tile.row, column, scale * (load(x, tile.row, column) + load(y, tile.row, column)));
    }
}

INLINE float activate(const Epilogue& epilogue, float x) {
    switch (epilogue.finish) {
        case PLAIN: return x;
        case SOFTCAP: return epilogue.cap * tanhf(x / epilogue.cap);
        case GATED_GELU: return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
        default: return x * sigmoid(x);
    }
}

INLINE float biased(const Epilogue& epilogue, float sum, u32 column) {
    return epilogue.bias ? sum + epilogue.bias[column] : sum;
}

INLINE void emit(const Epilogue& epilogue, const View& out, u32 row, u32 column, float value) {
    store(out, row, column, epilogue.add ? load(out, row, column) + value : value);
}

// Bias, activation, gating and the residual, on a product's sums.
KERNEL finish(View sums, Epilogue epilogue, u32 outputs, View out) {
    Tile tile = tile_of(outputs);
    for (u32 column = tile.first + threadIdx.x; column < tile.end; column += THREADS) {
        float value = activate(epilogue, biased(epilogue, load(sums, tile.row, column), column));
        if (epilogue.finish >= GATED_SILU) {
            value *= biased(epilogue, load(sums, tile.row, outputs + column), outputs + column);
        }
        emit(epilogue, out, tile.row, column, value);
    }
}

// A product with a few ungated outputs, such as the confidence head's: a block for each, and one launch in all.
KERNEL thin_product(View x, View weights, Epilogue epilogue, View out) {
    u32 row = blockIdx.x / weights.rows, output = blockIdx.x % weights.rows;
    float sum = 0;
    for (u32 column = threadIdx.x; column < x.cols; column += THREADS) {
        sum += load(x, row, column) * load(weights, output, column);
    }
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) emit(epilogue, out, row, output, activate(epilogue, biased(epilogue, sum, output)));
}

KERNEL gate(View gates, View embedded, View z) {
    Tile tile = tile_of(z.cols);
    for (u32 column = tile.first + threadIdx.x; column < tile.end; column += THREADS) {
        store(z, tile.row, column, sigmoid(load(gates, tile.row, column)) * load(embedded, tile.row, column));
    }
}

KERNEL recur(View joint, View state, View z) {
    Tile tile = tile_of(z.cols);
    for (u32 column = tile.first + threadIdx.x; column < tile.end; column += THREADS) {
        float keep = sigmoid(load(joint, tile.row, column)), fresh = tanhf(load(joint, tile.row, z.cols + column));
        store(state, tile.row, column, keep * load(state, tile.row, column) + (1.0f - keep) * fresh);
        store(z, tile.row, column, tanhf(load(joint, tile.row, 2 * z.cols + column)));
    }
}
