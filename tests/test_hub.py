"""Finding a model in Hugging Face's cache."""

import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, try_to_load_from_cache

from dspark import _hub
from dspark._drafters import BUNDLED_TARGET

FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--name"
    for folder in ("refs", "snapshots/current", "snapshots/old"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("current")
    for name in FILES:
        for revision in ("current", "old"):
            (repository / "snapshots" / revision / name).touch()
    return repository / "snapshots/current"


def test_the_main_revision_is_found_under_its_own_id_alone(snapshot):
    assert _hub._cached("owner/name", "model") == snapshot
    assert _hub._cached("owner--name", "model") is None
    assert _hub._cached("owner/other", "model") is None


@pytest.mark.parametrize("missing", [*FILES, "../../refs/main"])
def test_a_partial_download_does_not_count(snapshot, missing):
    (snapshot / missing).unlink()
    assert _hub._cached("owner/name", "model") is None


def test_a_cached_model_is_where_the_hub_says_and_needs_no_http_client(smol_folder):
    program = f"import sys, dspark; print(dspark._hub.resolve({BUNDLED_TARGET!r}, 'model'), *sys.modules, sep='\\n')"
    folder, *modules = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert Path(folder, "config.json") == Path(try_to_load_from_cache(BUNDLED_TARGET, "config.json"))
    assert "huggingface_hub.file_download" not in modules
