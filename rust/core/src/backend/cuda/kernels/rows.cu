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

KERNEL gate(View gates, View embedded, View z) {
    Tile tile = tile_of(z.cols, THREADS);
    u32 column = own_column(tile, 0);
    if (column >= tile.end) return;
    store(z, tile.row, column, sigmoid(load(gates, tile.row, column)) * load(embedded, tile.row, column));
}

KERNEL recur(View joint, View state, View z) {
    Tile tile = tile_of(z.cols, THREADS);
    u32 column = own_column(tile, 0);
    if (column >= tile.end) return;
    float keep = sigmoid(load(joint, tile.row, column)), fresh = tanhf(load(joint, tile.row, z.cols + column));
    store(state, tile.row, column, keep * load(state, tile.row, column) + (1.0f - keep) * fresh);
    store(z, tile.row, column, tanhf(load(joint, tile.row, 2 * z.cols + column)));
}
