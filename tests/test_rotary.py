"""Every rotary type gives the text of `generate`, across the length at which some of them change."""

import copy
import json

import pytest
import torch
import transformers
from generating import DRAFTING, PLAIN, answers, custom_generated, generated
from toys import FIXTURES, greedy
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import dspark
from dspark._generation.llm import pipeline_of
from dspark._support.targets import Segment

pytestmark = pytest.mark.filterwarnings("error:transformers decodes")

SWITCH = 16
ORIGINAL = {"original_max_position_embeddings": SWITCH}
PARAMETERS = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 32.0},
    "yarn": ORIGINAL | {"factor": 32.0},
    "longrope": ORIGINAL | {"factor": 32.0, "short_factor": [1.0] * 6, "long_factor": [2.0, 3.0, 4.0, 8.0, 12.0, 16.0]},
    "llama3": ORIGINAL | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "proportional": {"partial_rotary_factor": 0.5},
}
LOOP = [5, 9, 7, 3]
PROMPTS = [LOOP, LOOP * 3, LOOP * 4, [*LOOP * 4, 5], LOOP * 70]
"""One ends before the switch, one crosses it, two start on either side of it, and the last is cut into chunks."""
COUNT = 8
CHANGING = [("llama", "dynamic"), ("llama", "longrope"), ("phi3", "longrope"), ("phimoe", "longrope")]


@pytest.fixture
def rotated(tiny):
    def make(kind, rope_type, **changes):
        rope = {"rope_type": rope_type, "rope_theta": 1e4, **PARAMETERS[rope_type]}
        if rope_type == "dynamic":
            changes["max_position_embeddings"] = SWITCH
        if kind.startswith("phi"):
            changes |= ORIGINAL
        if kind == "phimoe":
            rope |= {"short_mscale": 1.1, "long_mscale": 1.4}
            changes["num_local_experts"] = 4
        return tiny(kind, **{"num_hidden_layers": 2, "rope_parameters": rope} | changes)

    return make


def texts(model, prompts, count=COUNT):
    """Each prompt gets a fresh model, since dynamic scaling keeps the frequencies of the longest text so far."""
    return [generated(copy.deepcopy(model), prompt, count) for prompt in prompts]


@pytest.mark.parametrize(
    ("kind", "rope_type"), sorted({*(("llama", name) for name in ["default", *ROPE_INIT_FUNCTIONS]), *CHANGING})
)
def test_a_rotary_type_gives_the_text_of_generate(rotated, tmp_path, kind, rope_type):
    model = rotated(kind, rope_type)
    model.save_pretrained(tmp_path)
    expected = texts(model, PROMPTS)
    for source in (model, tmp_path):
        for options in (PLAIN, DRAFTING):
            assert answers(dspark.LLM(source, threads=1, **options), PROMPTS, COUNT) == expected
    assert [custom_generated(model, prompt, COUNT) for prompt in PROMPTS] == expected


@pytest.mark.parametrize(("kind", "rope_type"), CHANGING)
@pytest.mark.parametrize("accepted", [0, 1, 2, 4])
def test_drafts_that_cross_the_switch_are_rolled_back_exactly(rotated, kind, rope_type, accepted):
    model, prompt = rotated(kind, rope_type), [*LOOP * 3, 5]
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    reference = copy.deepcopy(model).generate(torch.tensor([prompt]), **options)
    text, expected = reference.sequences[0].tolist(), torch.cat(reference.logits)
    target = pipeline_of(dspark.LLM(model, **PLAIN)).model.target
    target.forward([Segment(1, 0, prompt, 1)], [])
    for start in range(len(prompt), len(prompt) + 6, 1 + accepted):
        rows = text[start : start + 1 + accepted] + [100] * (4 - accepted)
        logits, features = target.forward([Segment(1, start, rows, 5)], [0])
        step = start + 1 - len(prompt)
        torch.testing.assert_close(logits[: 1 + accepted], expected[step : step + 1 + accepted], atol=1e-4, rtol=0)
        assert features.shape == (5, 48)


@pytest.mark.parametrize(("kind", "rope_type"), CHANGING[:3])
def test_a_preempted_request_goes_on_with_the_same_text(rotated, kind, rope_type):
    model, prompts = rotated(kind, rope_type), [LOOP * 3, LOOP * 5, [3, *LOOP * 3]]
    token_bytes = pipeline_of(dspark.LLM(model, **PLAIN)).model.target.token_bytes
    llm = dspark.LLM(model, kv_cache_bytes=112 * token_bytes, threads=1, **PLAIN)
    assert answers(llm, prompts, 40) == texts(model, prompts, 40)
    assert llm.engine.usage()["preemptions"] > 0


@pytest.mark.parametrize(("kind", "rope_type"), CHANGING[::2])
def test_a_neural_drafter_does_not_change_the_text(rotated, kind, rope_type):
    model = rotated(kind, rope_type, num_hidden_layers=6)
    llm = dspark.LLM(model, drafter=FIXTURES / "qwen3-markov", schedule="fixed:3", threads=1)
    assert answers(llm, PROMPTS[1::3], COUNT) == texts(model, PROMPTS[1::3])


def test_longrope_still_verifies_a_block_in_one_pass_beyond_the_switch(rotated):
    model, passes = rotated("phi3", "longrope"), []
    target = pipeline_of(dspark.LLM(model, **PLAIN)).model.target
    target.forward([Segment(1, 0, LOOP * 5, 1)], [])
    model.register_forward_hook(lambda *_: passes.append(1))
    target.forward([Segment(1, 20, LOOP, 4)], [])
    assert len(passes) == 1


def test_dynamic_scaling_neither_reads_nor_leaves_the_frequencies_of_another_text(rotated):
    model = rotated("llama", "dynamic")
    expected, llm = texts(model, PROMPTS[2:4]), dspark.LLM(model, **DRAFTING)
    generated(model, PROMPTS[-1], 1)
    assert answers(llm, PROMPTS[2:4], COUNT) == expected
    assert generated(model, PROMPTS[2], COUNT) == expected[0]


def test_each_type_of_layer_may_have_its_own_rotation(tiny):
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 32.0},
    }
    changes = {"layer_types": list(rope), "num_hidden_layers": 2, "head_dim": 12, "sliding_window": 8}
    model = tiny("gemma3_text", rope_parameters=rope, max_position_embeddings=SWITCH, **changes)
    expected = texts(model, PROMPTS)
    assert answers(dspark.LLM(model, **DRAFTING), PROMPTS, COUNT) == expected


@pytest.mark.parametrize("options", [{"use_cache": False}, {"prefill_chunk_size": 4}, {}], ids=str)
def test_custom_generate_keeps_the_passes_that_transformers_was_asked_for(rotated, options):
    model, ids = (
        rotated("llama", "longrope"),
        torch.tensor([LOOP * 5, [0] * 8 * (not options) + LOOP * (5 if options else 3)]),
    )
    options = options | {"input_ids": ids, "attention_mask": (ids > 0).long(), "max_new_tokens": COUNT}
    with pytest.warns(UserWarning, match=f"beyond {SWITCH} tokens"):
        ours = model.generate(**options, custom_generate=dspark.generate, **DRAFTING)
    assert torch.equal(ours, model.generate(**options))


def test_qwens_yarn_recipe_raises_the_context(tiny, tmp_path):
    tiny("qwen2", max_position_embeddings=32).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {
        "rope_theta": 1e4,
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, prompt = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), list(range(1, 51))
    llm = dspark.LLM(tmp_path, runtime="torch", max_context=128, **DRAFTING)
    assert llm.generate(prompt, greedy(6))[0].token_ids == generated(model, prompt, 6)
    with pytest.raises(dspark.Error, match="128"):
        dspark.LLM(tmp_path, runtime="torch", max_context=129, **DRAFTING)
