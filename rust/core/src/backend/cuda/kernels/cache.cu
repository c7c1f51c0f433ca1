// The paged KV store.

#define NO_CELL 0xffffffffu

// A row whose cell is NO_CELL belongs to no request.
struct RowPlacement {
    u32 page_table, position, cell, row_in_sequence, visible[2][2];
};

// One layer of a store. For each head a page holds keys as [dim / 4][PAGE][4], so that a lane reads a token, and
// then values as [PAGE][dim], so that a lane reads four columns. Here `dim` is padded to a multiple of four.
struct Cache {
    char* const* pages;
    const u32* tables;
    const RowPlacement* places;
    u32 heads, dim, layer, kind;
};

struct alignas(8) NarrowFour {
    u32 pairs[2];
};

INLINE Four widen(Four four) { return four; }

INLINE Four widen(NarrowFour four) {
    u32 low = four.pairs[0], high = four.pairs[1];
    return {{from_bf16(low), from_bf16(low >> 16), from_bf16(high), from_bf16(high >> 16)}};
}

INLINE u32 fours_of(const Cache& cache) { return div_ceil(cache.dim, 4); }

INLINE char* keys_of(const Cache& cache, u32 page_table, u32 page, u32 head) {
    u64 bytes = 2 * PAGE * fours_of(cache) * (cache.kind == F32 ? sizeof(Four) : sizeof(NarrowFour));
    return cache.pages[cache.tables[page_table + page]] + (cache.layer * cache.heads + head) * bytes;
}

KERNEL rotary(const RowPlacement* places, const float* frequencies, float scale, View out) {
    for (u32 pair = threadIdx.x; pair < out.cols / 2; pair += THREADS) {
        // The angle is in half turns, whose range is reduced exactly and with no stack.
        double turns = (double)((float)places[blockIdx.x].position * frequencies[pair]) * 0.15915494309189535;
        float halves = 2.0 * (turns - rint(turns));
        store(out, blockIdx.x, pair, scale * cospif(halves));
        store(out, blockIdx.x, out.cols / 2 + pair, scale * sinpif(halves));
    }
}

// The heads in a row, and what is done to them. There are as many heads of values as of keys.
struct Heads {
    const float *query_norm, *key_norm;
    u32 queries, keys, normalize_values;
    float eps, growth_rate;
    u32 growth_period;
};

// Applies the per-head norms and the rotation, and writes to the cache. A warp takes one head of one row.
KERNEL store_kv(View qkv, View angles, Cache cache, Heads args) {
    u32 query_heads = args.queries, heads = query_heads + 2 * args.keys, unit = blockIdx.x * WARPS + WARP, half = angles.cols / 2;
    u32 row = unit / heads, head = unit % heads;
    if (row >= qkv.rows) return;
    bool is_query = head < query_heads, is_value = head >= query_heads + cache.heads;
    float* x = (float*)qkv.data + row * qkv.stride + head * cache.dim;
    const float* weight = is_value ? nullptr : is_query ? args.query_norm : args.key_norm;
    float scale = 1;
    if (is_value ? args.normalize_values : weight != nullptr) {
        float squares = 0;
        for (u32 column = LANE; column < cache.dim; column += 32) squares += x[column] * x[column];
        scale = rsqrtf(warp_reduce(squares, Sum()) / cache.dim + args.eps);
        __syncwarp();
    }
    if (is_query) scale *= 1.0f + args.growth_rate * log1pf((float)(cache.places[row].position / args.growth_period));

    u32 cell = cache.places[row].cell, token = cell % PAGE, padded = 4 * fours_of(cache);
    if (!is_query && cell == NO_CELL) return;
    // A value that is not finite would reach queries that do not see its cell, since 0 * NaN is NaN. So it is stored as
    // zeros under a key of NaN, which fails exactly the queries that do see it.
    bool is_finite = true;
    if (!is_query) {
        const float* values = is_value ? x : x + cache.heads * cache.dim;
        u32 bad = 0;
        for (u32 column = LANE; column < cache.dim; column += 32) bad += !(fabsf(values[column]) <= LARGEST_VALUE);
        is_finite = warp_reduce(bad, Sum()) == 0;
    }
    char* page = is_query ? nullptr : keys_of(cache, cache.places[row].page_table, cell / PAGE, (head - query_heads) % cache.heads);
    auto write = [&](u32 column, float value) {
        if (is_query) x[column] = value;
        else if (is_value) store(page, cache.kind, (PAGE + token) * padded + column, is_finite ? value : 0.0f);
        else store(page, cache.kind, (column / 4 * PAGE + token) * 4 + column % 4, is_finite ? value : NOT_A_NUMBER);
    };
    for (u32 pair = LANE; pair < half; pair += 32) {
        float a = x[pair] * scale * (weight ? weight[pair] : 1.0f);
        float b = x[half + pair] * scale * (weight ? weight[half + pair] : 1.0f);
        float cosine = is_value ? 1.0f : load(angles, row, pair), sine = is_value ? 0.0f : load(angles, row, half + pair);
        write(pair, a * cosine - b * sine);
        write(half + pair, b * cosine + a * sine);
    }
    for (u32 column = 2 * half + LANE; column < cache.dim; column += 32) write(column, x[column] * scale * (weight ? weight[column] : 1.0f));
    if (!is_query && cache.dim + LANE < padded) write(cache.dim + LANE, 0.0f);
}
