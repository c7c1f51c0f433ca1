"""What each stock format can hold, and its `config.json`."""

from collections.abc import Mapping
from typing import Any

from dspark._loading.drafters import DrafterSpec
from dspark.errors import Unsupported

FORMATS = ("deepspec", "speculators")

Json = dict[str, Any]

_DRAFTER_KEYS = {
    *("architectures", "auto_map", "dspark", "dflash_config", "draft_vocab_size", "sample_from_anchor", "block_size"),
    *("mask_token_id", "target_layer_ids", "num_target_layers", "num_anchors", "markov_rank", "markov_head_type"),
    *("enable_confidence_head", "confidence_head_with_markov", "transformers_version", "confidence_head_alpha"),
    *("projector_type", "is_causal", "causal", "use_swa", "swa_window_size", "input_embedding_scale", "shift_label"),
    *("output_multiplier", "final_logit_softcapping", "rope_is_neox_style", "is_neox_style"),
}
"""The keys of a flat config that do not describe its layers."""


def losses(form: str, source: Json, spec: DrafterSpec) -> list[str]:
    """Returns what the format lacks and the drafter can do without. It refuses what would make a wrong drafter."""
    ours = source.get("dspark") or {}
    held_by_neither = {
        "DFlash2's convolutions and candidate selector": spec.is_dflash2,
        "a drafter of another width than its model": spec.hidden != spec.target_hidden,
        "causal attention in full layers": spec.is_causal,
        "input_embedding_scale": not spec.is_gemma and spec.embedding_scale != 1,
        "output_multiplier": spec.output_multiplier != 1,
        "a soft cap on logits without Gemma layers": spec.softcap and not spec.is_gemma,
    }
    if found := [name for name, has in held_by_neither.items() if has]:
        raise Unsupported(f"the {form} format cannot hold {' or '.join(found)}; serve the drafter as it is")
    if form == "deepspec":
        is_reduced = spec.draft_vocab < spec.vocab
        other, faults = (
            "speculators",
            {
                "a block whose first row proposes nothing": spec.num_drafts < spec.block_size,
                "sliding windows": spec.window and not ours.get("context_window"),
                "a reduced vocabulary without a vanilla Markov head": is_reduced and spec.head != "vanilla",
            },
        )
    else:
        other, faults = (
            "deepspec",
            {
                "Gemma layers": spec.is_gemma,
                "a window that moves with each draft": spec.window and spec.window_moves,
            },
        )
    if found := [name for name, has in faults.items() if has]:
        advice = "serve it as it is" if spec.window_moves and spec.window else f"use --format {other}"
        raise Unsupported(f"the {form} format cannot hold {' or '.join(found)}; {advice}")
    lost = {
        "the copy term": ours.get("copy_head_size"),
        f"the context window, so it will draft worse beyond {spec.window} tokens": form == "deepspec" and spec.window,
    }
    return [name for name, has in lost.items() if has]


def write(form: str, source: Json, spec: DrafterSpec, sizes: Mapping[str, int], target: Json) -> Json:
    """Returns the exported config.

    `sizes` gives its `rank` and `draft_vocab`, and `target` gives the model's `name_or_path` and `architectures`.
    """
    layers = {
        key: value for key, value in source.get("transformer_layer_config", source).items() if key not in _DRAFTER_KEYS
    }
    heads: Json = {
        "block_size": spec.block_size,
        "mask_token_id": spec.mask_token,
        "markov_rank": sizes["rank"],
        "enable_confidence_head": spec.confidence_reads_markov is not None,
        "confidence_head_with_markov": bool(spec.confidence_reads_markov),
    }
    if spec.head:
        heads["markov_head_type"] = spec.head
    if spec.is_gemma:
        layers["final_logit_softcapping"] = spec.softcap
    else:
        layers |= _attention(spec, slides=form == "speculators" and bool(spec.window))
    if form == "deepspec":
        heads["architectures"] = ["Gemma4DSparkModel" if spec.is_gemma else "Qwen3DSparkModel"]
        records = {"num_target_layers": spec.target_layers, "num_anchors": source.get("num_anchors")}
        kept = {key: value for key, value in records.items() if value is not None}
        return layers | heads | kept | {"target_layer_ids": spec.layer_ids}
    method = {"proposal_type": "greedy", "speculative_tokens": spec.num_drafts}
    return heads | {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [method],
            "verifier": target,
        },
        "transformer_layer_config": layers,
        "aux_hidden_state_layer_ids": [layer + 1 for layer in spec.layer_ids],
        "draft_vocab_size": sizes["draft_vocab"],
        "sample_from_anchor": spec.num_drafts == spec.block_size,
        "sliding_window_non_causal": spec.attends_ahead,
    }


def _attention(spec: DrafterSpec, *, slides: bool) -> Json:
    kinds = ["sliding_attention" if slides and sliding else "full_attention" for sliding in spec.sliding]
    keys: Json = {"model_type": "qwen3", "tie_word_embeddings": False, "layer_types": kinds}
    keys |= {"use_sliding_window": slides, "sliding_window": spec.window if slides else None}
    # vLLM and llama.cpp read this, and not speculators' own key.
    return keys | ({"is_causal": False} if slides and spec.attends_ahead else {})
