"""Model folders as people have them, against `from_pretrained`."""

import json
import shutil

import pytest
import torch
import transformers
from generating import generated
from safetensors.torch import load_file, save_file, save_model
from toys import edit_json, greedy

import dspark

PROMPT = list(range(5, 45))
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def assert_same_text(folder, runtime, prompt=PROMPT, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    expected = generated(model, prompt, 16)
    llm = dspark.LLM(folder, drafter="copy", schedule="fixed:3", threads=1, **options)
    assert (llm.generate(prompt, greedy(16))[0].token_ids, llm.runtime) == (expected, runtime)


def rewrite_tensors(folder, change):
    file = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in change(load_file(file)).items()}, file, {"format": "pt"})


def rewrite_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({key: config[key] for key in config if key not in removed} | changes)
    )


def sharded(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")


def oddly_named_shards(model, folder):
    sharded(model, folder)
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"weights-'))
    for file in folder.glob("model-*"):
        file.rename(folder / file.name.replace("model-", "weights-"))


def by_safetensors(model, folder):
    """Of a tied pair, this keeps only the head."""
    model.config.save_pretrained(folder)
    save_model(model, folder / "model.safetensors", {"format": "pt"})


def with_both_of_a_tied_pair(model, folder):
    model.config.save_pretrained(folder)
    save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")


def in_type(dtype):
    return lambda model, folder: model.to(dtype).save_pretrained(folder)


def with_float32_norms(model, folder):
    model.save_pretrained(folder)
    rewrite_tensors(folder, lambda all: {name: each.half() if each.ndim > 1 else each for name, each in all.items()})


def with_extra(name):
    def save(model, folder):
        model.save_pretrained(folder)
        rewrite_tensors(folder, lambda tensors: tensors | {name: torch.ones(6)})

    return save


def pickled(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def with_a_config_from_2023(model, folder):
    model.save_pretrained(folder)
    newer = ("rope_parameters", "head_dim", "dtype", "max_position_embeddings", "attention_bias", "mlp_bias")
    rewrite_config(folder, *newer, torch_dtype="float32", max_sequence_length=2048, rope_scaling=None, pad_token_id=-1)
    (folder / "generation_config.json").unlink()


def with_infinity_in_the_config(model, folder):
    model.save_pretrained(folder)
    rewrite_config(folder, best_loss=float("inf"))


WAYS_OF_SAVING = {
    "save_pretrained": (lambda model, folder: model.save_pretrained(folder), "native"),
    "shards": (sharded, "native"),
    "shards with other names": (oddly_named_shards, "native"),
    "safetensors' save_model": (by_safetensors, "native"),
    "a whole state dict": (with_both_of_a_tied_pair, "native"),
    "float16": (in_type(torch.float16), "native"),
    "bfloat16": (in_type(torch.bfloat16), "native"),
    "mixed types": (with_float32_norms, "native"),
    "rotary buffers": (with_extra("model.layers.0.self_attn.rotary_emb.inv_freq"), "native"),
    "a config from 2023": (with_a_config_from_2023, "native"),
    "float64": (in_type(torch.float64), "torch"),
    "a value head": (with_extra("v_head.summary.bias"), "torch"),
    "pytorch_model.bin": (pickled, "torch"),
    "Python's JSON": (with_infinity_in_the_config, "torch"),
}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(("save", "runtime"), WAYS_OF_SAVING.values(), ids=WAYS_OF_SAVING)
def test_a_folder_that_transformers_loads_gives_its_text(tiny, tmp_path, save, runtime, tied):
    save(tiny("llama", num_hidden_layers=2, tie_word_embeddings=tied), tmp_path)
    assert_same_text(tmp_path, runtime)


def test_a_tied_model_that_was_saved_without_its_head(tiny, tmp_path):
    tiny("qwen2", tie_word_embeddings=True).model.save_pretrained(tmp_path)
    assert_same_text(tmp_path, "native")


def test_a_tied_head_alone_can_be_lent_to_a_drafter(tiny, tmp_path):
    model, device = tiny("llama", tie_word_embeddings=True), dspark._core.Device("cpu", "auto", 1)
    by_safetensors(model, tmp_path)
    for table in dspark._core.Tables.read(device, tmp_path).arrays(device):
        assert torch.equal(torch.from_numpy(table), model.lm_head.weight)


@pytest.mark.parametrize(
    ("kind", "removed", "changes", "runtime"),
    [
        ("llama", (), {"is_causal": False}, "torch"),
        ("llama", (), {"is_causal": True, "sliding_window": 512}, "native"),
        ("llama", (), {"sliding_window": 44}, "torch"),
        ("llama", (), {"sliding_window": 8}, "torch"),
        ("llama", (), {"attention_chunk_size": 8}, "torch"),
        ("qwen2", ("layer_types",), {"sliding_window": 8, "max_window_layers": 0}, "native"),
        (
            "qwen2",
            ("layer_types",),
            {"sliding_window": 8, "max_window_layers": 3, "use_sliding_window": True},
            "native",
        ),
        ("qwen3", ("head_dim",), {"mlp_bias": True}, "native"),
        ("qwen2", (), {"rope_scaling": YARN | {"rope_theta": 1e4}, "original_max_position_embeddings": 200}, "native"),
        ("qwen2", (), {"rope_scaling": YARN | {"factor": None, "beta_fast": 0}}, "native"),
        ("llama", (), {"rope_parameters": {"rope_theta": 50.0}, "rope_scaling": {}}, "native"),
        ("llama", (), {"rope_parameters": {"rope_theta": 50.0}, "rope_scaling": YARN}, "native"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else None,
)
def test_a_key_that_changes_the_result_is_honoured(tiny, tmp_path, kind, removed, changes, runtime):
    tiny(kind).save_pretrained(tmp_path)
    rewrite_config(tmp_path, *removed, **changes)
    assert_same_text(tmp_path, runtime)


@pytest.mark.parametrize("runtime", ["native", "torch"])
@pytest.mark.parametrize("scaling", [YARN, {"type": "linear", "factor": 4.0}])
def test_rotary_scaling_raises_the_context(tiny, tmp_path, runtime, scaling):
    tiny("qwen2", max_position_embeddings=32).save_pretrained(tmp_path)
    rewrite_config(tmp_path, "rope_parameters", rope_theta=1e4, rope_scaling=scaling)
    assert dspark.LLM(tmp_path, drafter=None, runtime=runtime).engine.max_context == 128
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = generated(model, PROMPT, 8)
    llm = dspark.LLM(tmp_path, drafter=None, runtime=runtime, max_context=128)
    assert llm.generate(PROMPT, greedy(8))[0].token_ids == expected


def test_a_loaded_model_does_not_follow_its_file(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    llms = [dspark.LLM(tmp_path, drafter=None, runtime=runtime) for runtime in ("native", "torch")]
    before = [llm.generate(PROMPT, greedy(8)) for llm in llms]
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert [llm.generate(PROMPT, greedy(8)) for llm in llms] == before


def test_a_repositorys_code_runs_only_if_it_is_trusted(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "model"
    tiny("llama").save_pretrained(folder)
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "own.AlwaysSeven"})
    (folder / "own.py").write_text(
        "import torch\n"
        "from transformers import LlamaForCausalLM\n"
        "class AlwaysSeven(LlamaForCausalLM):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.lm_head.register_forward_hook(lambda _, __, out: out + 99 * (torch.arange(160) == 7))\n"
    )
    for runtime in ("native", "torch"):
        assert dspark.LLM(folder, drafter=None, runtime=runtime).generate([1], greedy(3))[0].token_ids != [7] * 3
    assert not (tmp_path / "modules").exists()
    assert dspark.LLM(folder, drafter=None, trust_remote_code=True).generate([1], greedy(3))[0].token_ids == [7] * 3
