// Verifies drafts. The target's rows are surveyed all at once, and a block for each request then walks its drafts.
// Only a row that rejects is read again, for its residual.

struct Drafts {
    const DraftToken* draft_tokens;
    // The logits of `q` at each depth, [R, columns + 1].
    const float* const* logits;
    // Drafts made elsewhere give `q` by token id instead. A chunk's sum is NaN if an entry is negative.
    View probabilities;
    float* sums;
    Vocabulary vocabulary;
    u32 width, unused;
};

// A request's first rejection under the rejection rule.
struct Rejection {
    // This is NO_TOKEN if there was no rejection.
    u32 depth;
    // This scales the weights of `q` to those of `p`. It is 0 if the draft counts as certain.
    float ratio;
    float peak, floor;
};

INLINE u32 draft_index(const Drafts& drafts, const DraftCheck& check, u32 depth) { return check.block * drafts.width + depth; }

// Returns the weight of a token in the distribution that a draft was drawn from.
INLINE float draft_weight(const Drafts& drafts, const DraftCheck& check, u32 depth, const DraftToken& draft, u32 token) {
    const View& given = drafts.probabilities;
    if (given.data) return token < given.cols ? load(given, draft_index(drafts, check, depth), token) : 0.0f;
    u32 column = column_of(drafts.vocabulary, token, draft.extra);
    if (column == NO_TOKEN) return 0;
    return expf((drafts.logits[depth][(u64)check.block * (drafts.vocabulary.columns + 1) + column] - draft.peak) * draft.scale);
}

KERNEL sum_probabilities(Logits logits, Drafts drafts) {
    Tile tile = tile_of(drafts.probabilities.cols);
    LogitsRow at = locate(logits, tile.row);
    const DraftCheck& check = logits.checks[tile.row / logits.depths];
    if (!at.exists || at.depth >= check.length || rule_of(at.sampling) != REJECTION) return;
    float values[EACH], sum = 0;
    load_chunk(drafts.probabilities, draft_index(drafts, check, at.depth), tile, tile.end, values);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        if (own_column(tile, i) < tile.end) sum += values[i] < 0 ? NOT_A_NUMBER : values[i];
    }
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) drafts.sums[blockIdx.x] = sum;
}

// Returns the sum of a draft's weights, or 0 if it counts as certain, as it does if its row is no distribution.
INLINE double draft_total(const Drafts& drafts, u32 index, const DraftToken& draft, float own) {
    if (!drafts.probabilities.data) return draft.total;
    u32 count = div_ceil(drafts.probabilities.cols, CHUNK);
    double total = 0;
    for (u32 chunk = LANE; chunk < count; chunk += 32) total += drafts.sums[(u64)index * count + chunk];
    total = warp_reduce(total, Sum());
    return total < INF && own > 0 ? total : 0;
}

// A block for each request applies the acceptance rule to its drafts in order, and stops at the first rejection.
KERNEL accept_drafts(Logits logits, Drafts drafts, Rejection* rejections, int* results) {
    const DraftCheck& check = logits.checks[blockIdx.x];
    Sampling sampling = check.sampling;
    Rule rule = rule_of(sampling);
    int* out = results + (u64)blockIdx.x * (drafts.width + 2);
    Rejection rejection = {NO_TOKEN, 0, 0, 0};
    int accepted = 0;
    u32 emitted = 0;
    for (u32 depth = check.depths[0]; depth < check.depths[1]; depth++) {
        u32 index = blockIdx.x * logits.depths + emitted, token;
        Distribution p = distribution_of(logits, index, sampling);
        if (!p.is_usable()) {
            accepted = -1;
            break;
        }
        DraftToken draft = depth < check.length ? drafts.draft_tokens[draft_index(drafts, check, depth)] : certain(NO_TOKEN);
        if (rule != REJECTION) {
            token = rule == GREEDY ? p.best : p.winner;
        } else if (draft.token == NO_TOKEN) {
            token = draw_column(p, logits.rows, check.row + emitted, uniform(sampling, depth, RESAMPLE));
        } else {
            token = draft.token;
            float own = drafts.probabilities.data || draft.total > 0 ? draft_weight(drafts, check, depth, draft, token) : 0.0f;
            double total = draft_total(drafts, index, draft, own), q = total > 0 ? own / total : 1.0;
            double target = token < logits.rows.cols ? p.weight(load(logits.rows, check.row + emitted, token)) / p.total : 0;
            // The comparison is strict, so that a draft with p = 0 is rejected even by a uniform of exactly 0.
            if (!(uniform(sampling, depth, ACCEPT) * q < target)) {
                rejection = {depth, total > 0 ? (float)(p.total / total) : 0.0f, p.peak, p.floor};
                break;
            }
        }
        emitted++;
        if (threadIdx.x == 0) out[emitted] = token;
        if (token != draft.token) break;
        accepted++;
    }
    for (u32 rest = 1 + emitted + threadIdx.x; rest < drafts.width + 2; rest += THREADS) out[rest] = -1;
    if (threadIdx.x == 0) out[0] = accepted, rejections[blockIdx.x] = rejection;
}

// Returns a token's weight in max(p - q, 0). The rejected draft has none.
INLINE float residual(const Drafts& drafts, const DraftCheck& check, const Rejection& at, const DraftToken& draft, u32 token,
                      float logit) {
    if (token == draft.token || logit < at.floor) return 0;
    float weight = expf((logit - at.peak) * (1.0f / check.sampling.temperature));
    if (at.ratio == 0 || weight == 0) return weight;
    return fmaxf(fmaf(-at.ratio, draft_weight(drafts, check, at.depth, draft, token), weight), 0.0f);
}

KERNEL sum_residuals(Logits logits, Drafts drafts, const Rejection* rejections, float* sums) {
    Tile tile = tile_of(logits.rows.cols);
    Rejection at = rejections[tile.row];
    if (at.depth == NO_TOKEN) return;
    const DraftCheck& check = logits.checks[tile.row];
    DraftToken draft = drafts.draft_tokens[draft_index(drafts, check, at.depth)];
    float values[EACH], sum = 0;
    load_chunk(logits.rows, check.row + at.depth - check.depths[0], tile, tile.end, values);
#pragma unroll
    for (int i = 0; i < EACH; i++) sum += residual(drafts, check, at, draft, own_column(tile, i), values[i]);
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// A block for each request that had a rejection draws the replacement from the residual.
KERNEL resample(Logits logits, Drafts drafts, const Rejection* rejections, const float* sums, int* results) {
    Rejection at = rejections[blockIdx.x];
    if (at.depth == NO_TOKEN) return;
    const DraftCheck& check = logits.checks[blockIdx.x];
    DraftToken draft = drafts.draft_tokens[draft_index(drafts, check, at.depth)];
    u32 count = div_ceil(logits.rows.cols, CHUNK), before = at.depth - check.depths[0], token;
    sums += (u64)blockIdx.x * count;
    double total = 0, noise = uniform(check.sampling, at.depth, RESAMPLE);
    for (u32 chunk = LANE; chunk < count; chunk += 32) total += sums[chunk];
    total = warp_reduce(total, Sum());
    if (total > 0) {
        token = invert_row(
            logits.rows, check.row + before, noise * total, [&](u32 chunk) { return sums[chunk]; },
            [&](u32 column, float logit) { return residual(drafts, check, at, draft, column, logit); });
    } else {
        // Where rounding leaves no residual, p and q are equal, and p is the right law.
        Distribution p = distribution_of(logits, blockIdx.x * logits.depths + before, check.sampling);
        token = draw_column(p, logits.rows, check.row + before, noise);
    }
    if (threadIdx.x == 0) results[(u64)blockIdx.x * (drafts.width + 2) + 1 + before] = token;
}
