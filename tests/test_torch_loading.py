"""Folders that the torch runtime loads, and those that it refuses."""

import os

import pytest
import torch
from generating import PLAIN, answers, generated
from safetensors.torch import save_file
from toys import edit_json

import dspark

PROMPT = [5, 9, 17, 3]
TORCH = PLAIN | {"runtime": "torch"}


@pytest.fixture
def model(tiny):
    return tiny("llama", num_hidden_layers=2, tie_word_embeddings=True)


def without(model, name):
    return {key: value.clone() for key, value in model.state_dict().items() if key != name}


LAYOUTS = {
    "safetensors": lambda model, folder: model.save_pretrained(folder),
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="40KB"),
    "pickle": lambda model, folder: torch.save(model.state_dict(), folder / "pytorch_model.bin"),
    "only the tied head": lambda model, folder: save_file(
        without(model, "model.embed_tokens.weight"), folder / "model.safetensors"
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_loads_and_then_does_not_follow_its_files(model, tmp_path, layout):
    model.config.save_pretrained(tmp_path)
    LAYOUTS[layout](model, tmp_path)
    llm = dspark.LLM(tmp_path, **TORCH)
    for path in tmp_path.iterdir():
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert answers(llm, PROMPT, 8) == [generated(model, PROMPT, 8)]


def test_a_pickle_runs_no_code(model, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict() | {"extra": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(dspark.Error, match="cannot load"):
        dspark.LLM(tmp_path, **TORCH)
    assert not (tmp_path / "made").exists()


def test_a_folders_own_code_runs_only_if_it_is_trusted(model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = tmp_path / "own"
    model.save_pretrained(folder)
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(dspark.Error, match="trust_remote_code=True"):
        dspark.LLM(folder, **PLAIN)
    assert answers(dspark.LLM(folder, trust_remote_code=True, **PLAIN), PROMPT, 8) == [generated(model, PROMPT, 8)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 200_000}, "num_hidden_layers is 200000, and can be at most 1024"),
        ({"model_type": "gpt2", "n_layer": 10**9}, "n_layer is 1000000000"),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 200_000}}, "at most 1024"),
        ({"model_type": "qwen2_vl", "vision_config": {"depth": 200_000}}, "at most 1024"),
        ({"vocab_size": 50_000_000}, f"at most {2**22}"),
        ({"head_dim": 8192}, "at most 4096"),
        ({"intermediate_size": 2**24 + 1}, f"at most {2**24}"),
        ({"hidden_size": 2**20, "intermediate_size": 2**20}, "the files hold"),
        ({"num_hidden_layers": 3}, "lacks the tensor"),
    ],
)
def test_sizes_that_cannot_be_right_are_refused(model, tmp_path, changes, message):
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(dspark.Error, match=message):
        dspark.LLM(tmp_path, **TORCH)
