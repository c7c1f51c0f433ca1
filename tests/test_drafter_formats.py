"""The options of published drafters' configs: each is honoured as its reference code does, or refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from toys import DFLASH_VARIANTS, FIXTURES, dflash_variant, edit_json, greedy

import dspark

TARGET = FIXTURES / "zlab-dflash" / "target"
KEYS = {"mask_token_id": 141, "target_layer_ids": [1, 3]}
SPECFORGE_KEYS = DFLASH_VARIANTS["SpecForge"]["dflash_config"]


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


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"dflash_config": KEYS | {"attention_value_scale": 0.5}}, "attention_value_scale"),
        ({"dflash_config": KEYS | {"something_new": "on"}}, "something_new"),
        ({"dflash_config": KEYS | {"attention_mode": "mla"}}, "attention_mode"),
        ({"dflash_config": KEYS | {"projector_type": "domino"}}, "domino"),
        ({"dflash_config": KEYS | {"shift_label": True}}, "shift_label"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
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
