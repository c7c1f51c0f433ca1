"""Quantising while loading, drafters at 8 bits, and the jobs on quantised targets."""

import json
import os
import shutil
import subprocess
import sys
import warnings

import pytest
from gguf_models import WIDE, Type, write
from test_native import PROMPT
from toys import FLAT_COST, edit_json, greedy

import dspark
from dspark._text.prompts import SAMPLE_PROMPTS

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of a process")


def logprobs(llm):
    return llm.generate(PROMPT[:40], greedy(4, logprobs=160))[0].logprobs


@pytest.mark.parametrize(("name", "kind"), [("q8_0", Type.Q8_0), ("Q4_0", Type.Q4_0)])
def test_weights_are_rounded_exactly_as_llama_cpp_rounds_them(tiny, tmp_path, name, kind):
    model = tiny("llama", **WIDE)
    model.save_pretrained(tmp_path / "model")
    sources = [tmp_path / "model", write(model, tmp_path / "floats.gguf")]
    file = write(model, tmp_path / "a.gguf", lambda tensor: kind if tensor.startswith("blk.") else Type.Q8_0)
    expected = logprobs(dspark.LLM(file, drafter=None))
    for source in sources:
        llm = dspark.LLM(source, quantization=name, drafter=None)
        assert llm.quantization == name.lower() and logprobs(llm) == expected
    default = dspark.LLM(tmp_path / "model", drafter=None)
    assert default.quantization is None and logprobs(default) != expected


def test_what_cannot_be_quantised_is_never_passed_over_in_silence(tiny, tmp_path):
    def load(kind="llama", *, options=None, **changes):
        tiny(kind, **changes).save_pretrained(tmp_path)
        return dspark.LLM(tmp_path, **{"drafter": None, "quantization": "q8_0"} | (options or {}))

    with pytest.warns(UserWarning, match=r"\d+% of the weights of .* are not quantised"):
        load(hidden_size=64, intermediate_size=72)
    with pytest.raises(dspark.Error, match="cannot be quantised"):
        load(hidden_size=48)
    with pytest.raises(dspark.Error, match=r"quantization needs the native runtime, but .*gpt_neox"):
        load("gpt_neox")
    with pytest.raises(ValueError, match="leave out runtime='torch'"):
        load(options={"runtime": "torch"})
    for name in ("q4_k_m", "int8", 4, True):
        with pytest.raises(ValueError, match="quantization must be 'q8_0', 'q4_0' or None"):
            load(options={"quantization": name})
    with pytest.raises(ValueError, match="a loaded model is not quantised"):
        dspark.LLM(tiny("llama"), quantization="q8_0")


@linux_only
def test_loading_holds_little_more_than_the_quantised_model(smol_folder, smol_gguf):
    """The 16-bit weights have 269 MB, and the file has 92. A forked child must be able to load too."""
    script = """
import os, pathlib, sys, dspark
from dspark import _core
status = lambda key: int(pathlib.Path("/proc/self/status").read_text().split(key + ":")[1].split()[0])
device, before = _core.Device("cpu", "auto", 2), status("VmRSS")
_core.NativeModel(device, *sys.argv[1:])
print(status("VmHWM") - before, flush=True)
if os.fork() == 0:
    _core.NativeModel(device, *sys.argv[1:])
    print("forked", flush=True)
    os._exit(0)
os.wait()
"""
    for arguments in ([smol_folder, "q4_0"], [smol_gguf]):
        growth_kb, forked = subprocess.check_output([sys.executable, "-c", script, *arguments], timeout=120).split()
        assert 90_000 < int(growth_kb) < 140_000 and forked == b"forked"


@pytest.fixture(scope="module")
def smol_q4(smol_gguf):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return dspark.LLM(smol_gguf, schedule="fixed:7")


def test_the_bundled_drafter_serves_the_quantised_model_without_a_warning(smol_q4, smol_gguf):
    prompt = "Write a Python function that checks whether a number is prime."
    (answer,), (plain,) = (llm.chat(prompt, greedy(60)) for llm in (smol_q4, dspark.LLM(smol_gguf, drafter=None)))
    assert smol_q4.drafter == "bundled" and "def is_prime" in answer.text
    assert answer.token_ids == plain.token_ids and answer.stats.accepted_length > 3
    assert dspark.Drafter.load("auto", target=smol_gguf).num_drafts == 7


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q5_0, Type.Q4_0, Type.Q4_1], ids=lambda kind: kind.name)
@pytest.mark.filterwarnings("ignore:.*no fast kernel")
def test_a_drafter_knows_its_target_in_any_type_and_still_tells_another(tiny, tmp_path, wide_drafter, kind):
    model, drafter = tiny("llama", **WIDE | {"num_hidden_layers": 5}), shutil.copytree(wide_drafter, tmp_path / "d")
    embedding = model.get_input_embeddings().weight.detach().clone()
    file = write(model, tmp_path / "a.gguf", kind)
    for row, is_other in ((160 // 64, False), (9, True)):
        record = {"format_version": 1, "target": "original", "target_sample": embedding[row, :16].tolist()}
        edit_json(drafter / "config.json", dspark=record)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dspark.LLM(file, drafter=drafter, cost=FLAT_COST)
        assert any("has other weights" in str(each.message) for each in caught) == is_other


@pytest.mark.skipif(os.environ.get("DSPARK_SIMD") == "portable", reason="floats are faster without vector kernels")
def test_llm_holds_its_drafter_at_8_bits_and_loses_no_acceptance(smol):
    as_stored = dspark.LLM(drafter=dspark.Drafter.load("auto"))
    eight_bits, floats = (dspark.evaluate(llm, SAMPLE_PROMPTS, greedy(32)).figures for llm in (smol, as_stored))
    assert eight_bits["ece"] != floats["ece"]
    assert eight_bits["accepted_length"] > 0.97 * floats["accepted_length"]


def test_doctor_eval_and_bench_take_quantised_targets(cli, smol_gguf, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(SAMPLE_PROMPTS[:2]))
    quick = ["--prompts", prompts, "--max-tokens", 16]
    status, output, _ = cli("doctor", "--model", smol_gguf, *quick)
    assert "q4_0 weights, float16 cache" in output and "no sign of a wrong target" in output
    status, output, errors = cli("eval", "--quantization", "q8_0", "--temperature", 0, "--json", *quick)
    assert (
        status == 0 and json.loads(output.splitlines()[-1])["accepted_length"] > 1.3 and "other weights" not in errors
    )
    status, output, _ = cli("bench", "--model", smol_gguf, "--users", 2, "--requests", 2, "--schedules", "auto", *quick)
    assert status == 0 and "(q4_0)" in output
