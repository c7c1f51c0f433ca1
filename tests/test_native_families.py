"""Mistral, Gemma, LFM2 and Qwen's hybrids and mixtures on the native runtime, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from families import FAMILIES, SHAPE, all_logits, build, unsettle
from forcing import NUM_DRAFTS, counting_drafter, forced_logits, text_with_rejections
from generating import answers, generated
from safetensors.torch import load_file, save_file
from toys import FIXTURES, FLAT_COST, edit_json, greedy

import dspark
from dspark._generation.engine import Request
from dspark._generation.llm import pipeline_of

TEXT = np.random.default_rng(0).integers(160, size=300).tolist()
PROMPTS = [TEXT[:length] for length in (300, 1, 37, 64)]
"""The first takes two passes, and the answers to the others cross the edge of a window and of a page."""


def native(folder, **options):
    defaults = {"drafter": None, "runtime": "native", "dtype": "float32", "cost": FLAT_COST, "threads": 1}
    return dspark.LLM(folder, **defaults | options)


def logit_error(folder, model):
    answer = text_with_rejections(0)
    _, (found,) = forced_logits(native(folder), [TEXT[:70]], [answer])
    return np.abs(found - all_logits(model, TEXT[:70] + answer[:-1])[69:]).max()


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    model, folder = build(request.param), tmp_path_factory.mktemp("family")
    model.save_pretrained(folder)
    return model, folder


def test_logits_match_transformers_with_a_rejection_at_every_depth(saved, tmp_path):
    model, folder = saved
    texts = [text_with_rejections(seed, laps=2) for seed in range(len(PROMPTS))]
    llm = native(folder, drafter=counting_drafter(tmp_path), schedule="block", threads=2)
    completions, found = forced_logits(llm, PROMPTS, texts, trace=True)
    _, alone = forced_logits(native(folder, max_batch=1, prefix_cache=False), PROMPTS, texts)
    for prompt, text, completion, logits, plain in zip(PROMPTS, texts, completions, found, alone, strict=True):
        assert {each.accepted for each in completion.trace.rounds} == set(range(NUM_DRAFTS + 1))
        np.testing.assert_allclose(logits, all_logits(model, prompt + text[:-1])[len(prompt) - 1 :], atol=1e-3, rtol=0)
        assert (logits == plain).all()


def test_greedy_text_is_that_of_generate(saved):
    model, folder = saved
    expected = [generated(model, prompt, 24) for prompt in PROMPTS]
    for drafter in (None, "copy", FIXTURES / "qwen3-markov"):
        assert answers(native(folder, drafter=drafter, schedule="fixed:7"), PROMPTS, 24) == expected


def test_the_features_of_every_layer_match_transformers(saved):
    model, folder = saved
    with torch.no_grad():
        states = model(torch.tensor([TEXT[:50]]), output_hidden_states=True).hidden_states
    engine = pipeline_of(native(folder)).new_engine(None, layer_ids=list(range(-1, 6)))
    ((_, (delta,)),) = engine.caller("inline", keep_features=True).run([Request(TEXT[:50], greedy(1))], 1)
    expected = torch.cat(states, -1)[0].numpy()
    np.testing.assert_allclose(delta._features.reshape(expected.shape), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Mistral", {"sliding_window": None, "head_dim": 20}),
        ("Mistral", {"sliding_window": 1}),
        ("Gemma 3", {"attention_bias": True, "tie_word_embeddings": False}),
        ("Gemma 4 E2B", {"attention_k_eq_v": True, "num_kv_shared_layers": 3, "use_double_wide_mlp": False}),
        ("Gemma 4 26B", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 160}),
        ("Qwen3-MoE", {"norm_topk_prob": False, "mlp_only_layers": [1], "decoder_sparse_step": 2}),
        ("Qwen3-MoE", {"num_experts_per_tok": 6, "use_sliding_window": True, "sliding_window": 20}),
        ("LFM2", {"conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}),
        ("LFM2", {"layer_types": None, "full_attn_idxs": [0, 4], "block_ffn_dim_multiplier": 1.5}),
        ("LFM2-MoE", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 2.5}),
        ("Qwen3.5", {"linear_key_head_dim": 7, "linear_value_head_dim": 70, "linear_conv_kernel_dim": 2}),
        ("Qwen3.5", {"layer_types": None, "attention_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_less_usual_settings_match_transformers(tmp_path, family, changes):
    model = build(family, **changes)
    model.save_pretrained(tmp_path)
    assert logit_error(tmp_path, model) < 1e-3


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
MULTIMODAL = {
    "mistral3": ("Ministral 3", {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 8}}),
    "gemma3": ("Gemma 3", {"vision_config": VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4}),
    "gemma4": ("Gemma 4 E2B", {"vision_config": VISION | {"num_key_value_heads": 2, "position_embedding_size": 16}}),
    "gemma4_unified": ("Gemma 4 12B", {}),
    "qwen3_5": ("Qwen3.5", {"vision_config": QWEN_VISION}),
    "qwen3_5_moe": ("Qwen3.5-MoE", {"vision_config": QWEN_VISION}),
    "lfm2_vl": ("LFM2", {"vision_config": VISION | {"model_type": "siglip2_vision_model"}, "projector_hidden_size": 8}),
}


@pytest.mark.parametrize("kind", MULTIMODAL)
@pytest.mark.parametrize("as_published", [True, False])
def test_the_text_side_of_a_multimodal_checkpoint_matches_transformers(tmp_path, kind, as_published):
    family, keys = MULTIMODAL[kind]
    text_kind, text_keys = FAMILIES[family]
    text = SHAPE | text_keys | {"model_type": text_kind, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, text_config=text, **keys)
    model = unsettle(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path, save_original_format=as_published)
    assert logit_error(tmp_path, model) < 1e-3


def rewrite_config(folder, *, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without} | changes))


@pytest.mark.parametrize(
    ("family", "without", "changes"),
    [
        ("Ministral", [], {"model_type": "mistral"}),
        (
            "Gemma 3",
            ["rope_parameters", "layer_types", "_sliding_window_pattern"],
            {
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "rope_theta": 1000.0,
                "rope_local_base_freq": 100.0,
                "sliding_window_pattern": 2,
            },
        ),
        ("Gemma 4 12B", ["per_layer_config"], {"global_head_dim": 16, "num_global_key_value_heads": 1}),
        ("LFM2", ["tie_word_embeddings", "rope_parameters"], {"block_ff_dim": 72, "intermediate_size": 7}),
        ("Qwen3.5", ["layer_types"], {"full_attention_interval": 3}),
    ],
)
def test_configs_in_the_spellings_of_published_models(tmp_path, family, without, changes):
    model = build(family)
    model.save_pretrained(tmp_path)
    rewrite_config(tmp_path, without=without, **changes)
    assert logit_error(tmp_path, model) < 1e-3


@pytest.mark.parametrize(
    ("family", "name"),
    [("Qwen3.5", "mtp.layers.0.mlp.up_proj.weight"), ("Gemma 4 E2B", "model.layers.5.self_attn.k_proj.weight")],
)
def test_tensors_that_the_model_does_not_use_are_passed_over(tmp_path, family, name):
    model = build(family)
    model.save_pretrained(tmp_path)
    save_file(load_file(tmp_path / "model.safetensors") | {name: torch.ones(3)}, tmp_path / "model.safetensors")
    assert logit_error(tmp_path, model) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Gemma 3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("Gemma 3", {"sliding_window": None}, "sliding_window"),
        ("Gemma 4 12B", {"sliding_window": 0}, "sliding_window"),
        ("Ministral", {"sliding_window": None}, "sliding_window"),
        ("Gemma 4 12B", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("Gemma 4 12B", {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window.* in per_layer_config"),
        ("Gemma 4 E2B", {"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ("Qwen3.5", {"layer_types": ["mamba"] * 6}, "mamba"),
        ("Qwen3.5", {"linear_num_key_heads": 3}, "cannot share"),
        ("Qwen3-MoE", {"num_experts_per_tok": 7}, "num_experts"),
        ("LFM2", {"num_hidden_layers": 7, "layer_types": ["conv"] * 7}, r"lacks the tensor model.layers.2.conv"),
        ("LFM2", {"block_multiple_of": 48}, r"model.layers.0.feed_forward.w1.weight .* has shape"),
    ],
)
def test_what_is_wrong_or_not_implemented_is_refused_by_name(tmp_path, family, changes, message):
    build(family).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(dspark.Error, match=message):
        native(tmp_path)


WIDE = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "initializer_range": 0.05}


@pytest.mark.filterwarnings("ignore:.*not quantised")
@pytest.mark.parametrize("family", ["Gemma 4 26B", "LFM2-MoE", "Qwen3.5-MoE"])
def test_quantised_weights_stay_close_and_do_not_depend_on_the_batch(tmp_path, family):
    # Rounding changes some choices, on which a random model's output depends chaotically. So all experts are chosen.
    model = build(family, **WIDE, **{"top_k_experts" if "Gemma" in family else "num_experts_per_tok": 6})
    model.save_pretrained(tmp_path)
    texts, options = [text_with_rejections(seed) for seed in range(len(PROMPTS))], {"quantization": "q8_0"}
    _, together = forced_logits(
        native(tmp_path, drafter="copy", schedule="fixed:7", threads=3, **options), PROMPTS, texts
    )
    _, alone = forced_logits(native(tmp_path, max_batch=1, prefix_cache=False, **options), PROMPTS, texts)
    assert all((a == b).all() for a, b in zip(together, alone, strict=True))
    expected = all_logits(model, PROMPTS[0] + texts[0][:-1])[-len(texts[0]) :]
    assert 0 < np.median(np.abs(alone[0] - expected)) < 0.1 * expected.std()


@pytest.mark.parametrize("family", ["Gemma 3", "Qwen3-MoE"])
def test_a_model_with_windows_or_experts_can_be_a_draft_model(tmp_path, family):
    build(family).save_pretrained(tmp_path)
    found = native(tmp_path, drafter=tmp_path, schedule="block").generate(PROMPTS, greedy(25))
    assert [each.token_ids for each in found] == answers(native(tmp_path), PROMPTS, 25)
    assert [each.stats.accepted for each in found] == [21] * len(PROMPTS)


def test_a_recurrent_model_is_refused_as_a_draft_model(tmp_path):
    build("LFM2").save_pretrained(tmp_path)
    with pytest.raises(dspark.Error, match="recurrent layers"):
        native(tmp_path, drafter=tmp_path)
    with pytest.warns(UserWarning, match="for more speed, make a drafter"):
        native(tmp_path, drafter="auto")


def test_layers_that_the_config_leaves_out_are_not_dropped_in_silence(tmp_path):
    build("Qwen3-MoE").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_hidden_layers=3)
    with pytest.warns(UserWarning, match=r"does not account for, such as model\.layers\.3"):
        dspark.LLM(tmp_path, drafter=None)


def test_a_folder_in_mistrals_own_format_is_refused_by_name(tmp_path):
    (tmp_path / "params.json").write_text("{}")
    with pytest.raises(dspark.Error, match="Mistral's or Meta's own format"):
        dspark.LLM(tmp_path)
