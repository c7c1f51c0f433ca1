import os

import pytest

from dspark import _cli

# Without a GPU, vLLM's CUDA wheel finds no platform unless it is told.
os.environ["VLLM_TARGET_DEVICE"] = "cpu"


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """The bundled drafter in each format."""
    folders = {form: tmp_path_factory.mktemp(form) for form in ("deepspec", "speculators")}
    for form, folder in folders.items():
        assert _cli.main(["export", "auto", "--format", form, "--out", str(folder), "--limit", "2"]) == 0
    return folders
