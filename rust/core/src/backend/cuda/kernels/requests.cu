// Reads the stage calls' per-request inputs, which the host never sees, and writes results to the caller's tensors.
// A bad value fails its own request. Kernels that count calls run as one block.

struct Options {
    // Every request's options, unless there are `each`. In both, `round` is 1 if `key` is a seed.
    Sampling shared;
    const Sampling* each;
    // Any of these takes the place of its field. A negative seed stands for none.
    Values temperature, top_k, top_p, min_p, seed;
    // What the keys of unseeded requests are made from.
    u64 key;
    u32 seed_couples, unused;
};

// Returns the number of this call. It lives on the device, so that each replay of a graph draws fresh noise.
INLINE u64 count_call(u64* calls) {
    u64 call = *calls;
    __syncthreads();
    if (threadIdx.x == 0) *calls = call + 1;
    return call;
}

INLINE void fail(Sampling& sampling) { sampling.temperature = -1; }
INLINE bool has_failed(const Sampling& sampling) { return sampling.temperature < 0; }

INLINE Sampling options_of(const Options& options, u32 request, u64 call) {
    Sampling own = options.shared;
    if (options.each) own = options.each[request];
    if (options.temperature.data) own.temperature = real(options.temperature, request);
    if (options.top_p.data) own.top_p = real(options.top_p, request);
    if (options.min_p.data) own.min_p = real(options.min_p, request);
    if (options.top_k.data) own.top_k = within(integer(options.top_k, request), NO_TOKEN) ? integer(options.top_k, request) : 0;
    if (options.seed.data && integer(options.seed, request) >= 0) {
        own.key = integer(options.seed, request), own.round = 1, own.coupled |= options.seed_couples;
    }
    if (!own.round) own.key = mix(mix(options.key, call), request);
    bool valid = own.temperature >= 0 && own.temperature < INF && own.top_p > 0 && own.top_p <= 1;
    if (!(valid && own.min_p >= 0 && own.min_p <= 1)) fail(own);
    return own;
}

// What the sequential head starts from.
struct Start {
    Values anchors;
    Sampling* sampling;
    u32* previous;
    u32 requests, vocab, always_greedy, unused;
};

// Returns the anchor, or 0 for a bad one.
INLINE u32 start_request(const Start& start, u32 request, Sampling sampling) {
    i64 anchor = integer(start.anchors, request);
    if (!within(anchor, start.vocab)) fail(sampling), anchor = 0;
    if (start.always_greedy) sampling.top_k = 1;
    start.sampling[request] = sampling, start.previous[request] = anchor;
    return anchor;
}

// Prepares the head's inputs when it runs without a backbone.
KERNEL start_head(Options options, u64* calls, Start start, Values positions) {
    u64 call = count_call(calls) + 1;
    for (u32 request = threadIdx.x; request < start.requests; request += THREADS) {
        Sampling sampling = options_of(options, request, call);
        i64 position = positions.data ? integer(positions, request) : 0;
        if (!within(position, 1u << 31) || (!positions.data && rule_of(sampling) == COUPLED)) fail(sampling);
        sampling.position = position, sampling.round = mix(call, request);
        start_request(start, request, sampling);
    }
}

INLINE u32 shown(const DraftToken& draft) { return draft.token == NO_TOKEN ? 0 : draft.token; }

KERNEL show_drafts(const DraftToken* draft_tokens, u32 count, u32 width, Values tokens, Values confidence) {
    u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= count) return;
    element<i64>(tokens, index / width, index % width) = shown(draft_tokens[index]);
    if (confidence.data) element<float>(confidence, index / width, index % width) = draft_tokens[index].confidence;
}

// Writes the logits at one depth by token id into `out`, which is [R · width, vocab].
// A draft that was not drawn from its row is certain.
KERNEL show_logits(View logits, Vocabulary vocabulary, const DraftToken* draft_tokens, const Sampling* sampling, u32 depth, u32 width,
                   u32 vocab, Values out) {
    Tile tile = tile_of(vocab);
    u32 index = tile.row * width + depth;
    bool was_drawn = draft_tokens[index].token != NO_TOKEN && !has_failed(sampling[tile.row]);
    for (u32 token = tile.first + threadIdx.x; token < tile.end; token += THREADS) {
        u32 column = column_of(vocabulary, token, draft_tokens[index].extra);
        float logit = column == NO_TOKEN ? -INF : load(logits, tile.row, column);
        element<float>(out, index, token) = was_drawn ? logit : token == shown(draft_tokens[index]) ? 0.0f : -INF;
    }
}

struct Submission {
    Values lengths, positions, tokens;
    // What our own drafts were drawn with. If null, `draft_tokens` is filled from `tokens`.
    const Sampling* drawn;
    DraftToken* draft_tokens;
    u32 requests, width, rows, vocab, knows_positions, unused;
};

KERNEL make_checks(Options options, u64* calls, Submission in, DraftCheck* checks) {
    u64 call = count_call(calls), rows = 0;
    for (u32 first = 0; first < in.requests; first += THREADS) {
        u32 request = first + threadIdx.x;
        i64 given_length = request < in.requests ? integer(in.lengths, request) : 0;
        u32 length = least<i64>(most<i64>(given_length, 0), in.width);
        u64 row = block_scan<u64>(1 + length, rows);
        if (request >= in.requests) continue;

        Sampling sampling = options_of(options, request, call);
        bool good = !has_failed(sampling) && given_length == length && row + length < in.rows;
        for (u32 depth = 0; depth < in.width; depth++) {
            i64 token = integer(in.tokens, request, depth);
            DraftToken& draft = in.draft_tokens[(u64)request * in.width + depth];
            if (!in.drawn) draft = certain(token);
            good &= (depth >= length || within(token, in.vocab)) && (!in.drawn || token == shown(draft));
        }
        if (in.drawn) {
            const Sampling& drawn = in.drawn[request];
            good &= !has_failed(drawn) && !(rule_of(sampling) == REJECTION && rule_of(drawn) == COUPLED);
            sampling.position = drawn.position;
            if (rule_of(sampling) == COUPLED && !sampling.round) sampling.key = drawn.key;
        }
        if (in.positions.data) {
            good &= within(integer(in.positions, request), 1u << 31);
            sampling.position = integer(in.positions, request);
        }
        good &= rule_of(sampling) != COUPLED || in.positions.data || in.knows_positions;
        sampling.round = mix(call, request);
        checks[request] = {sampling, request, length, {0, good ? length + 1 : 0}, row};
    }
}

KERNEL show_verdict(const int* results, u32 requests, u32 width, Values accepted, Values tokens) {
    u32 request = blockIdx.x * THREADS + threadIdx.x;
    if (request >= requests) return;
    results += (u64)request * (width + 2);
    bool good = results[0] >= 0 && results[1] >= 0;
    element<i64>(accepted, request) = good ? results[0] : -1;
    for (u32 depth = 0; depth <= width; depth++) element<i64>(tokens, request, depth) = good ? results[1 + depth] : -1;
}
