import mmap
import os
from pathlib import Path

import pytest
import torch
import transformers
from toys import SHARED

import dspark
from dspark import _cli, _hub
from dspark._drafters import BUNDLED_TARGET

TINY = {
    "vocab_size": 160,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def pytest_configure(config):
    if "not cuda" in config.option.markexpr:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def tiny():
    """Makes a random transformers model of the shape that the `qwen3-markov` fixture drafts for."""

    def make(kind, **changes):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **TINY | changes)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        # Biases start at 0 and norms at 1, where ignoring them would go unseen.
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.ndim == 1:
                    parameter += 0.2 * torch.randn_like(parameter)
        return model

    return make


@pytest.fixture(scope="session")
def tiny_folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    tiny("qwen3", head_dim=16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def smol_folder():
    return _hub.resolve(BUNDLED_TARGET, "model")


@pytest.fixture(scope="session")
def smol():
    """The default model with the bundled drafter."""
    return dspark.LLM()


@pytest.fixture(scope="session")
def smol_torch(smol_folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(smol_folder, padding_side="left")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the published configs and prompts in ../shared, which are not ours to copy")
    return SHARED


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns its status, stdout and stderr."""

    def run(*args):
        capsys.readouterr()
        try:
            status = _cli.main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def resident_bytes():
    """Reads this process's resident memory, on Linux; elsewhere it gives 0."""
    statm = Path("/proc/self/statm")
    return lambda: int(statm.read_text().split()[1]) * mmap.PAGESIZE if statm.exists() else 0
