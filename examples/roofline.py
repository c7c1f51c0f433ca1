"""Writes a cost table for `dspark bench --simulate` from a GPU's data sheet. Nothing in it is measured.

    python examples/roofline.py examples/roofline_h100_qwen3_4b.json

It assumes peak rates and no overheads: a pass takes as long as the slower of reading its weights and multiplying
by them, and attention adds to that. Change the numbers below for other hardware or another model.
"""

import sys

import dspark

# An H100 SXM, in bf16.
BYTES_PER_SECOND = 3.35e12
FLOPS = 989e12

# Qwen3-4B, and the shapes of its published drafter.
VOCAB, HIDDEN, INTERMEDIATE, QUERY_WIDTH, KV_WIDTH = 151_936, 2560, 9728, 32 * 128, 8 * 128
LAYERS, DRAFT_LAYERS, BLOCK, MARKOV_RANK = 36, 5, 7, 256


def roofline() -> dspark.CostTable:
    layer = HIDDEN * (2 * QUERY_WIDTH + 2 * KV_WIDTH + 3 * INTERMEDIATE)
    weights, draft_weights = (layers * layer + VOCAB * HIDDEN for layers in (LAYERS, DRAFT_LAYERS))
    markov, kv_seconds = VOCAB * MARKOV_RANK, 2 * 2 * KV_WIDTH / BYTES_PER_SECOND
    tokens = [1, round(FLOPS / BYTES_PER_SECOND), 8192]
    return dspark.CostTable(
        tokens,
        [1 / max(2 * weights / BYTES_PER_SECOND, 2 * weights * rows / FLOPS) for rows in tokens],
        seconds={
            "per_context_token": LAYERS * kv_seconds,
            "per_row_and_context_token": LAYERS * 4 * QUERY_WIDTH / FLOPS,
            "draft": 2 * (draft_weights + BLOCK * markov) / BYTES_PER_SECOND,
            "draft_per_request": 2 * BLOCK * (draft_weights + markov) / FLOPS,
            "draft_per_context_token": DRAFT_LAYERS * kv_seconds,
        },
    )


if __name__ == "__main__":
    roofline().save(sys.argv[1])
