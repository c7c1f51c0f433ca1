"""Files that llama.cpp's converter wrote, against what llama.cpp computes from them. See tests/data/README.md."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf_models import Type, finish
from toys import greedy

import dspark

DATA = Path(__file__).parent / "data" / "gguf"
RECORDED = json.loads((DATA / "expected.json").read_text())


def largest_difference(file, name):
    llm = dspark.LLM(file, drafter=None, dtype="float32", threads=1)
    found = llm.generate([RECORDED["text"][:length] for length in RECORDED["lengths"]], greedy(1, logprobs=-1))
    pairs = zip(found, RECORDED["logprobs"][name], strict=True)
    return max(abs(ours.logprobs[0][int(token)] - theirs[token]) for ours, theirs in pairs for token in theirs)


@pytest.mark.parametrize("name", RECORDED["logprobs"])
def test_log_probabilities_are_those_of_llama_cpp(name):
    # llama.cpp looks up Gemma's GELU in a table of 16-bit floats.
    assert largest_difference(DATA / f"{name}.gguf", name) < (0.01 if "gemma" in name else 1e-3)


def rewritten(name, path, metadata=None, change_tensors=dict):
    reader = gguf.GGUFReader(DATA / f"{name}.gguf")
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1] if field.types[1:] else None)
    for tensor_name, data in change_tensors({tensor.name: tensor.data for tensor in reader.tensors}).items():
        writer.add_tensor(tensor_name, np.ascontiguousarray(data), raw_dtype=Type.F32)
    return finish(writer, metadata or {})


def test_qwen3_5_as_earlier_converters_wrote_it(tmp_path):
    """They kept four projections apart, and gave the layers' types as an interval."""

    def separate(tensors):
        for name in list(tensors):
            if name.endswith("attn_qkv_gate.weight"):
                parts = dict(zip(("attn_qkv", "attn_gate"), np.split(tensors.pop(name), [32]), strict=True))
            elif name.endswith("ssm_beta_alpha.weight"):
                parts = dict(zip(("ssm_beta", "ssm_alpha"), np.split(tensors.pop(name), 2), strict=True))
            else:
                continue
            tensors |= {f"blk.{name.split('.')[1]}.{part}.weight": data for part, data in parts.items()}
        assert "blk.0.ssm_alpha.weight" in tensors
        return tensors

    metadata = {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 3}
    assert largest_difference(rewritten("qwen3.5", tmp_path / "old.gguf", metadata, separate), "qwen3.5") < 1e-3


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("lfm2", "lfm2.attention.sliding_window", 8),
        ("lfm2", "lfm2.attention.head_count_kv", [0, 0, 2, 0, 0, 1]),
        ("lfm2", "lfm2.attention.head_count_kv", [0, 2]),
        ("lfm2-moe", "lfm2moe.expert_gating_func", 1),
        ("qwen3-moe", "qwen3moe.expert_weights_scale", 2.5),
        ("gemma3", "gemma3.attn_logit_softcapping", 50.0),
        ("gemma4-e2b", "gemma4.rope.dimension_count_swa", 4),
    ],
)
def test_a_setting_that_is_not_applied_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(dspark.Error, match=key):
        dspark.LLM(rewritten(name, tmp_path / "model.gguf", {key: value}), drafter=None)


def test_a_missing_tensor_is_named_as_the_file_would_name_it(tmp_path):
    def without(tensors):
        return {name: data for name, data in tensors.items() if name != "blk.1.ffn_norm.weight"}

    with pytest.raises(dspark.Error, match=r"lacks the tensor blk\.1\.ffn_norm\.weight"):
        dspark.LLM(rewritten("gemma3", tmp_path / "model.gguf", change_tensors=without), drafter=None)
