// The paged KV store, and attention over it, split along the context.

#define NO_CELL 0xffffffffu

// A row whose cell is NO_CELL belongs to no request.
struct Place {
    u32 table, position, cell, rank, sees[2][2];
};

// One layer of a store. For each head a page holds keys as [dim / 4][PAGE][4], so that a lane reads a token, and
// then values as [PAGE][dim], so that a lane reads four columns. Here `dim` is padded to a multiple of four.
struct Cache {
    char* const* pages;
    const u32* tables;
    const Place* places;
    u32 heads, dim, layer, kind;
};

struct Attention {
    // With more than one split: for each row, head and split, the largest score, the total weight and the sums.
    float* parts;
    u32 query_heads, sliding, splits;
    float scale;
};

struct alignas(16) Four {
    float x[4];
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

INLINE char* keys_of(const Cache& cache, u32 table, u32 page, u32 head) {
    u64 bytes = 2 * PAGE * fours_of(cache) * (cache.kind == F32 ? sizeof(Four) : sizeof(NarrowFour));
    return cache.pages[cache.tables[table + page]] + (cache.layer * cache.heads + head) * bytes;
}

KERNEL rotary(const Place* places, const float* frequencies, float scale, View out) {
    for (u32 pair = threadIdx.x; pair < out.cols / 2; pair += THREADS) {
        // In half turns, whose range is reduced exactly and with no stack.
        double turns = (double)((float)places[blockIdx.x].position * frequencies[pair]) * 0.15915494309189535;
        float halves = 2.0 * (turns - rint(turns));
        store(out, blockIdx.x, pair, scale * cospif(halves));
        store(out, blockIdx.x, out.cols / 2 + pair, scale * sinpif(halves));
    }
}

// Per-head norms, rotation and the write to the cache, in one pass. A warp takes one head of one row.
KERNEL store_kv(View qkv, View angles, Cache cache, u32 query_heads, const float* query_norm, const float* key_norm,
                u32 normalize_values, float eps) {
    u32 heads = query_heads + 2 * cache.heads, unit = blockIdx.x * WARPS + WARP, half = cache.dim / 2;
    u32 row = unit / heads, head = unit % heads;
    if (row >= qkv.rows) return;
    bool is_query = head < query_heads, is_value = head >= query_heads + cache.heads;
    float* x = (float*)qkv.data + row * qkv.stride + head * cache.dim;
    const float* weight = is_value ? nullptr : is_query ? query_norm : key_norm;
    float scale = 1;
    if (is_value ? normalize_values : weight != nullptr) {
        float squares = 0;
        for (u32 column = LANE; column < cache.dim; column += 32) squares += x[column] * x[column];
        scale = rsqrtf(warp_reduce(squares, Sum()) / cache.dim + eps);
        __syncwarp();
    }

    u32 cell = cache.places[row].cell, token = cell % PAGE, padded = 4 * fours_of(cache);
    if (!is_query && cell == NO_CELL) return;
    char* page = is_query ? nullptr : keys_of(cache, cache.places[row].table, cell / PAGE, (head - query_heads) % cache.heads);
    auto write = [&](u32 column, float value) {
        if (is_query) x[column] = value;
        else if (is_value) store(page, cache.kind, (PAGE + token) * padded + column, value);
        else store(page, cache.kind, (column / 4 * PAGE + token) * 4 + column % 4, value);
    };
    for (u32 pair = LANE; pair < half; pair += 32) {
        float a = x[pair] * scale * (weight ? weight[pair] : 1.0f);
        float b = x[half + pair] * scale * (weight ? weight[half + pair] : 1.0f);
        float cosine = is_value ? 1.0f : load(angles, row, pair), sine = is_value ? 0.0f : load(angles, row, half + pair);
        write(pair, a * cosine - b * sine);
        write(half + pair, b * cosine + a * sine);
    }
    if (!is_query && cache.dim + LANE < padded) write(cache.dim + LANE, 0.0f);
}

// A warp attends for QUERIES queries of one sequence that share a key head, over one split of the pages that they
// see. A sequence's queries are numbered row by row, so that a block of drafts reads each page few times. A head
// has at most 128 · WIDTH columns.
template <int QUERIES, int WIDTH, class Stored>
INLINE void attend_as(const View& qkv, const Cache& cache, const Attention& args, const View& out, Four* queries,
                      float* weights) {
    u32 group = args.query_heads / cache.heads, fours = fours_of(cache), unit = blockIdx.x * WARPS + WARP;
    u32 head = unit % cache.heads, split = unit / cache.heads % args.splits, starts = div_ceil(group, QUERIES);
    unit /= cache.heads * args.splits;
    u32 row = unit / starts;
    if (row >= qkv.rows) return;
    u32 rank = cache.places[row].rank, table = cache.places[row].table;
    u32 first = (div_ceil(rank * group, QUERIES) + unit % starts) * QUERIES - rank * group;
    if (first >= group) return;

    u32 from[QUERIES], to[QUERIES], count = 0, low = 0xffffffffu, high = 0;
#pragma unroll
    for (int query = 0; query < QUERIES; query++) {
        u32 ahead = (first + query) / group, start = (head * group + (first + query) % group) * cache.dim;
        bool exists = row + ahead < qkv.rows && cache.places[row + ahead].rank == rank + ahead;
        count += exists;
        from[query] = exists ? cache.places[row + ahead].sees[args.sliding][0] : 0;
        to[query] = exists ? cache.places[row + ahead].sees[args.sliding][1] : 0;
        if (from[query] < to[query]) low = least(low, from[query]), high = most(high, to[query]);
        for (u32 column = LANE; column < 4 * fours; column += 32) {
            float value = exists && column < cache.dim ? args.scale * load(qkv, row + ahead, start + column) : 0.0f;
            queries[column / 4 * QUERIES + query].x[column % 4] = value;
        }
    }
    __syncwarp();

    float peak[QUERIES], total[QUERIES] = {};
    Four sums[QUERIES][WIDTH] = {};
#pragma unroll
    for (int query = 0; query < QUERIES; query++) peak[query] = -INF;
    low = least(low, high);
    u32 end = div_ceil(high, PAGE), share = div_ceil(end - low / PAGE, args.splits), page = low / PAGE + split * share;
    for (end = least(end, page + share); page < end; page++) {
        const Stored* keys = (const Stored*)keys_of(cache, table, page, head);
        float scores[QUERIES] = {};
#pragma unroll 4
        for (u32 four = 0; four < fours; four++) {
            Four key = widen(keys[four * PAGE + LANE]);
#pragma unroll
            for (int query = 0; query < QUERIES; query++) {
                Four q = queries[four * QUERIES + query];
#pragma unroll
                for (int i = 0; i < 4; i++) scores[query] += q.x[i] * key.x[i];
            }
        }
#pragma unroll
        for (int query = 0; query < QUERIES; query++) {
            bool seen = from[query] <= page * PAGE + LANE && page * PAGE + LANE < to[query];
            float higher = fmaxf(peak[query], warp_reduce(seen ? fmaxf(scores[query], -INF) : -INF, Most()));
            float fade = higher == peak[query] ? 1.0f : expf(peak[query] - higher);
            float weight = seen ? expf(scores[query] - higher) : 0.0f;
            weights[LANE * QUERIES + query] = weight;
            peak[query] = higher, total[query] = total[query] * fade + weight;
#pragma unroll
            for (int i = 0; i < 4 * WIDTH; i++) sums[query][i / 4].x[i % 4] *= fade;
        }
        __syncwarp();
        // Cells that no query sees may hold anything, NaN included, so their values are not read.
        u32 last = least<u32>(PAGE, high - page * PAGE);
#pragma unroll 4
        for (u32 token = most(low, page * PAGE) - page * PAGE; token < last; token++) {
#pragma unroll
            for (int part = 0; part < WIDTH; part++) {
                if (part * 32 + LANE >= fours) continue;
                Four value = widen(keys[(PAGE + token) * fours + part * 32 + LANE]);
#pragma unroll
                for (int i = 0; i < 4 * QUERIES; i++) {
                    sums[i / 4][part].x[i % 4] += weights[token * QUERIES + i / 4] * value.x[i % 4];
                }
            }
        }
        __syncwarp();
    }

#pragma unroll
    for (int query = 0; query < QUERIES; query++) {
        if (query >= count) break;
        float weight = warp_reduce(total[query], Sum());
        u64 own_row = row + (first + query) / group, own_head = head * group + (first + query) % group;
        float* parts = args.parts + ((own_row * args.query_heads + own_head) * args.splits + split) * (2 + cache.dim);
        if (args.splits > 1 && LANE == 0) parts[0] = peak[query], parts[1] = weight;
#pragma unroll
        for (int i = 0; i < 4 * WIDTH; i++) {
            u32 column = (i / 4 * 32 + LANE) * 4 + i % 4;
            float sum = sums[query][i / 4].x[i % 4];
            if (column >= cache.dim) continue;
            if (args.splits == 1) store(out, own_row, own_head * cache.dim + column, weight == 0 ? 0.0f : sum / weight);
            else if (weight != 0) parts[2 + column] = sum;
        }
    }
}

template <int QUERIES, int WIDTH>
INLINE void attend(const View& qkv, const Cache& cache, const Attention& args, const View& out) {
    __shared__ Four queries[WARPS][QUERIES * WIDTH * 32];
    __shared__ Four weights[WARPS][QUERIES * PAGE / 4];
    if (cache.kind == F32) attend_as<QUERIES, WIDTH, Four>(qkv, cache, args, out, queries[WARP], (float*)weights[WARP]);
    else attend_as<QUERIES, WIDTH, NarrowFour>(qkv, cache, args, out, queries[WARP], (float*)weights[WARP]);
}

KERNEL attend_128(View qkv, Cache cache, Attention args, View out) { attend<8, 1>(qkv, cache, args, out); }
KERNEL attend_256(View qkv, Cache cache, Attention args, View out) { attend<4, 2>(qkv, cache, args, out); }
KERNEL attend_512(View qkv, Cache cache, Attention args, View out) { attend<2, 4>(qkv, cache, args, out); }

// Joins the splits, of which there are at most 32. A warp takes one head of one row.
KERNEL join_splits(Attention args, View out) {
    __shared__ float shares[WARPS][32];
    u32 unit = blockIdx.x * WARPS + WARP, dim = out.cols / args.query_heads;
    if (unit >= out.rows * args.query_heads) return;
    const float* parts = args.parts + (u64)unit * args.splits * (2 + dim);
    float peak = LANE < args.splits ? parts[LANE * (2 + dim)] : -INF;
    float weight = LANE < args.splits ? parts[LANE * (2 + dim) + 1] : 0.0f;
    float highest = warp_reduce(peak, Most()), fade = weight == 0 ? 0.0f : expf(peak - highest);
    float total = warp_reduce(weight * fade, Sum());
    shares[WARP][LANE] = weight == 0 ? 0.0f : fade / total;
    __syncwarp();
    for (u32 column = LANE; column < dim; column += 32) {
        float sum = 0;
        for (u32 split = 0; split < args.splits; split++) {
            float share = shares[WARP][split];
            if (share != 0) sum += share * parts[split * (2 + dim) + 2 + column];
        }
        store(out, unit / args.query_heads, unit % args.query_heads * dim + column, sum);
    }
}
