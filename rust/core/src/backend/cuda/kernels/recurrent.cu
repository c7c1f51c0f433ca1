// The convolution and the delta rule. Each thread keeps its part of a state in registers while the rows pass by.

struct StateSequence {
    u32 first_row, rows, settled_rows, from, to;
};

struct States {
    float* const* slots;
    const StateSequence* sequences;
    u64 offset;
};

// Returns the state in a slot, or null for the state before a text.
INLINE float* state_in(const States& states, u32 slot) { return slot == NO_STATE ? nullptr : states.slots[slot] + states.offset; }

struct Taps {
    const float *weights, *bias;
    u32 count, is_gated;
};

// A thread takes one channel of one sequence. The state is [taps - 1][channels].
KERNEL convolve(View x, Taps taps, States states, View out) {
    Tile tile = tile_of(out.cols, THREADS);
    u32 channel = own_column(tile, 0), channels = out.cols;
    if (channel >= tile.end) return;
    StateSequence sequence = states.sequences[tile.row];
    const float* from = state_in(states, sequence.from);
    float* to = state_in(states, sequence.to);

    // Here index i stands for the input i rows back.
    float weights[MAX_TAPS], inputs[MAX_TAPS];
    auto place = [&](u32 back) { return (u64)(taps.count - 1 - back) * channels + channel; };
#pragma unroll
    for (u32 back = 0; back < MAX_TAPS; back++) {
        weights[back] = back < taps.count ? taps.weights[place(back)] : 0.0f;
        inputs[back] = from && back > 0 && back < taps.count ? from[place(back)] : 0.0f;
    }
    for (u32 index = 0;; index++) {
#pragma unroll
        for (u32 back = 1; back < MAX_TAPS; back++) {
            if (index == sequence.settled_rows && back < taps.count) to[place(back)] = inputs[back];
        }
        if (index == sequence.rows) return;
        u32 row = sequence.first_row + index;
        inputs[0] = load(x, row, channel) * (taps.is_gated ? load(x, row, 2 * channels + channel) : 1.0f);
        float sum = taps.bias[channel];
#pragma unroll
        for (int back = MAX_TAPS - 1; back >= 0; back--) {
            if (back < taps.count) sum += weights[back] * inputs[back];
            if (back > 0) inputs[back] = inputs[back - 1];
        }
        store(out, row, channel, sum * (taps.is_gated ? load(x, row, channels + channel) : sigmoid(sum)));
    }
}

struct Delta {
    const float *decay_rates, *decay_biases, *norm;
    u32 key_heads, value_heads, key_dim, value_dim, head_state_len, is_tiled;
    float eps, length_eps;
};

// A block takes one value head of one sequence, whose state is [key_dim][value_dim]. Two lanes that are 16 apart share
// a column of it, and have half of its lines each.
KERNEL apply_delta_rule(View qkv, View gates, Delta rule, States states, View out) {
    const u32 OWN = MAX_DELTA_DIM / 2;
    __shared__ float query_and_key[2][MAX_DELTA_DIM];
    StateSequence sequence = states.sequences[blockIdx.x / rule.value_heads];
    u32 head = blockIdx.x % rule.value_heads, column = WARP * 16 + LANE % 16, first_line = LANE / 16 * OWN;
    u32 key_head = rule.is_tiled ? head % rule.key_heads : head / (rule.value_heads / rule.key_heads);
    u32 lines = column < rule.value_dim ? least(OWN, rule.key_dim - least(first_line, rule.key_dim)) : 0;
    u32 value_width = rule.value_heads * rule.value_dim, own_value = head * rule.value_dim + column;
    u64 start = (u64)head * rule.head_state_len + first_line * rule.value_dim + column;
    const float* from = state_in(states, sequence.from);
    float* to = state_in(states, sequence.to);
    auto with_twin = [](float value) { return value + __shfl_xor_sync(WHOLE_WARP, value, 16); };

    float state[OWN];
#pragma unroll
    for (u32 line = 0; line < OWN; line++) state[line] = from && line < lines ? from[start + line * rule.value_dim] : 0.0f;
    for (u32 index = 0;; index++) {
        if (index == sequence.settled_rows) {
#pragma unroll
            for (u32 line = 0; line < OWN; line++) {
                if (line < lines) to[start + line * rule.value_dim] = state[line];
            }
        }
        if (index == sequence.rows) return;
        u32 row = sequence.first_row + index, is_key = threadIdx.x / MAX_DELTA_DIM, place = threadIdx.x % MAX_DELTA_DIM;
        u32 input = (is_key * rule.key_heads + key_head) * rule.key_dim + place;
        query_and_key[is_key][place] = place < rule.key_dim ? load(qkv, row, input) : 0.0f;
        __syncthreads();
        const float *query = query_and_key[0] + first_line, *key = query_and_key[1] + first_line;

        float recalled = 0, query_squares = 0, key_squares = 0;
#pragma unroll
        for (u32 line = 0; line < OWN; line++) {
            recalled += state[line] * key[line], query_squares += query[line] * query[line], key_squares += key[line] * key[line];
        }
        float key_scale = rsqrtf(with_twin(key_squares) + rule.length_eps);
        float query_scale = rsqrtf((with_twin(query_squares) + rule.length_eps) * rule.key_dim);
        float step = load(gates, row, value_width + rule.value_heads + head) + rule.decay_biases[head];
        float decay = expf(rule.decay_rates[head] * (fmaxf(step, 0.0f) + log1pf(expf(-fabsf(step)))));
        float value = column < rule.value_dim ? load(qkv, row, 2 * rule.key_heads * rule.key_dim + own_value) : 0.0f;
        float change = (value - with_twin(recalled) * decay * key_scale) * sigmoid(load(gates, row, value_width + head)) * key_scale;
        float read = 0;
#pragma unroll
        for (u32 line = 0; line < OWN; line++) {
            state[line] = state[line] * decay + key[line] * change;
            read += state[line] * query[line];
        }
        read = with_twin(read) * query_scale;

        // Twins hold the same number, so each counts half. This also waits until all have read the query and the key.
        float scale = rsqrtf(block_reduce(0.5f * read * read, Sum()) / rule.value_dim + rule.eps);
        if (first_line == 0 && column < rule.value_dim) {
            float z = load(gates, row, own_value);
            store(out, row, own_value, read * scale * rule.norm[column] * z * sigmoid(z));
        }
    }
}
