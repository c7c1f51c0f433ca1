// Turns rows of logits into distributions. A row is cut into chunks, a block for each, so that one request fills the
// device. A survey is the first half of a softmax: it finds each chunk's largest logit and the sum of its weights.
// Filters find the lowest logit that they keep by a radix search, and the row is surveyed again above it.

#define BINS THREADS

struct DraftCheck {
    Sampling sampling;
    u32 block, length, depths[2];
    u64 row;
};

struct Vocabulary {
    // This is null where a column is its own token id.
    const u32* tokens;
    u32 columns, live;
};

struct Match {
    u32 token, length, distance, occurrences, votes;
    float log_total;
};

struct Chunk {
    // The largest logit and the best score in the coupled rule's Gumbel-max, each `ranked` with its column.
    u64 best, winner;
    // Scores and weights are relative to the chunk's own largest logit.
    float sum, floor;
};

// The rows of a launch. With `checks` they are the target's, `depths` for each check. Otherwise they are the
// drafter's at `depth`, one for each request.
struct Logits {
    View rows;
    Chunk* chunks;
    const DraftCheck* checks;
    // Null stands for temperature 1.
    const Sampling* sampling;
    const Match* matches;
    Vocabulary vocabulary;
    u32 depths, depth;
};

struct LogitsRow {
    Sampling sampling;
    u64 row;
    u32 depth, extra;
    bool exists;
};

// Returns a token's column, or NO_TOKEN if the network cannot propose it.
INLINE u32 column_of(const Vocabulary& vocabulary, u32 token) {
    if (!vocabulary.tokens) return token < vocabulary.live ? token : NO_TOKEN;
    u32 column = partition_point(vocabulary.live, [&](u32 at) { return vocabulary.tokens[at] < token; });
    return column < vocabulary.live && vocabulary.tokens[column] == token ? column : NO_TOKEN;
}

// This form also knows the token of the extra column.
INLINE u32 column_of(const Vocabulary& vocabulary, u32 token, u32 extra) {
    return token == extra ? vocabulary.columns : column_of(vocabulary, token);
}

INLINE u32 token_of(const Vocabulary& vocabulary, u32 column, u32 extra) {
    return column == vocabulary.columns ? extra : vocabulary.tokens ? vocabulary.tokens[column] : column;
}

INLINE LogitsRow locate(const Logits& logits, u32 index) {
    if (logits.checks) {
        const DraftCheck& check = logits.checks[index / logits.depths];
        u32 depth = check.depths[0] + index % logits.depths;
        return {check.sampling, check.row + index % logits.depths, depth, NO_TOKEN, depth < check.depths[1]};
    }
    LogitsRow at = {{0, 0, 0, 0, 1.0f, 0, 1.0f, 0.0f}, index, logits.depth, NO_TOKEN, true};
    if (logits.sampling) at.sampling = logits.sampling[index];
    if (logits.matches && logits.matches[index].length > 0) {
        u32 token = logits.matches[index].token;
        if (column_of(logits.vocabulary, token) == NO_TOKEN) at.extra = token;
    }
    return at;
}

// Maps floats to integers in the order of the floats. NaN counts as +inf, which makes its row unusable.
INLINE u32 ordered(float x) {
    u32 bits = __float_as_uint(x != x ? INF : x + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float from_ordered(u32 bits) { return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits); }

// Packs a value with its column, so that the largest result is the first column of the largest value.
INLINE u64 ranked(float value, u32 column) { return (u64)ordered(value) << 32 | ~column; }
INLINE float ranked_value(u64 key) { return from_ordered(key >> 32); }
INLINE u32 ranked_column(u64 key) { return ~(u32)key; }

INLINE void load_chunk(const View& x, u64 row, const Tile& tile, u32 end, float (&values)[EACH]) {
    load_own(x, row, tile.first, end, -INF, values);
}

// Returns the largest of this thread's part of a chunk, `ranked`.
INLINE u64 best_own(const float (&values)[EACH], u32 first) {
    float best = -INF;
    u32 index = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        // This turns NaN into +inf.
        float value = fminf(values[i], INF);
        if (value > best) best = value, index = i;
    }
    return ranked(best, first + index * THREADS + threadIdx.x);
}

// Writes a chunk's sum and winner, over its logits from `floor` up.
INLINE void weigh_chunk(const Logits& logits, const LogitsRow& at, const Tile& tile, const float (&values)[EACH],
                        float peak, float floor) {
    float sum = 0, scale = 1.0f / at.sampling.temperature;
    u64 winner = 0;
    Rule rule = rule_of(at.sampling);
    if (rule != GREEDY && is_finite(peak)) {
#pragma unroll
        for (int i = 0; i < EACH; i++) sum += values[i] < floor ? 0.0f : __expf((values[i] - peak) * scale);
        sum = block_reduce(sum, Sum());
    }
    if (rule == COUPLED && is_finite(peak)) {
        u64 key = gumbel_key(at.sampling, at.depth);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            float score = (values[i] - peak) * scale;
            if (values[i] < floor || score == -INF) continue;
            u32 column = own_column(tile, i);
            u32 token = logits.checks ? column : token_of(logits.vocabulary, column, at.extra);
            winner = most(winner, ranked(score + gumbel(key, token), column));
        }
        winner = block_reduce(winner, Most());
    }
    Chunk& chunk = logits.chunks[blockIdx.x];
    if (threadIdx.x == 0) chunk.sum = sum, chunk.winner = winner, chunk.floor = floor;
}

INLINE void survey_chunk(const Logits& logits, const LogitsRow& at, const Tile& tile, const float (&values)[EACH]) {
    u64 best = block_reduce(best_own(values, tile.first), Most());
    if (threadIdx.x == 0) logits.chunks[blockIdx.x].best = best;
    weigh_chunk(logits, at, tile, values, ranked_value(best), -INF);
}

KERNEL survey(Logits logits) {
    Tile tile = tile_of(logits.rows.cols);
    LogitsRow at = locate(logits, tile.row);
    if (!at.exists) return;
    float values[EACH];
    load_chunk(logits.rows, at.row, tile, tile.end, values);
    survey_chunk(logits, at, tile, values);
}

INLINE u64 best_of(const Chunk* chunks, u32 count) {
    u64 best = 0;
    for (u32 chunk = LANE; chunk < count; chunk += 32) best = most(best, chunks[chunk].best);
    return warp_reduce(best, Most());
}

// A whole row, from its chunks.
struct Distribution {
    const Chunk* chunks;
    u32 count, best, winner;
    float peak, scale, floor;
    double total;

    INLINE bool is_usable() const { return is_finite(peak); }
    INLINE float weight(float logit) const { return logit < floor ? 0.0f : expf((logit - peak) * scale); }
    INLINE float offset(u32 chunk) const { return (ranked_value(chunks[chunk].best) - peak) * scale; }
    INLINE double chunk_weight(u32 chunk) const { return chunks[chunk].sum * expf(offset(chunk)); }
};

// Each warp works this out for itself, which needs no barrier.
INLINE Distribution distribution_of(const Logits& logits, u32 index, const Sampling& sampling) {
    u32 count = div_ceil(logits.rows.cols, CHUNK);
    const Chunk* chunks = logits.chunks + (u64)index * count;
    u64 best = best_of(chunks, count), winner = 0;
    Distribution row = {chunks, count, ranked_column(best), 0, ranked_value(best), 1.0f / sampling.temperature, chunks->floor, 0};
    if (rule_of(sampling) == GREEDY || !row.is_usable()) return row;
    for (u32 chunk = LANE; chunk < count; chunk += 32) {
        u64 own = chunks[chunk].winner;
        row.total += row.chunk_weight(chunk);
        if (own) winner = most(winner, ranked(ranked_value(own) + row.offset(chunk), ranked_column(own)));
    }
    row.total = warp_reduce(row.total, Sum());
    if (sampling.coupled) row.winner = ranked_column(warp_reduce(winner, Most()));
    return row;
}

// Returns the index at which the running sum of the weights passes `left`, and reduces `left` by those before it. It
// is never one of weight 0, unless all are. Each thread has `share` adjacent weights.
template <class Weight> INLINE u32 invert(u32 share, double& left, Weight weight) {
    double sum = 0, running = 0;
#pragma unroll
    for (u32 index = 0; index < share; index++) sum += weight(index);
    double before = block_scan(sum, running), reached = before;
    u32 owner = block_reduce(sum > 0 && before <= left ? threadIdx.x : 0u, Most()), found = 0;
#pragma unroll
    for (u32 index = 0; index < share; index++) {
        double own = weight(index);
        if (own > 0 && reached <= left) found = index, before = reached;
        reached += own;
    }
    left -= block_share(before, threadIdx.x == owner);
    return owner * share + block_share(found, threadIdx.x == owner);
}

// Draws a column of a row, given the weights of its chunks, and of a column with its logit.
template <class OfChunk, class OfColumn>
INLINE u32 invert_row(const View& logits, u64 row, double left, OfChunk of_chunk, OfColumn of_column) {
    // Padded, so that threads which read adjacent weights use different banks.
    __shared__ float weights[THREADS][EACH + 1];
    u32 count = div_ceil(logits.cols, CHUNK), share = div_ceil(count, THREADS);
    u32 first = CHUNK * invert(share, left, [&](u32 index) {
        return threadIdx.x * share + index < count ? (double)of_chunk(threadIdx.x * share + index) : 0.0;
    });
    float values[EACH];
    load_own(logits, row, first, logits.cols, -INF, values);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        u32 at = i * THREADS + threadIdx.x;
        weights[at / EACH][at % EACH] = of_column(first + at, values[i]);
    }
    __syncthreads();
    return first + invert(EACH, left, [&](u32 index) { return weights[threadIdx.x][index]; });
}

INLINE u32 draw_column(const Distribution& row, const View& logits, u64 at, double uniform) {
    return invert_row(
        logits, at, uniform * row.total, [&](u32 chunk) { return row.chunk_weight(chunk); },
        [&](u32, float logit) { return row.weight(logit); });
}

// How far the search for a row's floor has come: the leading bytes of the `ordered` logit, and how much of the
// count or the mass is still to be found among logits that begin with them.
struct Cut {
    u64 needed;
    u32 prefix;
    float floor;
};

// Steps 0 to 3 find the bytes of the top-k floor, and 4 to 7 those of the top-p one. A launch reads what the one
// before it counted. For each row there are two cuts and three histograms, which are used in turn.
struct Search {
    Cut* cuts;
    u64* histograms;
    int previous, step, turn, unused;

    INLINE u64* histogram(u32 row, int of_turn) const { return histograms + (3ull * row + of_turn % 3) * BINS; }
};

INLINE bool applies(const Sampling& sampling, int step, u32 cols) {
    return step < 4 ? sampling.top_k > 0 && sampling.top_k < cols : sampling.top_p < 1;
}

INLINE bool is_filtered(const LogitsRow& at, u32 cols) {
    const Sampling& sampling = at.sampling;
    bool any = applies(sampling, 0, cols) || applies(sampling, 4, cols) || sampling.min_p > 0;
    return at.exists && rule_of(sampling) != GREEDY && any;
}

INLINE Cut advance(const Search& search, u32 row, const Sampling& sampling, float peak, u32 cols) {
    if (search.previous < 0) return {0, 0, peak + sampling.temperature * logf(sampling.min_p)};
    Cut cut = search.cuts[2ull * row + (search.turn + 1) % 2];
    if (!applies(sampling, search.previous, cols)) return cut;
    u32 bin = BINS - 1 - threadIdx.x;
    u64 own = search.histogram(row, search.turn + 2)[bin], total = 0, above = block_scan(own, total);
    if (search.previous % 4 == 0) {
        u64 needed = search.previous == 0 ? sampling.top_k : (u64)ceil(sampling.top_p * (double)total);
        cut.needed = least(most(needed, 1ull), total), cut.prefix = 0;
    }
    bool holds = above < cut.needed && cut.needed <= above + own;
    cut.needed = block_share(cut.needed - above, holds);
    cut.prefix = cut.prefix << 8 | block_share(bin, holds);
    if (search.previous % 4 == 3) cut.floor = fmaxf(cut.floor, from_ordered(cut.prefix));
    return cut;
}

// Counts logits, or adds up their weights, by one more byte. Weights are summed in fixed point, so that the order
// of the atomics does not matter; and in two halves, since shared memory has fast atomics for 32 bits.
KERNEL narrow(Logits logits, Search search) {
    static_assert(CHUNK <= 1 << 12, "a chunk's low halves, of 20 bits, must add up in 32");
    __shared__ u32 low[BINS], high[BINS];
    Tile tile = tile_of(logits.rows.cols);
    LogitsRow at = locate(logits, tile.row);
    if (!is_filtered(at, logits.rows.cols)) return;
    float peak = ranked_value(best_of(logits.chunks + (u64)tile.row * tile.chunks, tile.chunks));
    if (!is_finite(peak)) return;
    Cut cut = advance(search, tile.row, at.sampling, peak, logits.rows.cols);
    if (tile.chunk == 0) {
        search.histogram(tile.row, search.turn + 1)[threadIdx.x] = 0;
        if (threadIdx.x == 0) search.cuts[2ull * tile.row + search.turn % 2] = cut;
    }
    if (!applies(at.sampling, search.step, logits.rows.cols)) return;

    low[threadIdx.x] = high[threadIdx.x] = 0;
    __syncthreads();
    float values[EACH], scale = 1.0f / at.sampling.temperature;
    load_chunk(logits.rows, at.row, tile, tile.end, values);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        u32 bytes = ordered(values[i]) >> (24 - 8 * (search.step % 4));
        if (own_column(tile, i) >= tile.end || (search.step % 4 > 0 && bytes >> 8 != cut.prefix)) continue;
        u64 amount = search.step < 4 ? 1 : values[i] < cut.floor ? 0 : (u64)(expf((values[i] - peak) * scale) * 0x1p39f);
        if (amount & 0xfffff) atomicAdd(&low[bytes % BINS], (u32)amount & 0xfffff);
        if (amount >> 20) atomicAdd(&high[bytes % BINS], (u32)(amount >> 20));
    }
    __syncthreads();
    u64 amount = ((u64)high[threadIdx.x] << 20) + low[threadIdx.x];
    if (amount) atomicAdd(&search.histogram(tile.row, search.turn)[threadIdx.x], amount);
}

// Surveys filtered rows again, above their floor. A draft's logits below it become -inf, so that they give `q`.
KERNEL survey_filtered(Logits logits, Search search) {
    Tile tile = tile_of(logits.rows.cols);
    LogitsRow at = locate(logits, tile.row);
    if (!is_filtered(at, logits.rows.cols)) return;
    float peak = ranked_value(best_of(logits.chunks + (u64)tile.row * tile.chunks, tile.chunks)), values[EACH];
    if (!is_finite(peak)) return;
    float floor = advance(search, tile.row, at.sampling, peak, logits.rows.cols).floor;
    load_chunk(logits.rows, at.row, tile, tile.end, values);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        bool drops = !logits.checks && own_column(tile, i) < tile.end && values[i] < floor;
        if (drops) store(logits.rows, at.row, own_column(tile, i), -INF);
    }
    weigh_chunk(logits, at, tile, values, ranked_value(logits.chunks[blockIdx.x].best), floor);
}
