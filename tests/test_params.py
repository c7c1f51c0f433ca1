"""Options mean what they mean in vLLM, and the model's own defaults apply."""

import asyncio
import math
import shutil

import numpy as np
import pandas
import pytest
import torch
import transformers
from toys import chain, edit_json, greedy, toy_llm

import dspark
from dspark import SamplingParams
from dspark._generation.llm import pipeline_of

CYCLE = chain([0, 1, 2, 0], 3)


@pytest.fixture
def with_generation_config(tiny_folder, tmp_path):
    def make(**keys):
        shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
        edit_json(tmp_path / "generation_config.json", **keys)
        return tmp_path

    return make


def test_a_seed_of_minus_one_is_no_seed():
    answers = toy_llm(np.zeros(50)).generate([[0]] * 5, SamplingParams(seed=-1, max_tokens=20))
    assert len({tuple(answer.token_ids) for answer in answers}) == 5


def test_no_max_tokens_is_up_to_the_context():
    (answer,) = toy_llm(CYCLE, "copy", max_positions=400).generate([0] * 7, greedy(None))
    assert (len(answer.token_ids), answer.prompt_tokens, answer.finish_reason, answer.error) == (393, 7, "length", None)


def test_logprobs_of_minus_one_is_all():
    (answer,) = toy_llm(np.log([0.5, 0.3, 0.2])).generate([0], greedy(1, logprobs=-1))
    assert answer.logprobs == [pytest.approx({0: math.log(0.5), 1: math.log(0.3), 2: math.log(0.2)})]


def test_min_tokens_masks_the_end_token_even_when_it_is_ignored(tiny_folder, with_generation_config):
    (first,) = dspark.LLM(tiny_folder, drafter=None).generate([1], greedy(1))[0].token_ids
    llm = dspark.LLM(with_generation_config(eos_token_id=first), drafter=None)
    assert llm.generate([1], greedy(3, ignore_eos=True))[0].token_ids[0] == first
    assert first not in llm.generate([1], greedy(3, ignore_eos=True, min_tokens=3))[0].token_ids


@pytest.mark.parametrize("name", ["ignore_eos", "skip_special_tokens"])
def test_the_string_false_is_not_taken_for_true(name):
    with pytest.raises(ValueError, match=f"{name} must be True or False"):
        SamplingParams(**{name: "false"})


def test_an_answer_that_memory_cuts_short_says_so(tiny_folder):
    page_bytes = 32 * pipeline_of(dspark.LLM(tiny_folder, drafter=None)).model.target.token_bytes
    llm = dspark.LLM(tiny_folder, drafter=None, kv_cache_bytes=page_bytes)
    cut, whole = llm.generate([[1, 2]] * 2, [greedy(100), greedy(30)])
    assert (len(cut.token_ids), cut.finish_reason, whole.finish_reason, whole.error) == (30, "length", "length", None)
    assert "cut at 32 tokens" in cut.error and "raise kv_cache_bytes" in cut.error
    with pytest.raises(ValueError, match="raise kv_cache_bytes"):
        llm.generate([1] * 40)
    assert dspark.LLM(tiny_folder, drafter=None, max_context=32).generate([1], greedy(100))[0].error is None


@pytest.mark.parametrize(
    "name", ["schedule", "drafter", "max_batch", "max_context", "dtype", "tokenizer", "default_params"]
)
def test_a_setting_cannot_seem_to_change(name):
    llm = toy_llm(CYCLE, "copy")
    before = repr(llm)
    with pytest.raises(dspark.Error, match=f"{name} cannot be changed"):
        setattr(llm, name, "fixed:1")
    assert repr(llm) == before


@pytest.mark.parametrize("runtime", ["native", "torch", "loaded"])
def test_the_models_sampling_defaults_apply_unless_params_are_given(with_generation_config, runtime):
    folder = with_generation_config(do_sample=True, top_k=20, temperature=5.0, max_new_tokens=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    llm = dspark.LLM(model, drafter=None) if runtime == "loaded" else dspark.LLM(folder, drafter=None, runtime=runtime)
    assert llm.default_params == SamplingParams(top_k=20, temperature=5, max_tokens=1)
    likeliest = set(model(torch.tensor([[1]])).logits[0, 0].topk(20).indices.tolist())

    def first_tokens(*params):
        return {token for answer in llm.generate([[1]] * 100, *params) for token in answer.token_ids}

    assert len(first_tokens()) > 10 and first_tokens() <= likeliest
    assert not first_tokens(SamplingParams(temperature=5, max_tokens=1)) <= likeliest


def test_every_way_in_takes_the_defaults(smol_folder, tmp_path):
    for file in smol_folder.iterdir():
        if file.name != "generation_config.json":
            (tmp_path / file.name).symlink_to(file)
    (tmp_path / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 3}')
    llm = dspark.LLM(tmp_path, drafter=None)
    (expected,) = llm.chat("Count to ten.", greedy(3))

    async def streamed():
        return [delta async for delta in llm.astream("Count to ten.")]

    llm.engine.add(llm.tokenizer.encode_chat("Count to ten."))
    stepped = [delta for _ in range(4) for delta in llm.engine.step()]
    for deltas in (llm.chat("Count to ten."), llm.stream("Count to ten."), asyncio.run(streamed()), stepped):
        assert "".join(delta.text for delta in deltas) == expected.text


@pytest.mark.parametrize(
    "keys",
    [
        {"repetition_penalty": 3.0},
        {"suppress_tokens": [*range(80), 5000]},
        {"eos_token_id": list(range(150)), "min_new_tokens": 5},
    ],
)
def test_defaults_give_what_generate_gives(with_generation_config, keys):
    folder = with_generation_config(do_sample=False, max_new_tokens=20, **keys)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([[1, 2]]))[0, 2:]
    assert dspark.LLM(folder, drafter="copy").generate([1, 2])[0].token_ids == expected.tolist()


def test_a_default_that_cannot_apply_is_named_and_the_rest_apply(with_generation_config):
    with pytest.warns(UserWarning, match="no_repeat_ngram_size=3, top_p=7"):
        llm = dspark.LLM(with_generation_config(no_repeat_ngram_size=3, top_p=7, top_k=4), drafter=None)
    assert llm.default_params == SamplingParams(top_k=4)


def test_the_tokenizer_and_the_prompts_length(smol, smol_torch):
    text, theirs = "Naïve <|im_end|> 2 + 2", smol_torch[1]
    assert smol.tokenizer.encode(text) == theirs.encode(text)
    assert smol.tokenizer.decode(theirs.encode(text)) == text
    chat = theirs.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    assert smol.chat("Hi", greedy(1))[0].prompt_tokens == len(chat)


def test_end_tokens_come_from_the_generation_config_if_there_is_one(tiny_folder, with_generation_config):
    (first,) = dspark.LLM(tiny_folder, drafter=None).generate([1], greedy(1))[0].token_ids
    folder = with_generation_config(_from_model_config=False)
    edit_json(folder / "config.json", eos_token_id=first)
    for length in (4, 1):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert model.generate(torch.tensor([[1]]), max_new_tokens=4).shape[1] - 1 == length
        assert len(dspark.LLM(folder, drafter=None).generate([1], greedy(4))[0].token_ids) == length
        (folder / "generation_config.json").unlink(missing_ok=True)


def test_a_table_is_not_taken_for_its_columns_names(smol):
    with pytest.raises(ValueError, match="pass one column"):
        smol.chat(pandas.DataFrame({"prompt": ["a", "b"]}))
