"""llama.cpp converts our exports and decodes with them: the outside proof of our layer numbers and block layout."""

import os
from pathlib import Path

import pytest
from llama_tools import convert, server

import dspark
from dspark._text.prompts import SAMPLE_PROMPTS

SOURCE = Path(os.environ["LLAMA_CPP"])
TOKENS = 96


@pytest.mark.parametrize("form", ["deepspec", "speculators"])
def test_its_accepted_length_is_ours(smol_folder, exports, tmp_path, form):
    llm = dspark.LLM(drafter=exports[form], schedule="fixed:7")
    prompts = [llm.tokenizer.encode_chat(prompt) for prompt in SAMPLE_PROMPTS]
    answers = llm.generate(prompts, dspark.SamplingParams(temperature=0, max_tokens=TOKENS))
    ours = dspark._generation.results.total(answer.stats for answer in answers).accepted_length

    target = convert(SOURCE / "convert_hf_to_gguf.py", smol_folder, tmp_path / "target.gguf")
    drafter = convert(
        SOURCE / "convert_hf_to_gguf.py",
        exports[form],
        tmp_path / "drafter.gguf",
        "f16",
        "--target-model-dir",
        smol_folder,
    )
    drafting = ["-md", drafter, "--spec-type", "draft-dspark", "--spec-draft-n-max", "7", "--spec-draft-p-min", "0"]
    with server(SOURCE / "build/bin/llama-server", "-m", target, "--parallel", "1", *drafting) as call:
        settings = {"n_predict": TOKENS, "temperature": 0, "cache_prompt": False}
        timings = [call("completion", {"prompt": prompt, **settings})["timings"] for prompt in prompts]
    emitted = sum(each["predicted_n"] - 1 for each in timings)
    theirs = emitted / (emitted - sum(each["draft_n_accepted"] for each in timings))
    print(f"{form}: accepted length {theirs:.3f} in llama.cpp, {ours:.3f} in dspark")
    assert ours > 1.5 and theirs == pytest.approx(ours, rel=0.1)
