"""llama.cpp decodes with our exports, and we with its files: the outside proof of our layouts and of our arithmetic."""

import os
import subprocess
import unicodedata
import warnings
from math import exp
from pathlib import Path
from statistics import fmean

import pytest
from families import FAMILIES, build
from llama_tools import convert, convert_random_model, next_token_logprobs, server

import dspark
from dspark._loading.model_files import ModelFiles
from dspark._text.prompts import SAMPLE_PROMPTS

SOURCE = Path(os.environ["LLAMA_CPP"])
TOKENS = 96


@pytest.mark.parametrize("form", ["deepspec", "speculators"])
def test_its_accepted_length_is_ours(smol_folder, sixteen_bits, exports, tmp_path, form):
    llm = dspark.LLM(drafter=exports[form], schedule="fixed:7")
    prompts = [llm.tokenizer.encode_chat(prompt) for prompt in SAMPLE_PROMPTS]
    answers = llm.generate(prompts, dspark.SamplingParams(temperature=0, max_tokens=TOKENS))
    ours = dspark._generation.results.total(answer.stats for answer in answers).accepted_length

    drafter = convert(
        SOURCE / "convert_hf_to_gguf.py",
        exports[form],
        tmp_path / "drafter.gguf",
        "f16",
        "--target-model-dir",
        smol_folder,
    )
    drafting = ["-md", drafter, "--spec-type", "draft-dspark", "--spec-draft-n-max", "7", "--spec-draft-p-min", "0"]
    with server(SOURCE / "build/bin/llama-server", "-m", sixteen_bits, "--parallel", "1", *drafting) as call:
        settings = {"n_predict": TOKENS, "temperature": 0, "cache_prompt": False}
        timings = [call("completion", {"prompt": prompt, **settings})["timings"] for prompt in prompts]
    emitted = sum(each["predicted_n"] - 1 for each in timings)
    theirs = emitted / (emitted - sum(each["draft_n_accepted"] for each in timings))
    print(f"{form}: accepted length {theirs:.3f} in llama.cpp, {ours:.3f} in dspark")
    assert ours > 1.5 and theirs == pytest.approx(ours, rel=0.1)


@pytest.mark.parametrize("name", ["gemma-4", "llama-bpe", "llama-spm", "qwen2", "qwen35"])
def test_its_real_vocabularies_give_the_ids_that_it_expects(name):
    file = SOURCE / f"models/ggml-vocab-{name}.gguf"
    tokenizer = ModelFiles.find(file).read_tokenizer()
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    for text, ids in zip(texts, expected, strict=True):
        # Qwen's own tokenizer first composes a letter with its accents, as ours does and llama.cpp's does not.
        if not name.startswith("qwen") or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text, add_special_tokens=False) == ids, text


@pytest.fixture(scope="module")
def sixteen_bits(smol_folder, tmp_path_factory):
    return convert(SOURCE / "convert_hf_to_gguf.py", smol_folder, tmp_path_factory.mktemp("gguf") / "smol.gguf")


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q2_K"])
@pytest.mark.filterwarnings("ignore:.*no fast kernel")
def test_its_quantisers_split_files_give_its_probabilities_here(sixteen_bits, tmp_path, kind):
    whole, programs = tmp_path / "whole.gguf", SOURCE / "build/bin"
    subprocess.run([programs / "llama-quantize", sixteen_bits, whole, kind], check=True, capture_output=True)
    subprocess.run([programs / "llama-gguf-split", whole, tmp_path / "part"], check=True, capture_output=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*other weights")
        llm = dspark.LLM(tmp_path / "part-00001-of-00003.gguf")
    distances = []
    with server(programs / "llama-server", "-m", whole, "--parallel", "1") as call:
        for prompt in SAMPLE_PROMPTS:
            ids = llm.tokenizer.encode_chat(prompt)
            text = call("apply-template", {"messages": [{"role": "user", "content": prompt}]})["prompt"]
            assert call("tokenize", {"content": text, "parse_special": True})["tokens"] == ids
            (theirs,) = call("completion", {"prompt": ids, "n_predict": 1, "n_probs": 10})["completion_probabilities"]
            (ours,) = llm.generate(ids, dspark.SamplingParams(max_tokens=1, temperature=0, logprobs=-1))[0].logprobs
            distances.append(sum(abs(exp(each["logprob"]) - exp(ours[each["id"]])) for each in theirs["top_logprobs"]))
    print(f"{kind}: the ten likeliest tokens differ by {fmean(distances):.3f} in all")
    assert fmean(distances) < (0.01 if kind == "F16" else 0.15)


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "gpt-2", "starcoder", "refact", "deepseek-coder"])
def test_its_sample_vocabularies_give_the_ids_that_it_recorded_from_transformers(name):
    file = SOURCE / "models" / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    tokenizer = ModelFiles.find(file).read_tokenizer()
    assert len(texts) > 40 and [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected


@pytest.mark.parametrize("family", ["Ministral 3", "Gemma 4 26B", "Qwen3-MoE", "LFM2-MoE", "Qwen3.5", "Qwen3.5-MoE"])
def test_its_quantised_files_of_each_kind_of_layer_give_its_probabilities_here(tmp_path, family):
    # Every row is whole blocks of the K types. All experts are chosen, so that rounding cannot change a choice.
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 256)
    sizes |= {"shared_expert_intermediate_size": 256, "head_dim": 64, "global_head_dim": 128, "initializer_range": 0.03}
    sizes |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 64)
    sizes |= dict.fromkeys(("num_experts", "num_experts_per_tok", "top_k_experts"), 3)
    known = {"hidden_size", "intermediate_size", "initializer_range", *FAMILIES[family][1]}
    changes = {key: size for key, size in sizes.items() if key in known}
    model = build(family, vocab_size=257 if "Gemma" in family else 260, **changes)
    whole, file = convert_random_model(SOURCE / "convert_hf_to_gguf.py", model, tmp_path, "f16"), tmp_path / "q.gguf"
    subprocess.run([SOURCE / "build/bin/llama-quantize", whole, file, "Q4_K_M"], check=True, capture_output=True)
    prompts = [list(range(length)) for length in (2, 30, 100)]
    theirs = next_token_logprobs(SOURCE / "build/bin/llama-server", file, prompts)
    ours = dspark.LLM(file, drafter=None).generate(prompts, dspark.SamplingParams(max_tokens=1, logprobs=-1))
    distance = fmean(abs(a.logprobs[0][token] - b[token]) for a, b in zip(ours, theirs, strict=True) for token in b)
    print(f"{family}: log-probabilities differ by {distance:.3f}")
    assert distance < 0.1
