"""GGUF files, as llama.cpp's `gguf` package writes and dequantises them, against transformers."""

import itertools
import re
import struct
import subprocess
import sys
import warnings

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf_models import WIDE, Type, write
from test_native import LLAMA3, PROMPT, YARN, logit_error
from toys import FIXTURES, FLAT_COST, greedy

import dspark
from dspark import SamplingParams

FAST = [Type.Q8_0, Type.Q4_0, Type.Q5_0, Type.Q4_K, Type.Q5_K, Type.Q6_K]
SLOW = [Type.Q4_1, Type.Q5_1, Type.Q2_K, Type.Q3_K]


def plain(file, **options):
    return dspark.LLM(file, **{"drafter": None} | options)


def spread(model):
    with torch.no_grad():
        return model(torch.tensor([PROMPT[:40]])).logits.std().item()


def mixture():
    """Gives neighbouring matrices different types, so that no two fused projections share one."""
    types = itertools.cycle([*FAST, Type.F16, Type.BF16])
    return lambda _: next(types)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 20}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 20, "num_key_value_heads": 1}),
        ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    ],
)
def test_each_architecture_matches_transformers(tiny, tmp_path, kind, changes):
    model = tiny(kind, **changes)
    llm = plain(write(model, tmp_path / "model.gguf"))
    assert (llm.runtime, llm.dtype, llm.quantization) == ("native", "float32", None)
    assert logit_error(llm, model, PROMPT) < 1e-3


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_sixteen_bit_files_are_read_exactly(tiny, tmp_path, kind):
    model = tiny("llama")
    assert logit_error(plain(write(model, tmp_path / "model.gguf", kind)), model, PROMPT) < 1e-3


@pytest.mark.parametrize("kind", FAST, ids=lambda kind: kind.name)
def test_each_fast_type_matches_its_dequantised_weights(tiny, tmp_path, kind):
    model = tiny("llama", **WIDE)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        llm = plain(write(model, tmp_path / "model.gguf", kind))
    assert (llm.dtype, llm.quantization) == ("float16", kind.name.lower())
    # This is the largest of 1,920 errors, which come from rounding the inputs of every product to 8 bits.
    assert logit_error(llm, model, PROMPT[:40]) < 0.12 * spread(model)


def test_types_may_be_mixed_in_any_way(tiny, tmp_path):
    model = tiny("qwen2", **WIDE)
    llm = plain(write(model, tmp_path / "model.gguf", mixture()))
    assert logit_error(llm, model, PROMPT[:40]) < 0.12 * spread(model)


@pytest.mark.parametrize("kind", SLOW, ids=lambda kind: kind.name)
def test_other_types_run_a_slower_way_and_say_so(tiny, tmp_path, kind):
    model = tiny("llama", **WIDE)
    with pytest.warns(UserWarning, match=f"100% .* type {kind.name}, .* slower") as caught:
        llm = plain(write(model, tmp_path / "model.gguf", kind))
    assert caught[0].filename == __file__
    assert logit_error(llm, model, PROMPT[:40]) < 0.01 * spread(model)


def test_a_type_that_is_not_read_is_refused_by_name(tiny, tmp_path):
    file = write(
        tiny("llama", **WIDE), tmp_path / "model.gguf", lambda name: Type.IQ4_NL if "down" in name else Type.F16
    )
    with pytest.raises(dspark.Error, match=r"type IQ4_NL, which dspark does not read; use .*Q4_K_M"):
        plain(file)


def test_every_type_that_gguf_has_is_read_or_named(tiny, tmp_path):
    file = write(tiny("llama", **WIDE), tmp_path / "model.gguf")
    content, name = file.read_bytes(), b"blk.0.ffn_down.weight"
    place = content.index(name) + len(name) + 4 + 2 * 8
    for kind in {*Type} - {*FAST, *SLOW, Type.F32, Type.F16, Type.BF16, Type.Q8_1, Type.Q8_K}:
        file.write_bytes(content[:place] + struct.pack("<I", kind) + content[place + 4 :])
        with pytest.raises(dspark.Error, match=f"type {kind.name}, which"):
            plain(file)


def test_transformers_reads_these_files_as_the_tests_mean_them(tiny, tmp_path):
    """So the layout of Llama's query and key rows is not just our own belief, twice over."""
    model = tiny("llama", **WIDE)
    file = write(model, tmp_path / "model.gguf", Type.Q4_K, metadata={"llama.vocab_size": 160})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    assert logit_error(plain(file), theirs, PROMPT[:40]) < 0.12 * spread(model)


@pytest.mark.parametrize("kind", [*FAST, Type.Q4_1, "mixture"], ids=lambda kind: getattr(kind, "name", kind))
@pytest.mark.filterwarnings("ignore:.*no fast kernel")
def test_text_is_the_same_for_every_drafter_schedule_batch_and_thread_count(tiny, tmp_path, wide_drafter, kind):
    model = tiny("llama", **WIDE | {"num_hidden_layers": 5})
    file = write(model, tmp_path / "model.gguf", mixture() if kind == "mixture" else kind)
    prompts = [PROMPT[:70], [3, 4] * 5, [7], PROMPT[100:133]]
    params = [greedy(20, logprobs=1), SamplingParams(seed=1, max_tokens=20, logprobs=1)] * 2

    def results(answers):
        return [(answer.token_ids, answer.logprobs) for answer in answers]

    alone = plain(file, threads=1, max_batch=1, prefix_cache=False)
    expected = results(alone.generate(prompts, params))
    for options in (
        {"drafter": None, "threads": 3},
        {"drafter": "copy", "schedule": "fixed:7", "threads": 2, "max_batch": 3},
        {"drafter": wide_drafter, "schedule": "fixed:3", "threads": 3},
        {"drafter": wide_drafter, "schedule": "auto", "cost": FLAT_COST, "max_batch": 1},
    ):
        assert results(dspark.LLM(file, **options).generate(prompts, params)) == expected, options


def test_a_chosen_dtype_is_that_of_the_kv_cache(tiny, tmp_path):
    file = write(tiny("llama", **WIDE), tmp_path / "model.gguf", Type.Q8_0)
    llms = [plain(file, dtype=dtype) for dtype in ("auto", "float32", "bfloat16")]
    assert [llm.dtype for llm in llms] == ["float16", "float32", "bfloat16"]
    sizes = [dspark._generation.llm.pipeline_of(llm).model.target.token_bytes for llm in llms]
    assert sizes == [1024, 2048, 1024]


@pytest.mark.parametrize("first_is_empty", [False, True])
def test_a_split_model_loads_from_any_of_its_files(tiny, tmp_path, first_is_empty):
    model = tiny("llama")
    write(model, tmp_path / "model.gguf", split_max_tensors=25, small_first_shard=first_is_empty)
    files = sorted(tmp_path.iterdir())
    assert len(files) == 3 + first_is_empty
    (link := tmp_path / "current").symlink_to(files[1].name)
    for name in (*files, tmp_path, link):
        assert logit_error(plain(name), model, PROMPT[:9]) < 1e-3
    content = files[2].read_bytes()
    files[2].write_bytes(files[1].read_bytes())
    with pytest.raises(dspark.Error, match=f"{files[2].name}: it is not part 3 of"):
        plain(files[0])
    files[2].write_bytes(content[:-40])
    with pytest.raises(dspark.Error, match=f"{files[2].name}: it is cut off"):
        plain(files[0])
    files[2].unlink()
    with pytest.raises(dspark.Error, match=f"{files[2].name} is missing"):
        plain(files[0])
    with pytest.raises(dspark.Error, match="give it back its name, which ends with -00001-of"):
        plain(files[0].rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf.co/owner/name:Q4_0", "write it as 'owner/name:Q4_0'"),
        ("https://huggingface.co/owner/name/tree/main", "write it as 'owner/name'"),
        ("https://huggingface.co/owner/name/resolve/main/m-Q4_0.gguf?download=true", "as 'owner/name:m-Q4_0.gguf'"),
        ("owner/name/m.gguf", "for the hub write owner/name:FILE.gguf"),
        ("models/missing.gguf", "there is no file 'models/missing.gguf'"),
        (f"{FIXTURES}/qwen3-markov/model.safetensors", "pass the folder that holds this file"),
        (f"{FIXTURES}/qwen3-markov/model.safetensors:Q8_0", "leave out ':Q8_0'"),
    ],
)
def test_a_name_in_another_form_is_told_ours(name, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        plain(name)


def test_a_file_is_known_by_the_type_that_it_declares(tiny, tmp_path):
    for declared in (
        kind for kind in gguf.LlamaFileType if re.fullmatch(r"MOSTLY_Q([2-6]_K(_.)?|[458]_[01])", kind.name)
    ):
        model = tiny("llama", hidden_size=32, intermediate_size=32, num_hidden_layers=1)
        file = write(model, tmp_path / "a.gguf", Type.Q5_0, metadata={"general.file_type": int(declared)})
        assert plain(file).quantization == declared.name.removeprefix("MOSTLY_").lower()


def test_a_file_may_have_any_name(tiny, tmp_path, monkeypatch):
    """Ollama's have no extension."""
    model = tiny("llama")
    file = write(model, tmp_path / "model.gguf")
    monkeypatch.chdir(tmp_path)
    for name in ("sha256-0a1b", "MODEL.GGUF", "a:b é.gguf"):
        file = file.rename(tmp_path / name)
        assert logit_error(plain(name), model, PROMPT[:9]) < 1e-3


def test_the_files_sampling_defaults_and_end_tokens_apply(tiny, tmp_path):
    model = tiny("llama")
    (answer,) = plain(write(model, tmp_path / "model.gguf")).generate([1, 2, 3], greedy(3))
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1, "mirostat": 2}
    metadata = {f"general.sampling.{key}": value for key, value in sampling.items()}
    for key in ("eos", "eot", "eom"):
        file = write(
            model, tmp_path / "model.gguf", metadata=metadata | {f"tokenizer.ggml.{key}_token_id": answer.token_ids[1]}
        )
        with pytest.warns(UserWarning, match="cannot apply mirostat=2"):
            llm = plain(file)
        assert llm.generate([1, 2, 3], greedy(3))[0].token_ids == answer.token_ids[:2]
    assert llm.default_params == SamplingParams(
        temperature=0.6, top_k=20, top_p=0.95, min_p=0.05, repetition_penalty=1.1
    )


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "phi3"}, {}, 'architecture "phi3", .* safetensors'),
        ({"general.type": "adapter"}, {}, 'type "adapter", and not a model'),
        ({"llama.expert_count": 8}, {}, '"llama.expert_count" to 8, which .* does not implement'),
        ({"llama.rope.dimension_count": 6}, {}, "llama.rope.dimension_count"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.attention.scale": 0.5}, {}, "llama.attention.scale"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.rope.freq_base": float("nan")}, {}, "rope_theta"),
        ({"llama.block_count": None}, {}, '"llama.block_count" is missing'),
        ({"llama.block_count": 7}, {}, r"lacks the tensor blk\.6\.attn_q\.weight"),
        ({"llama.block_count": 5}, {}, r"9 tensor\(s\) that its metadata does not account for: blk\.5\."),
        ({"llama.embedding_length": 2**24}, {}, "is missing|must be|has shape"),
        ({"llama.attention.head_count": [4, 4]}, {}, '"llama.attention.head_count" is wrong'),
        ({}, {"token_embd.weight": None}, "holds no model"),
        ({}, {"rope_freqs.weight": np.zeros(6, np.float32)}, "rope_freqs.weight must be positive"),
        ({}, {"output.bias": np.zeros(160, np.float32)}, "does not account for: output.bias"),
    ],
)
def test_what_would_not_run_as_the_file_means_is_refused(tiny, tmp_path, metadata, tensors, message):
    with pytest.raises(dspark.Error, match=message):
        plain(write(tiny("llama"), tmp_path / "model.gguf", metadata=metadata, tensors=tensors))


def test_options_that_do_not_suit_a_file_are_refused(tiny, tmp_path):
    file = write(tiny("llama", **WIDE), tmp_path / "model.gguf", Type.Q8_0)
    for options, message in [
        ({"runtime": "torch"}, "a GGUF file needs the native runtime"),
        ({"revision": "main"}, "is a file, which has no revisions"),
        ({"quantization": "q4_0"}, "is quantised already"),
    ]:
        with pytest.raises(ValueError, match=message):
            plain(file, **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a GGUF file .it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>\x1b[2J", r'it starts with "<!DOCTYPE html>\\x1b'),
        (b"GGUF\x00\x00\x00\x03" + bytes(16), "big-endian"),
        (b"GGUF\x09\x00\x00\x00" + bytes(16), "version"),
        (
            (FIXTURES / "qwen3-markov/model.safetensors").read_bytes()[:999],
            "for another format pass the model's folder",
        ),
    ],
    ids=["empty", "lfs", "html", "big-endian", "version", "safetensors"],
)
def test_a_file_of_another_kind_gets_a_message_that_names_it(tmp_path, cli, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    status, _, errors = cli("generate", "--model", tmp_path / "model.gguf", "Hello")
    assert status == 2 and errors.count("\n") == 1 and re.search(f"model.gguf.*{message}", errors)


def test_a_file_that_is_cut_off_anywhere_says_so(tiny, tmp_path):
    file = write(tiny("llama"), tmp_path / "model.gguf")
    content = file.read_bytes()
    for length in (*range(4, 4000, 37), len(content) // 2, len(content) - 1):
        file.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"model\.gguf: .*cut off.*; download or copy it again"):
            plain(file)


def test_an_alignment_of_zero_is_refused(tiny, tmp_path):
    file = write(tiny("llama"), tmp_path / "model.gguf", metadata={"general.alignment": 0})
    with pytest.raises(ValueError, match=r"general\.alignment"):
        plain(file)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's accounts of memory")
def test_absurd_sizes_in_a_large_file_take_little_memory(tmp_path):
    """Each of these fits in its file, which is sparse, so only the limit on a header stops it."""
    kinds = gguf.GGUFValueType

    def header(tensors, key=b""):
        return b"GGUF" + struct.pack("<IQQ", 3, tensors, bool(key)) + (key and struct.pack("<Q", 1) + b"k" + key)

    def tensor(name, *shape):
        return struct.pack(f"<Q1sI{len(shape)}QIQ", 1, name, len(shape), *shape, Type.F32, 0)

    contents = [
        header(2**26),
        header(0, struct.pack("<IQ", kinds.STRING, 2**30)),
        header(0, struct.pack("<IIQ", kinds.ARRAY, kinds.UINT8, 2**30)),
        header(0, struct.pack("<IIQ", kinds.ARRAY, kinds.UINT8, 2**25)),
        header(1) + tensor(b"a", 2**40, 2**40),
        header(1) + tensor(b"a", 2**20, 2**20),
        header(2) + tensor(b"a", 2**14, 2**14) + tensor(b"b", 2**14, 2**14),
    ]
    for index, content in enumerate(contents):
        with (tmp_path / f"{index}.gguf").open("wb") as file:
            file.write(content)
            file.truncate(1 << 32)
    script = """
import dspark, pathlib, sys
for file in pathlib.Path(sys.argv[1]).iterdir():
    try:
        dspark.LLM(file)
    except dspark.Error as error:
        print(error)
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    *messages, peak_kb = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).splitlines()
    assert len(messages) == len(contents) and all(each.endswith("download or copy it again") for each in messages)
    assert int(peak_kb) < 250_000
