"""Every published drafter layout, against its reference outputs."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from toys import FIXTURES, HIDDEN, as_zlab, drafter_parts, greedy, save_drafter

import dspark
from dspark import Drafter, SamplingParams

NAMES = sorted(folder.name for folder in FIXTURES.iterdir() if folder.is_dir())
MARKOV = FIXTURES / "qwen3-markov"


def load(name, **options):
    target = FIXTURES / name / "target"
    return Drafter.load(FIXTURES / name, target=target if target.exists() else None, **options)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def features(rows, seed=0):
    return torch.randn(rows, 144, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", NAMES)
def test_fixture(name):
    drafter, expected = load(name), load_file(FIXTURES / name / "expected.safetensors")
    offsets = load_file(FIXTURES / name / "model.safetensors").get("d2t")
    columns = slice(None) if offsets is None else offsets + torch.arange(len(offsets))
    for prefix in ("round0.", "round1."):
        want = {key.removeprefix(prefix): value for key, value in expected.items() if key.startswith(prefix)}
        drafter.extend([3], want["features"], [len(want["features"])])
        whole = drafter.propose([3], want["anchor"].reshape(1), greedy())
        head = drafter.head.sample(want["hidden"][None], want["base_logits"][None], want["anchor"].reshape(1), greedy())
        for draft in (whole, head):
            assert draft.tokens[0].tolist() == want["tokens"].tolist()
            close(draft.hidden[0], want["hidden"])
            close(draft.logits[0][:, columns], want["logits"])
            assert draft.logits.isfinite().sum() == want["logits"].isfinite().sum()
            assert (draft.confidence is None) == ("confidence" not in want)
            if "confidence" in want:
                close(draft.confidence[0], want["confidence"])


def test_every_fixture_is_here():
    assert len(NAMES) == 13


def test_layer_ids_name_the_states_that_the_features_came_from():
    expected = load_file(FIXTURES / "qwen3-plain-confidence" / "expected.safetensors")
    states = [expected["round0.target_states"][index + 1] for index in load("qwen3-plain-confidence").layer_ids]
    close(torch.cat(states, -1), expected["round0.features"])


def test_both_layer_numberings_give_the_same_layers(tmp_path):
    config, tensors = drafter_parts(6)
    speculators = config | {
        "speculators_model_type": "dspark",
        "transformer_layer_config": config,
        "aux_hidden_state_layer_ids": [2, 4],
        "target_layer_ids": None,
    }
    for each in (config, speculators):
        assert Drafter.load(save_drafter(tmp_path, each, tensors)).layer_ids == [1, 3]


@pytest.mark.parametrize(("from_anchor", "expected"), [(True, [1, 2, 3, 4]), (False, [2, 3, 4])])
def test_block_layouts(tmp_path, from_anchor, expected):
    """Slot k's base logits name token k + 1, so the drafts show which slots propose."""
    config, tensors = drafter_parts(6, head=None, block=4)
    drafter = Drafter.load(save_drafter(tmp_path, config | {"sample_from_anchor": from_anchor}, tensors))
    draft = drafter.head.sample(np.zeros((1, 4, HIDDEN), "f"), np.eye(6, dtype="f")[None, 1:5], [0], greedy())
    assert (drafter.num_drafts, draft.tokens.tolist()) == (len(expected), [expected])
    logits = np.eye(6, dtype="f")[[*expected, 5]]
    assert dspark.Verifier().verify(draft, [len(expected)], logits, greedy()).accepted == [len(expected)]


def test_requests_in_a_batch_draft_as_if_alone():
    together, counts = load("qwen3-markov"), [70, 1, 33]
    rows = features(sum(counts))
    together.extend([5, 0, 9], rows, counts)
    batch = together.propose([9, 5, 0], [7, 8, 9], greedy())
    for index, (part, anchor) in zip((1, 2, 0), zip(rows.split(counts), (8, 9, 7), strict=True), strict=True):
        alone = load("qwen3-markov")
        alone.extend([0], part, [len(part)])
        assert torch.equal(alone.propose([0], [anchor], greedy()).logits[0], batch.logits[index])


def test_starts_skip_rows_and_positions_rewind():
    drafter, rows = load("qwen3-markov"), features(40)
    drafter.extend([0], rows, [36])
    drafter.extend([1], torch.cat([rows[:30], features(9, seed=1)]), [39])
    drafter.propose([1], [5])
    drafter.extend([1], rows, [6], starts=[30], positions=[30])
    draft = drafter.propose([0, 1], [3, 3], greedy())
    assert torch.equal(draft.logits[0], draft.logits[1])


@pytest.mark.parametrize("name", ["qwen3-markov", "speculators-dspark"])
def test_a_gap_is_not_attended(name):
    """Rotary attention sees only distances, so a context after a gap drafts as it does from position 0."""
    drafter = load(name)
    rows = load_file(FIXTURES / name / "expected.safetensors")["round0.features"]
    drafter.extend([0, 1], rows, [len(rows)] * 2, starts=[0, 0], positions=[0, 100])
    draft = drafter.propose([0, 1], [3, 3], greedy())
    torch.testing.assert_close(draft.hidden[0], draft.hidden[1], atol=1e-3, rtol=0)


def test_a_released_slot_carries_nothing_over_and_frees_its_pages():
    drafter = load("qwen3-markov", kv_cache_bytes=2 * 2 * 2 * 16 * 32 * 4 * 2)
    drafter.extend([0], features(9), [9])
    fresh = drafter.propose([0], [3], greedy()).logits
    drafter.extend([0], features(40, seed=1), [40])
    with pytest.raises(dspark.Error, match="KV cache is full"):
        drafter.extend([1], features(9), [9])
    drafter.release([0])
    with pytest.raises(ValueError, match="no context"):
        drafter.propose([0], [3])
    drafter.extend([1, 0], features(9), [9, 9], starts=[0, 0])
    assert torch.equal(drafter.propose([0], [3], greedy()).logits, fresh)


def test_tokens_turn_copying_on(tmp_path):
    config, tensors = drafter_parts(9, draft_tokens=[0, 1], copy=True)
    tensors["copy_head.output_proj.bias"][0] = 100
    drafter, rows = Drafter.load(save_drafter(tmp_path, config, tensors)), np.ones((8, 16), "f")
    drafter.extend([0], rows, [4], tokens=[5, 6, 7, 8, 0, 0, 0, 0])
    drafter.extend([1], rows, [4])
    draft = drafter.propose([0, 1], [5, 5], SamplingParams(seed=0))
    assert draft.tokens[0].tolist() == [6, 7, 8, 5, 6, 7, 8]
    assert draft.logits[0].argmax(-1).tolist() == draft.tokens[0].tolist()
    assert draft.tokens[1].max() <= 1


def test_noise_is_fresh_in_each_call_unless_coupled():
    drafter = load("qwen3-markov")
    drafter.extend([0], features(9), [9])

    def blocks(**options):
        return {
            tuple(drafter.propose([0], [3], SamplingParams(temperature=5, **options)).tokens[0].tolist())
            for _ in range(5)
        }

    assert (len(blocks()), len(blocks(seed=1, rule="rejection")), len(blocks(seed=1))) == (5, 5, 1)


def test_every_published_config_is_understood(shared, tmp_path):
    # DeepSeek-V4's is a whole model's config, from which `test_own_heads.py` builds the drafter.
    refused = {"DeepSeek-V4-Flash-0731": "load it as the model"}
    for path in (shared / "configs").glob("*.json"):
        (tmp_path / "config.json").write_bytes(path.read_bytes())
        # A config that is understood gets as far as its weights.
        with pytest.raises(dspark.Error, match=refused.get(path.stem, "has no model.safetensors")):
            Drafter.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Eagle3DraftModel"], "speculators_model_type": "eagle3"}, "Eagle3"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "Eagle3"),
        ({"markov_head_type": "lstm"}, "lstm"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"hidden_size": 2**40}, "hidden_size"),
        ({"block_size": "seven"}, "block_size"),
        ({"mask_token_id": 160}, "mask_token_id"),
        ({"target_layer_ids": [4, 2, 0]}, "increasing"),
        ({"num_key_value_heads": 3}, "key-value heads"),
        ({"dspark": {"format_version": 99}}, "upgrade dspark"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, changes, message):
    shutil.copy(MARKOV / "model.safetensors", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((MARKOV / "config.json").read_text()) | changes))
    with pytest.raises(dspark.Error, match=message):
        Drafter.load(tmp_path)


@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen", "integer", "cut off"])
@pytest.mark.parametrize("role", ["drafter", "target"])
def test_a_damaged_checkpoint_is_named(tmp_path, tiny_folder, role, fault):
    source, name = (MARKOV, "norm.weight") if role == "drafter" else (tiny_folder, "model.norm.weight")
    shutil.copy(source / "config.json", tmp_path)
    tensors, file = load_file(source / "model.safetensors"), tmp_path / "model.safetensors"
    weight = tensors.pop(name)
    replacements = {
        "missing": {},
        "extra": {name: weight, f"spare.{name}": weight.clone()},
        "misshapen": {name: weight[1:].clone()},
        "integer": {name: weight.int()},
    }
    save_file(tensors | replacements.get(fault, {name: weight}), file)
    if fault == "cut off":
        file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(dspark.Error, match="model.safetensors" if fault == "cut off" else name):
        Drafter.load(tmp_path) if role == "drafter" else dspark.LLM(tmp_path, drafter=None, runtime="native")


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"hidden_size": 32}, "hidden_size"), ({"vocab_size": 128}, "vocab_size"), ({"num_hidden_layers": 4}, "layers")],
)
@pytest.mark.parametrize("loaded", [False, True])
def test_a_drafter_for_another_target_is_an_error(tiny, changes, message, loaded):
    with pytest.raises(ValueError, match=message):
        dspark.LLM(tiny("llama", **changes), drafter=Drafter.load(MARKOV) if loaded else MARKOV)


def test_a_drafter_that_borrows_needs_a_fitting_target(tmp_path, tiny_folder):
    folder = save_drafter(tmp_path, *as_zlab(*drafter_parts(6, head=None, confidence=False)))
    with pytest.raises(ValueError, match="pass target="):
        Drafter.load(folder)
    with pytest.raises(ValueError, match="embed_tokens of shape"):
        Drafter.load(folder, target=tiny_folder)
