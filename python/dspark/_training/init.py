"""The drafter that a run goes on from. The run keeps a copy, so that the original may change or go."""

import hashlib
import os
from pathlib import Path

import numpy as np
import torch

from dspark import _core
from dspark._export import tensors
from dspark._loading import drafters
from dspark._loading.loaded import LoadedModel
from dspark._support.files import read_json
from dspark._training.run import InitialDrafter, Run
from dspark.errors import InvalidArgument

_BUNDLED = "bundled"
"""This stands in for a digest, so that a run resumes after an upgrade that brings another bundled drafter."""

_VERSION_2_LAYERS = [1, 10, 19, 28]
_VERSION_2_VOCABULARY = Path(__file__).with_name("version_2_vocabulary.npy")
"""This holds a bit for each token of the model, set if the drafter that was bundled with version 2 could propose it."""


def read(name: str, model: LoadedModel, run: Run) -> InitialDrafter:
    """Returns the drafter that `init` names, as it was when the run began."""
    stored = run.resumable() or {}
    # Only a folder that is still there is compared with what it was. The hub's drafters move on, as ours does.
    is_the_same = stored.get("init_name") == name and not os.path.isdir(os.path.expanduser(name))
    digest = stored["init"] if is_the_same else _digest(drafters.find(name))
    if stored.get("init") != digest:
        return _load(name, digest, model)
    if stored["format_version"] > 2 or run.folder.init(stored).exists():
        return run.saved_init(stored)
    return _bundled_of_version_2(model, run) if digest == _BUNDLED else _load(name, digest, model)


def _load(name: str, digest: str, model: LoadedModel) -> InitialDrafter:
    folder, real_tokens = drafters.find(name), len(model.require_tokenizer().pieces)
    model.check_drafter(folder)
    # Loading it names any tensor that is missing or misshapen.
    _core.Network(model.backend, folder, model.tables(), real_tokens, [])
    # The tensors are mapped from the file until they are cloned.
    own = {key: tensor.clone() for key, tensor in tensors.read(folder).items()}
    return InitialDrafter(read_json(folder / "config.json"), own, digest)


def _bundled_of_version_2(model: LoadedModel, run: Run) -> InitialDrafter:
    """Rebuilds the bundled drafter that a run of version 2 began with, since that version kept no copy.

    The run's checkpoint has the design and the weights, and lacks only the draft vocabulary.
    """
    proposed = np.unpackbits(np.load(_VERSION_2_VOCABULARY))
    if len(proposed) != model.target.vocab_size:
        return _load("auto", _BUNDLED, model)
    if saved := run.saved():
        plan, _ = saved
        tokens = torch.from_numpy(np.flatnonzero(proposed))
        return InitialDrafter(plan.config, {"d2t": tokens - torch.arange(len(tokens))}, _BUNDLED)
    # Nothing has been learned yet, so today's drafter will do if the stored answers have the features that it reads.
    if drafters.DrafterSpec.read(drafters.BUNDLED).layer_ids != _VERSION_2_LAYERS:
        raise InvalidArgument(
            f"{run.folder.path} holds only answers, for a bundled drafter that read other layers than this "
            "release's; delete that folder, or choose another"
        )
    return _load("auto", _BUNDLED, model)


def _digest(folder: Path) -> str:
    if folder == drafters.BUNDLED:
        return _BUNDLED
    digest = hashlib.sha256()
    for file in sorted([folder / "config.json", *folder.glob("model*.safetensors")]):
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
