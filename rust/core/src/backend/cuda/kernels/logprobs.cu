// The log-probabilities that requests ask for, so that no row of logits goes to the host.

struct LogprobQuery {
    u32 row, token, count, start;
};

struct Logprob {
    u32 token;
    float value;
};

// A block for each query writes its token and then the `count` likeliest. Each thread keeps the best of its own
// columns that is not yet taken; when that is taken, the whole block finds its next.
KERNEL find_logprobs(View logits, const LogprobQuery* queries, Logprob* out) {
    LogprobQuery query = queries[blockIdx.x];
    float values[EACH], sum = 0;
    u64 own = 0;
    for (u32 first = 0; first < logits.cols; first += CHUNK) {
        load_own(logits, query.row, first, logits.cols, -INF, values);
        own = most(own, best_own(values, first));
    }
    u64 best = block_reduce(own, Most());
    float peak = ranked_value(best);
    for (u32 first = 0; first < logits.cols; first += CHUNK) {
        load_own(logits, query.row, first, logits.cols, -INF, values);
#pragma unroll
        for (int i = 0; i < EACH; i++) sum += __expf(values[i] - peak);
    }
    float log_total = peak + logf(block_reduce(sum, Sum()));
    out += query.start;
    if (threadIdx.x == 0) out[0] = {query.token, load(logits, query.row, query.token) - log_total};
    for (u32 rank = 1; rank <= query.count; rank++) {
        if (threadIdx.x == 0) out[rank] = {ranked_column(best), ranked_value(best) - log_total};
        u32 owner = ranked_column(best) % THREADS;
        u64 next = 0;
        for (u32 column = owner + threadIdx.x * THREADS; column < logits.cols; column += THREADS * THREADS) {
            u64 key = ranked(load(logits, query.row, column), column);
            if (key < best) next = most(next, key);
        }
        next = block_reduce(next, Most());
        if (threadIdx.x == owner) own = next;
        best = block_reduce(own, Most());
    }
}
