import ctypes
import os
import sys
import threading

import pytest
import tokenizers
import torch
import transformers
from gguf_models import Type, byte_level_metadata, write
from huggingface_hub import constants
from local_hub import LocalHub
from toys import SHARED, TINY_SHAPE, drafter_parts, save_drafter

import dspark
from dspark import _cli
from dspark._loading import hub
from dspark._loading.drafters import BUNDLED_TARGET
from dspark._support.files import read_json

TINY = TINY_SHAPE | {"max_position_embeddings": 512}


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
def narrow_folder(tiny, tmp_path_factory):
    """A model none of whose widths is a multiple of 32, so that it is not rounded when it drafts."""
    folder = tmp_path_factory.mktemp("llama")
    tiny("llama").save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def smol_folder():
    return hub.resolve(BUNDLED_TARGET, "model")


@pytest.fixture(scope="session")
def smol_gguf(smol_folder, tmp_path_factory):
    """The default model as a Q4_0 file, with its embedding at Q8_0 as llama.cpp's quantiser leaves it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    raw = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    metadata = byte_level_metadata(raw, "smollm", bos_token_id=1, eos_token_id=2, add_bos_token=False)
    metadata["tokenizer.chat_template"] = read_json(smol_folder / "tokenizer_config.json")["chat_template"]
    file = tmp_path_factory.mktemp("gguf") / "smol-Q4_0.gguf"
    return write(model, file, lambda name: Type.Q8_0 if "token_embd" in name else Type.Q4_0, metadata=metadata)


@pytest.fixture(scope="session")
def wide_drafter(tmp_path_factory):
    """A random drafter that borrows its embedding and head, and is wide enough to be held at 8 bits."""
    config, tensors = drafter_parts(160, hidden=256, rank=32)
    del tensors["embed_tokens.weight"], tensors["lm_head.weight"]
    return save_drafter(tmp_path_factory.mktemp("drafter"), config, tensors)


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


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in [
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        ]
    ]


@pytest.fixture
def allocated_bytes():
    """Reads how much of malloc's memory is in use. Resident memory would also move with the kernel's paging."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if mallinfo is None:
        pytest.skip("needs glibc 2.33 or later")
    mallinfo.restype = MallocInfo
    return lambda: (info := mallinfo()).uordblks + info.hblkhd


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    """Stands in for Hugging Face, with an empty cache."""
    with LocalHub() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
