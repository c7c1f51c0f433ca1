// The work on rows between matrix products. Each kernel writes the type that the next product reads.

// Copies rows of `x`, all or those listed. An id beyond it gives zeros.
KERNEL gather(View x, const u32* ids, float scale, View out, u32 offset) {
    Tile tile = tile_of(x.cols, STRIP);
    u32 row = ids ? ids[tile.row] : tile.row;
    float values[STRIP / THREADS];
    load_own(x, row, tile.first, row < x.rows ? tile.end : 0, 0, values);
    store_own<STRIP / THREADS>(out, tile.row, offset + tile.first, offset + tile.end, [&](int i) { return scale * values[i]; });
}

KERNEL concat(View a, View b, View c, View d, View out) {
    Tile tile = tile_of(out.cols, THREADS);
    u32 column = own_column(tile, 0), in_b = column - a.cols, in_c = in_b - b.cols, in_d = in_c - c.cols;
    if (column >= tile.end) return;
    float value = column < a.cols ? load(a, tile.row, column)
                  : in_b < b.cols ? load(b, tile.row, in_b)
                  : in_c < c.cols ? load(c, tile.row, in_c)
                                  : load(d, tile.row, in_d);
    store(out, tile.row, column, value);
}

// The second pass goes backwards, so a row of one chunk is read once.
KERNEL rms_norm(View x, View weight, float eps, View out) {
    float squares = 0, values[EACH], weights[EACH];
    auto read = [&](u32 first) {
        load_own(weight, 0, first, x.cols, 0, weights);
        load_own(x, blockIdx.x, first, x.cols, 0, values);
    };
    u32 first = 0;
    for (;; first += CHUNK) {
        read(first);
#pragma unroll
        for (int i = 0; i < EACH; i++) squares += values[i] * values[i];
        if (first + CHUNK >= x.cols) break;
    }
    float scale = rsqrtf(block_reduce(squares, Sum()) / x.cols + eps);
    for (;; read(first -= CHUNK)) {
        store_own<EACH>(out, blockIdx.x, first, x.cols, [&](int i) { return values[i] * scale * weights[i]; });
        if (first == 0) break;
    }
}

KERNEL add_scaled(View x, View y, float scale) {
    Tile tile = tile_of(x.cols, THREADS);
    u32 column = own_column(tile, 0);
    if (column < tile.end) store(x, tile.row, column, scale * (load(x, tile.row, column) + load(y, tile.row, column)));
}

enum GateFunction : u32 { IDENTITY_GATE, SIGMOID_GATE, SILU_GATE, GELU_GATE };

KERNEL gate(u32 function, View gates, View values, View out) {
    Tile tile = tile_of(out.cols, THREADS);
    u32 column = own_column(tile, 0);
    if (column >= tile.end) return;
    float x = load(gates, tile.row, gates.cols == 1 ? 0 : column);
    float factor = function == IDENTITY_GATE ? x : function == SIGMOID_GATE ? sigmoid(x) : function == SILU_GATE ? x * sigmoid(x) : gelu(x);
    store(out, tile.row, column, factor * load(values, tile.row, column));
}

KERNEL convolve_blocks(View x, u32 block_size, u32 taps, u32 group_size, const float* base, View offsets, View out) {
    Tile tile = tile_of(out.cols, THREADS);
    u32 column = own_column(tile, 0);
    if (column >= tile.end) return;
    float sum = 0;
    for (u32 tap = 0; tap < taps && tap <= tile.row % block_size; tap++) {
        u32 place = tap * out.cols + column;
        sum += (base[place] + load(offsets, tile.row, place / group_size)) * load(x, tile.row - tap, column);
    }
    store(out, tile.row, column, sum);
}

// A block takes a row, and each thread knows the best of its own columns. Once that has been taken, the whole block
// looks for that thread's next best.
KERNEL keep_largest(View logits, u32 live, u32 count) {
    auto rank = [&](u32 column) { return rank_of(load(logits, blockIdx.x, column), logits.cols - column); };
    u64 own = 0, last = 0;
#pragma unroll 8
    for (u32 column = threadIdx.x; column < live; column += THREADS) own = most(own, rank(column));
    for (u32 taken = 0; taken < least(count, live); taken++) {
        last = block_reduce(own, Most());
        u32 owner = (logits.cols - (u32)last) % THREADS;
        u64 next = 0;
        for (u32 column = owner + threadIdx.x * THREADS; column < live; column += THREADS * THREADS) {
            if (rank(column) < last) next = most(next, rank(column));
        }
        next = block_reduce(next, Most());
        if (threadIdx.x == owner) own = next;
    }
    for (u32 column = threadIdx.x; column < logits.cols; column += THREADS) {
        if (column >= live || rank(column) < last) store(logits, blockIdx.x, column, -INF);
    }
}

KERNEL recur(View joint, View state, View z) {
    Tile tile = tile_of(z.cols, THREADS);
    u32 column = own_column(tile, 0);
    if (column >= tile.end) return;
    float keep = sigmoid(load(joint, tile.row, column)), fresh = tanhf(load(joint, tile.row, z.cols + column));
    store(state, tile.row, column, keep * load(state, tile.row, column) + (1.0f - keep) * fresh);
    store(z, tile.row, column, tanhf(load(joint, tile.row, 2 * z.cols + column)));
}
