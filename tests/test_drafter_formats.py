"""The options of published drafters' configs: each is honoured as its reference code does, or refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from toys import DFLASH_VARIANTS, FIXTURES, dflash_variant, edit_json, greedy

import dspark

TARGET = FIXTURES / "zlab-dflash" / "target"
DFLASH2 = FIXTURES / "zlab-dflash2"
KEYS = {"mask_token_id": 141, "target_layer_ids": [1, 3]}
SPECFORGE_KEYS = DFLASH_VARIANTS["SpecForge"]["dflash_config"]


def first_round(folder):
    recorded = load_file(folder / "expected.safetensors")
    return {key.removeprefix("round0."): value for key, value in recorded.items() if key.startswith("round0.")}


def assert_drafts_as(folder, want):
    drafter = dspark.Drafter.load(folder, target=TARGET)
    drafter.extend([0], want["features"], [len(want["features"])])
    draft = drafter.propose([0], want["anchor"], greedy())
    assert drafter.layer_ids == want["layer_ids"].tolist()
    got = {name: getattr(draft, name)[0] for name in ("hidden", "logits", "confidence") if name in want}
    torch.testing.assert_close(got, {name: want[name] for name in got}, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", DFLASH_VARIANTS)
def test_dflash_and_specforge_options_match_their_reference_code(tmp_path, name):
    assert_drafts_as(tmp_path, dflash_variant(tmp_path, name))


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("is_causal true", {"is_causal": None, "dflash_config": KEYS | {"causal": True}}),
        (
            "every layer slides both ways",
            {
                "layer_types": ["full_attention"] * 2,
                "is_causal": None,
                "use_sliding_window": False,
                "sliding_window": None,
                "dflash_config": KEYS | {"use_swa": True, "swa_window_size": 4},
            },
        ),
        ("SpecForge", {"architectures": ["Qwen3DSparkModel"]}),
        ("SpecForge", {"architectures": ["DFlashDraftModel"]}),
        ("SpecForge", {"dflash_config": SPECFORGE_KEYS | {"attention_mode": "gqa", "shift_label": True}}),
        ("SpecForge", {"dflash_config": None, **SPECFORGE_KEYS}),
    ],
)
def test_other_engines_spellings_of_the_same_options(tmp_path, name, spelling):
    assert_drafts_as(tmp_path, dflash_variant(tmp_path, name, **spelling))


def test_specforges_earlier_names_for_its_heads(tmp_path):
    want, file = dflash_variant(tmp_path, "SpecForge"), tmp_path / "model.safetensors"
    save_file({"logit_head." * ("_head." in name) + name: each.clone() for name, each in load_file(file).items()}, file)
    assert_drafts_as(tmp_path, want)


@pytest.mark.parametrize(("name", "drafts"), [("speculators-dspark", 6), ("speculators-dspark-skip-anchor", 4)])
def test_the_block_layout_follows_from_speculative_tokens(tmp_path, name, drafts):
    shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", sample_from_anchor=None)
    assert dspark.Drafter.load(tmp_path).num_drafts == drafts


def test_speculators_dflash_skips_the_anchor_unless_it_says_otherwise(tmp_path):
    shutil.copytree(FIXTURES / "speculators-dflash", tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", speculators_config={"proposal_methods": [{"speculative_tokens": 3}]})
    assert dspark.Drafter.load(tmp_path, target=TARGET).num_drafts == 4
    edit_json(tmp_path / "config.json", sample_from_anchor=True)
    assert dspark.Drafter.load(tmp_path, target=TARGET).num_drafts == 5


def test_dflash2s_codebooks_may_be_named_as_embeddings(tmp_path):
    shutil.copytree(DFLASH2, tmp_path, dirs_exist_ok=True)
    stored = load_file(DFLASH2 / "model.safetensors")
    renamed = {name.replace("_codebook", "_codebook.weight"): tensor for name, tensor in stored.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    want = first_round(DFLASH2)
    assert_drafts_as(tmp_path, want | {"anchor": want["anchor"].reshape(1), "layer_ids": torch.tensor([1, 3])})


def test_dflash2_samples_from_its_selectors_distribution():
    """The fixture's `probabilities` are at temperature 2, after the greedy drafts."""
    want, count = first_round(DFLASH2), 4000
    inputs = (want[name].expand(count, *want[name].shape).contiguous() for name in ("hidden", "base_logits", "anchor"))
    params = [dspark.SamplingParams(temperature=2, seed=seed) for seed in range(count)]
    draft = dspark.Drafter.load(DFLASH2, target=TARGET).head.sample(*inputs, params, positions=[12] * count)
    follows_greedy = torch.ones(count, dtype=torch.bool)
    for depth, expected in enumerate(want["probabilities"][:2]):
        tokens, claimed = draft.tokens[follows_greedy, depth], (draft.logits[follows_greedy, depth] / 2).softmax(-1)
        torch.testing.assert_close(claimed, expected.expand_as(claimed), atol=1e-4, rtol=0)
        shares = torch.bincount(tokens, minlength=len(expected)) / len(tokens)
        assert expected[tokens].all() and (shares - expected).abs().max() < 2.5 / len(tokens) ** 0.5
        follows_greedy &= draft.tokens[:, depth] == want["tokens"][depth]


def test_dflash2s_convolutions_stay_within_each_requests_block():
    drafter, want = dspark.Drafter.load(DFLASH2, target=TARGET), first_round(DFLASH2)
    rows = len(want["features"])
    drafter.extend([0, 1], want["features"], [3, rows], starts=[0, 0])
    draft = drafter.propose([0, 1], [7, int(want["anchor"])], greedy())
    torch.testing.assert_close(draft.hidden[1], want["hidden"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("key", "value"),
    [("conv_group_size", 5), ("conv_kernel_size", 0), ("selector_top_k", 0), ("selector_top_k", 145), ("use_hc", True)],
)
def test_a_dflash2_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, key, value):
    shutil.copytree(DFLASH2, tmp_path, dirs_exist_ok=True)
    nested = json.loads((DFLASH2 / "config.json").read_text())["dflash_config"]
    edit_json(tmp_path / "config.json", dflash_config=nested | {key: value})
    with pytest.raises(dspark.Error, match=key):
        dspark.Drafter.load(tmp_path, target=TARGET)


@pytest.mark.parametrize("name", ["lfm2-dspark", "speculators-dflash", "speculators-dflash2", "zlab-dflash2"])
@pytest.mark.parametrize("params", [greedy(40), dspark.SamplingParams(seed=0, max_tokens=40)])
def test_a_drafter_that_borrows_leaves_its_targets_answers_unchanged(name, params):
    plain, drafted = (dspark.LLM(TARGET, drafter=each, schedule="block") for each in (None, FIXTURES / name))
    prompts = [[5, 6, 7], list(range(3, 40))]
    answers = [[each.token_ids for each in llm.generate(prompts, params)] for llm in (plain, drafted)]
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"dflash_config": KEYS | {"attention_value_scale": 0.5}}, "attention_value_scale"),
        ({"dflash_config": KEYS | {"something_new": "on"}}, "something_new"),
        ({"dflash_config": KEYS | {"attention_mode": "mla"}}, "attention_mode"),
        ({"dflash_config": KEYS | {"projector_type": "domino"}}, "domino"),
        ({"dflash_config": KEYS | {"shift_label": True}}, "shift_label"),
        ({"use_gemma_norm": True}, "use_gemma_norm"),
        ({"architectures": ["DFlash2BeamDraftModel"]}, "DFlash2BeamDraftModel"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"logit_scale": 0.25}, "logit_scale"),
        ({"fc_layernorm": True}, "fc_layernorm"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
    ],
)
def test_an_unknown_key_that_may_change_the_arithmetic_is_refused(tmp_path, changes, named):
    dflash_variant(tmp_path, "a soft cap of 0", **changes)
    with pytest.raises(dspark.errors.Unsupported, match=named):
        dspark.Drafter.load(tmp_path, target=TARGET)


def test_records_and_options_that_are_off_are_passed_over(tmp_path):
    records = {"_name_or_path": "x", "comment": "ours", "global_step": 900, "learning_rate": 1e-4, "max_length": 20}
    off = {"logit_scale": 1.0, "fc_layernorm": False, "is_neox_style": True, "num_kv_shared_layers": 0, "conv": None}
    assert_drafts_as(tmp_path, dflash_variant(tmp_path, "a soft cap of 0", **records, **off))


def test_a_drafter_of_our_version_1_is_read_as_it_was_trained(tmp_path):
    """That version took sliding layers to be two-sided, and read no factors, so its training did the same."""
    unread = {"is_causal": None, "output_multiplier": 3.0, "logit_scale": 2.0, "dspark": {"format_version": 1}}
    assert_drafts_as(tmp_path, dflash_variant(tmp_path, "is_causal false", **unread))
    shutil.copytree(FIXTURES / "speculators-dspark-skip-anchor", tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", sample_from_anchor=None, dspark={"format_version": 1})
    assert dspark.Drafter.load(tmp_path).num_drafts == json.loads((tmp_path / "config.json").read_text())["block_size"]
