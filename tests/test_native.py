"""The native runtime against transformers."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import FIXTURES, greedy, table_drafter, toy_llm, with_poisoned_token

import dspark
from dspark._generation.engine import Request
from dspark._generation.llm import pipeline_of
from dspark._generation.results import total

PROMPT = np.random.default_rng(0).integers(160, size=300).tolist()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 500.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def logit_error(llm, model, prompt, count=12):
    """The largest difference over some decoded positions, from a pass with no cache."""
    rows = []
    (answer,) = llm.generate(
        prompt, greedy(count, ignore_eos=True, logits_processors=[lambda _, row: rows.append(row) or row])
    )
    with torch.no_grad():
        expected = model(torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, -count:]
    return np.abs(np.array(rows) - expected.numpy()).max()


def native(folder, **options):
    return dspark.LLM(folder, **{"drafter": None, "runtime": "native", "dtype": "float32"} | options)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 4}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}),
        ("qwen2", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2}),
        ("qwen3", {"head_dim": 20, "num_key_value_heads": 1}),
        ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    ],
)
def test_logits_match_transformers(tiny, tmp_path, kind, changes):
    model = tiny(kind, **changes)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert logit_error(native(tmp_path), model, PROMPT) < 1e-3


def saved_as(model, dtype, folder):
    """Returns the model in float32 again, with the weights as they were saved."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder)
    return model.float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_are_read_exactly(tiny, tmp_path, dtype):
    model = saved_as(tiny("llama"), dtype, tmp_path)
    assert logit_error(native(tmp_path), model, PROMPT) < 1e-3


def test_smollm2_logits_match_transformers(smol, smol_torch):
    assert logit_error(smol, smol_torch[0], smol.tokenizer.encode_chat("Explain why the sky is blue."), 24) < 1e-3


def test_the_older_spelling_of_rope_settings(tiny, tmp_path):
    model = tiny("llama", rope_parameters=LLAMA3)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert logit_error(native(tmp_path), model, PROMPT) < 1e-3


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}}, "dynamic"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("gpt_neox", {}, "gpt_neox"),
    ],
)
def test_what_native_lacks_is_refused_by_name_or_run_on_torch(tiny, tmp_path, monkeypatch, kind, changes, name):
    model = tiny(kind, **changes)
    model.save_pretrained(tmp_path)
    with pytest.raises(dspark.Error, match=name):
        native(tmp_path)
    llm = dspark.LLM(tmp_path, drafter=None)
    assert llm.runtime == "torch"
    assert logit_error(llm, model, PROMPT[:20], 4) < 1e-3
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(dspark.Error, match=rf"{name}.*\[torch\]"):
        dspark.LLM(tmp_path, drafter=None)


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_features_are_the_outputs_of_the_named_layers(tiny, tmp_path, runtime):
    """Layer i adds exactly 1 to every channel and the embedding is -1, so what leaves layer i is i."""
    model = tiny("llama", mlp_bias=True)
    with torch.no_grad():
        model.model.embed_tokens.weight.fill_(-1)
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_(), layer.mlp.down_proj.bias.fill_(1)
    model.save_pretrained(tmp_path)
    engine = pipeline_of(dspark.LLM(tmp_path, drafter=None, runtime=runtime)).new_engine(None, layer_ids=[-1, 1, 3])
    ((_, (delta,)),) = engine.caller("inline", keep_features=True).run([Request([5, 6], greedy(1))], 1)
    assert (delta._features.reshape(2, 3, 48) == np.array([-1, 1, 3])[:, None]).all()


@pytest.mark.parametrize(("runtime", "kind"), [("native", "llama"), ("torch", "llama"), ("torch", "gpt2")])
def test_the_last_layer_is_tapped_after_the_final_norm(tiny, tmp_path, runtime, kind):
    model, prompt = tiny(kind), PROMPT[:40]
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        states = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    last = model.config.num_hidden_layers - 1
    llm = dspark.LLM(tmp_path, drafter=None, runtime=runtime, dtype="float32")
    engine = pipeline_of(llm).new_engine(None, layer_ids=[last - 1, last])
    ((_, (delta,)),) = engine.caller("inline", keep_features=True).run([Request(prompt, greedy(1))], 1)
    expected = torch.cat(states[-2:], -1)[0].numpy()
    np.testing.assert_allclose(delta._features.reshape(expected.shape), expected, atol=1e-3)
    with pytest.raises(dspark.Error, match=f"offers -1 to {last},"):
        pipeline_of(llm).new_engine(None, layer_ids=[last + 1])


def knowing_drafter(folder, answers):
    """Proposes what followed each token in those answers, which is right often, but not always."""
    table = np.zeros((160, 160))
    for answer in answers:
        table[answer.token_ids[:-1], answer.token_ids[1:]] += 20
    return table_drafter(folder, table, hidden=48)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 3}, {"seed": 3, "temperature": 0.7, "top_p": 0.9}])
def test_output_is_bit_identical_for_every_drafter_schedule_batch_and_thread_count(
    tiny_folder, tmp_path, dtype, options
):
    prompts = [PROMPT[:length] for length in (300, 1, 37, 64)]
    params = dspark.SamplingParams(max_tokens=50, logprobs=1, **options)
    alone = native(tiny_folder, dtype=dtype, threads=1, max_batch=1, prefix_cache=False).generate(prompts, params)
    for drafter in ("copy", FIXTURES / "qwen3-markov", knowing_drafter(tmp_path, alone)):
        for schedule, threads, batch in [("fixed:7", 2, 4), ("auto", 1, 2), ("lagged", 3, 1), ("threshold:0.2", 2, 3)]:
            llm = native(tiny_folder, dtype=dtype, drafter=drafter, schedule=schedule, threads=threads, max_batch=batch)
            answers = llm.generate(prompts, params)
            assert [(a.token_ids, a.logprobs) for a in answers] == [(a.token_ids, a.logprobs) for a in alone]
            if drafter == tmp_path and schedule == "fixed:7":
                stats = total(answer.stats for answer in answers)
                assert 0 < stats.accepted < stats.verified


@pytest.mark.parametrize("runtime", ["native", "torch"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_rejected_draft_that_is_not_a_number_has_no_effect(tiny, tmp_path, runtime, value):
    model, poisoned = with_poisoned_token(tiny("llama"), tmp_path, value)
    options = {"runtime": runtime, "schedule": "fixed:7"}
    (plain,) = dspark.LLM(model, drafter=None, **options).generate([1, 2, 3], greedy(12))
    (answer,) = dspark.LLM(model, drafter=poisoned, **options).generate([1, 2, 3], greedy(12))
    assert (answer.token_ids, answer.finish_reason) == (plain.token_ids, "length")
    assert answer.stats.verified > 0
    # A row that does see it still fails.
    assert dspark.LLM(model, drafter=None, **options).generate([1, 159, 3], greedy(2))[0].finish_reason == "error"


def test_logprobs_are_computed_with_the_chosen_instruction_set(monkeypatch):
    """The sets add in different orders, so they round differently."""
    table = np.random.default_rng(0).normal(size=(50, 50, 50)) * 3

    def logprobs():
        llm = toy_llm(table, threads=1)
        return pipeline_of(llm).model.backend.details, llm.generate([0], dspark.SamplingParams(seed=0, logprobs=0))[
            0
        ].logprobs

    best, expected = logprobs()
    monkeypatch.setenv("DSPARK_SIMD", "portable")
    chosen, found = logprobs()
    assert (found == expected) == (chosen == best)
    assert found == [pytest.approx(entry, abs=1e-5) for entry in expected]


def test_lengths_that_differ_within_a_round(tiny_folder):
    prompts, drafter = [PROMPT[:length] for length in (9, 20, 31, 33)], FIXTURES / "qwen3-markov"
    llm = native(tiny_folder, drafter=drafter, schedule=lambda survival, _: [0, 7, 3, 0][: len(survival)])
    answers = llm.generate(prompts, greedy(logprobs=1))
    assert [answer.logprobs for answer in answers] == [
        native(tiny_folder).generate(p, greedy(logprobs=1))[0].logprobs for p in prompts
    ]
    assert answers[0].stats.verified == 0 < answers[2].stats.verified < answers[1].stats.verified


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 5}])
def test_smollm2_writes_the_same_with_and_without_the_bundled_drafter(smol, options):
    prompts = ["Explain why the sky is blue.", "Write a Python function that reverses a list.", "What is 12 times 7?"]
    params = dspark.SamplingParams(max_tokens=40, **options)
    plain = [answer.token_ids for answer in dspark.LLM(drafter=None, threads=1, max_batch=1).chat(prompts, params)]
    assert [answer.token_ids for answer in smol.chat(prompts, params)] == plain
    answers = dspark.LLM(schedule="fixed:7", threads=2, max_batch=1).chat(prompts, params)
    assert [answer.token_ids for answer in answers] == plain
    assert total(answer.stats for answer in answers).accepted_length > 1.5


def test_a_long_prompt_gets_logits_for_its_last_row_only(tiny, tmp_path):
    """All its rows' logits would take 19 GB."""
    sizes = {"vocab_size": 151_936, "hidden_size": 8, "num_hidden_layers": 1, "max_position_embeddings": 32_768}
    tiny("llama", num_attention_heads=1, num_key_value_heads=1, **sizes).save_pretrained(tmp_path)
    script = f"""
import dspark, pathlib
llm = dspark.LLM({str(tmp_path)!r}, drafter=None)
print(len(llm.generate(list(range(32_000)), dspark.SamplingParams(max_tokens=2))[0].token_ids))
status = pathlib.Path("/proc/self/status")
print(status.read_text().split("VmHWM:")[1].split()[0] if status.exists() else 0)
"""
    tokens, peak_kb = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert tokens == 2
    assert peak_kb < 200_000


def test_bf16_dot_products_round_activations_and_keep_output_the_same_with_any_drafter(tiny, tmp_path, monkeypatch):
    model = saved_as(tiny("llama"), torch.bfloat16, tmp_path / "bf16")
    model.save_pretrained(tmp_path / "f32")
    monkeypatch.setenv("DSPARK_SIMD", "portable")

    def answers(folder, **options):
        llm = native(tmp_path / folder, dtype="bfloat16", **options)
        found = llm.generate([PROMPT[:length] for length in (70, 1, 37)], greedy(30, logprobs=1))
        return [(answer.token_ids, answer.logprobs) for answer in found]

    alone = answers("bf16", threads=1, max_batch=1)
    assert answers("bf16", threads=3, drafter=FIXTURES / "qwen3-markov", schedule="fixed:7") == alone
    assert answers("f32", threads=1) != alone
    ours = logit_error(native(tmp_path / "bf16", dtype="bfloat16", threads=1), model, PROMPT)
    with torch.no_grad():
        narrow = type(model).from_pretrained(tmp_path / "bf16", dtype="bfloat16")
        theirs = (model(torch.tensor([PROMPT])).logits - narrow(torch.tensor([PROMPT])).logits)[0, -12:].abs().max()
    assert ours < 2 * theirs


@pytest.mark.skipif(sys.platform == "win32", reason="symbols are in a file of their own there")
def test_every_multiply_add_is_inlined():
    """A kernel that is compiled without its instruction set is still right, but calls a function for each vector."""
    built = Path(dspark._core.__file__).read_bytes()
    # Every scheme of mangling puts a name's length before it. Without symbols, the search below would find nothing.
    assert re.search(rb"11dspark_core7backend3cpu", built), "the extension has no symbols; build it without stripping"
    assert not re.findall(rb"_mm(?:256|512)_fmadd_ps", built)
