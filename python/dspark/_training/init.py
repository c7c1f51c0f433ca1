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
from dspark._loading.models import LoadOptions
from dspark._support.files import read_json
from dspark._training import transfer
from dspark._training.options import TrainOptions
from dspark._training.run import InitialDrafter, Run
from dspark.errors import InvalidArgument, Unsupported

_BUNDLED = "bundled"
"""This stands in for a digest, so that a run resumes after an upgrade that brings another bundled drafter."""

_VERSION_2_LAYERS = [1, 10, 19, 28]
_VERSION_2_VOCABULARY = Path(__file__).with_name("version_2_vocabulary.npy")
"""This holds a bit for each token of the model, set if the drafter that was bundled with version 2 could propose it."""


def read(options: TrainOptions, loading: LoadOptions, model: LoadedModel, run: Run) -> InitialDrafter | None:
    """Returns the drafter that `init` names, as it was when the run began."""
    name, stored = options.init, run.resumable() or {}
    if name is None:
        return None
    # Only a folder that is still there is compared with what it was. The hub's drafters move on, as ours does.
    is_the_same = stored.get("init_name") == name and not os.path.isdir(os.path.expanduser(name))
    digest = stored["init"] if is_the_same else _digest(drafters.find(name))
    if stored.get("init") != digest:
        return _load_new(drafters.find(name), digest, options, loading, model)
    if stored["format_version"] > 2 or run.folder.init(stored).exists():
        return run.saved_init(stored)
    return _bundled_of_version_2(model, run) if digest == _BUNDLED else _load(drafters.find(name), digest, model)


def _load_new(
    folder: Path, digest: str, options: TrainOptions, loading: LoadOptions, model: LoadedModel
) -> InitialDrafter:
    """Loads the drafter for a new run. One from another size is checked now, and moved once there are answers."""
    spec = drafters.DrafterSpec.read(folder)
    if spec.is_dflash2:
        raise Unsupported("init is a DFlash2 drafter, which dspark runs but cannot train; choose another, or none")
    if not transfer.is_needed(spec, model):
        if options.init_model is not None:
            raise InvalidArgument("init already fits the model's sizes, so it needs no other; leave out init_model")
        return _load(folder, digest, model)
    source = transfer.load_source(read_json(folder / "config.json"), options, loading)
    try:
        source.check_drafter(folder)
    except InvalidArgument as error:
        raise InvalidArgument(
            f"init was not trained for {source.name}: {str(error).partition(';')[0]}; "
            "name the model that it was trained for with --init-model, or init_model="
        ) from None
    init = transfer.with_own_tables(_load(folder, digest, source), source, model)
    # The layers that it will read follow from this, which a published drafter need not state.
    init.config["num_target_layers"] = source.target.num_layers
    with drafters.holding_config(transfer.moved_config(init.config, model)) as moved:
        model.check_drafter(moved)
    return init


def _load(folder: Path, digest: str, model: LoadedModel) -> InitialDrafter:
    model.check_drafter(folder)
    # Loading it names any tensor that is missing or misshapen.
    _core.Network(model.backend, folder, model.tables(), len(model.require_tokenizer().pieces), [])
    # The tensors are mapped from the file until they are cloned.
    own = {key: tensor.clone() for key, tensor in tensors.read(folder).items()}
    return InitialDrafter(read_json(folder / "config.json"), own, digest)


def _bundled_of_version_2(model: LoadedModel, run: Run) -> InitialDrafter:
    """Rebuilds the bundled drafter that a run of version 2 began with, since that version kept no copy.

    The run's checkpoint has the design and the weights, and lacks only the draft vocabulary.
    """
    proposed = np.unpackbits(np.load(_VERSION_2_VOCABULARY))
    if len(proposed) != model.target.vocab_size:
        return _load(drafters.BUNDLED, _BUNDLED, model)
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
    return _load(drafters.BUNDLED, _BUNDLED, model)


def _digest(folder: Path) -> str:
    if folder == drafters.BUNDLED:
        return _BUNDLED
    digest = hashlib.sha256()
    for file in sorted([folder / "config.json", *folder.glob("model*.safetensors")]):
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
