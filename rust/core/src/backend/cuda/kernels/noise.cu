// Sampling options and counter-based noise, bit for bit as in `sampling/noise.rs`.

struct Sampling {
    u64 key, round;
    u32 position, coupled;
    // This is negative for a request that has failed.
    float temperature;
    u32 top_k;
    float top_p, min_p;
};

enum Rule { GREEDY, COUPLED, REJECTION };
enum Purpose { DRAFT = 1, ACCEPT = 2, RESAMPLE = 3 };

INLINE Rule rule_of(const Sampling& sampling) {
    return sampling.temperature < GREEDY_BELOW ? GREEDY : sampling.coupled ? COUPLED : REJECTION;
}

INLINE u64 scramble(u64 z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    return z ^ z >> 31;
}

INLINE u32 scramble(u32 z) {
    z = (z ^ z >> 16) * 0x85ebca6bu;
    z = (z ^ z >> 13) * 0xc2b2ae35u;
    return z ^ z >> 16;
}

INLINE u64 mix(u64 key, u64 counter) {
    const u64 golden = 0x9e3779b97f4a7c15ull;
    return scramble(scramble(key + golden) + counter * golden);
}

INLINE double uniform(const Sampling& sampling, u32 depth, Purpose purpose) {
    return (mix(mix(sampling.key, sampling.round), (u64)depth << 2 | purpose) >> 11) * 0x1p-53;
}

INLINE u64 gumbel_key(const Sampling& sampling, u32 depth) {
    return mix(mix(sampling.key, (u64)sampling.position + depth), 0);
}

// Returns a token's Gumbel variate. Each half of the range takes the form that keeps its precision in f32.
INLINE float gumbel(u64 key, u32 token) {
    u32 bits = scramble(scramble(token ^ (u32)key) + (u32)(key >> 32));
    return -logf(bits >> 31 ? -logf((~bits + 0.5f) * 0x1p-32f) : -log1pf((bits + 0.5f) * -0x1p-32f));
}
