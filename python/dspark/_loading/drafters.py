"""Trained drafters: their configs, and loading them for a target."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from dspark import _core
from dspark._loading import devices, hub
from dspark._loading.loaded import LoadedModel
from dspark._loading.model_files import ModelFiles
from dspark._loading.own_drafters import OwnDrafter
from dspark._support.checks import choice
from dspark._support.files import StrPath
from dspark._support.outputs import write_json
from dspark.errors import Error, InvalidArgument

BUNDLED = Path(__file__).parents[1] / "bundled"
BUNDLED_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class DraftModel:
    """A smaller model that drafts token by token."""

    weights: _core.NativeModel
    guesser: _core.Network | None
    """This drafter was trained for the smaller model, and speeds it up in turn."""
    real_tokens: int
    """Ids from here up are never proposed."""


@dataclass(frozen=True)
class LoadedDrafter:
    """A drafter that is ready for an engine."""

    name: str | None
    proposer: _core.Network | _core.Chain | DraftModel | OwnDrafter | Literal["copy"]
    """The engine drafts with this."""
    folder: Path | None = None
    """A DSpark or DFlash drafter was read from here."""

    @property
    def calibration(self) -> _core.Calibration | None:
        """The calibration that it starts with. Copying has none."""
        if isinstance(self.proposer, DraftModel):
            return _core.Calibration([1.0] * _core.NativeModel.NUM_DRAFTS)
        return None if isinstance(self.proposer, str) else self.proposer.calibration

    @property
    def has_confidence(self) -> bool:
        return self.proposer.has_confidence if isinstance(self.proposer, _core.Network) else self.proposer != "copy"

    @property
    def is_stepwise(self) -> bool:
        """Whether it drafts token by token, so that the scheduler can stop it."""
        return isinstance(self.proposer, DraftModel | _core.Chain)


COPYING = LoadedDrafter("copy", "copy")


@dataclass(frozen=True)
class WeightSample:
    """A few of a target's weights, by which a drafter recognises it."""

    values: list[float]
    tolerance: float
    """Quantisation may have moved them this far. It is 0 for weights that are stored as floats."""

    @classmethod
    def of(cls, tables: _core.Tables, device: _core.Device) -> "WeightSample":
        return cls(**tables.sample(device))


def layer_ids_entry(config: Mapping[str, Any], layer_ids: Sequence[int]) -> tuple[str, list[int]]:
    """Returns the key and the value with which a config of this format names the layers that its drafter reads."""
    if config.get("speculators_model_type"):  # That format numbers the embedding 0, and not -1.
        return "aux_hidden_state_layer_ids", [layer + 1 for layer in layer_ids]
    return "target_layer_ids", list(layer_ids)


@dataclass(frozen=True)
class DrafterSpec:
    """A drafter's config, with the conventions of its format made explicit."""

    is_gemma: bool
    keys_are_values: bool
    vocab: int
    draft_vocab: int
    hidden: int
    target_hidden: int
    target_layers: int | None
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    attention_bias: bool
    mlp_bias: bool
    rope_frequencies: list[float]
    rope_scale: float
    embedding_scale: float
    output_multiplier: float
    softcap: float | None
    is_causal: bool
    """Whether, in full layers too, a row of a block sees no later row."""
    layer_ids: list[int]
    target_name: str | None
    block_size: int
    num_drafts: int
    mask_token: int
    head: str | None
    rank: int
    compact_markov: bool
    copy_head: int | None
    """The copy gate's width."""
    confidence_reads_markov: bool | None
    """This is None if there is no confidence head."""
    window: int | None
    sliding: list[bool]
    window_moves: bool
    attends_ahead: bool
    always_greedy: bool
    rope_is_interleaved: bool = False
    """Whether the checkpoint rotates adjacent entries of a head together, and not those half a head apart."""
    is_dflash2: bool = False
    """Whether it has DFlash2's convolutions and candidate selector."""

    @classmethod
    def read(cls, folder: Path) -> "DrafterSpec":
        return cls(**_core.Network.describe(folder))

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "DrafterSpec":
        with holding_config(config) as folder:
            return cls.read(folder)


@contextmanager
def holding_config(config: Mapping[str, Any]) -> Iterator[Path]:
    """Yields a temporary folder with this `config.json`."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), config)
        yield Path(folder)


def load(name: str, folder: Path, model: LoadedModel) -> LoadedDrafter:
    """Loads the trained drafter in `folder` for an engine of `model`."""
    model.check_drafter(folder)
    if _core.Chain.is_eagle(folder):
        layers = model.target.num_layers
        return LoadedDrafter(name, _core.Chain.eagle(model.backend, folder, layers, model.tables(), model.real_tokens))
    tables = model.tables() if _core.Network.borrows(folder) else None
    network = _core.Network(model.backend, folder, tables, model.real_tokens, [], may_quantize=True)
    _warn_of_other_weights(network, tables, model.backend, stacklevel=6)
    return LoadedDrafter(name, network, folder)


def load_network(
    path: StrPath, target: Any, where: object, dtype: str, without: Any
) -> tuple[_core.Network, _core.Device]:
    """Loads the weights for `Drafter.load`. Only the tensors that the drafter borrows are read from the target."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument(f"path must be a folder, a hub id or 'auto', got {path!r:.100}")
    parts = list(without) if isinstance(without, list | tuple | set) else [] if without is None else [without]
    for part in parts:
        choice("each of without", part, "copying", "sequential")
    device, folder = devices.open_backend("cpu" if where is None else where, dtype), find(path)
    _core.Network.check(folder, None, None)
    borrows, tables, real_tokens = _core.Network.borrows(folder), None, None
    if target is None and path == "auto":
        target = BUNDLED_TARGET
    if isinstance(target, str | os.PathLike):
        source = ModelFiles.find(target)
        text = source.read_tokenizer()
        real_tokens = len(text.pieces) if text else None
        tables = _core.Tables.read(device, source.path) if borrows else None
    elif target is not None:
        from dspark._torch.description import Description

        described = Description(target)
        real_tokens = described.vocab_size
        _core.Network.check(folder, described, None)
        tables = described.tables(device) if borrows else None
    network = _core.Network(device, folder, tables, real_tokens, parts)
    _warn_of_other_weights(network, tables, device, stacklevel=4)
    return network, device


def target_name(folder: Path) -> str | None:
    """Returns the model that a trained drafter says that it is for."""
    is_eagle = _core.Chain.is_eagle(folder)
    return _core.Chain.eagle_target_name(folder) if is_eagle else DrafterSpec.read(folder).target_name


def check_sizes(folder: Path, vocab: int, hidden: int, layers: int) -> None:
    """Fails unless the drafter fits a model of these sizes."""
    sizes = SimpleNamespace(vocab_size=vocab, hidden_size=hidden, num_layers=layers, max_positions=0, token_bytes=0)
    _core.Network.check(folder, sizes, None)


@contextmanager
def blaming_recorded_target(is_recorded: bool) -> Iterator[None]:
    """Adds to an error that the model's name came from a drafter. It may be a path that only its trainer had."""
    try:
        yield
    except Error as error:
        if not is_recorded:
            raise
        raise type(error)(f"{error}. The drafter names that model; give yours as --model, or model=") from None


def find(drafter: StrPath, revision: str | None = None) -> Path:
    """Returns the folder of a trained drafter."""
    if drafter == "mtp":
        raise InvalidArgument("'mtp' is a model's own head, which runs only in the engine; pass a trained drafter here")
    path = BUNDLED if drafter == "auto" else hub.resolve(drafter, "drafter", revision)
    if not path.is_dir():
        raise InvalidArgument(f"{os.fspath(drafter)} is a GGUF file; pass the folder or id of a trained drafter")
    return path


def has_other_weights(network: _core.Network, tables: _core.Tables, device: _core.Device) -> bool:
    """Says whether the drafter records a target other than this one.

    The tolerance lets the same weights pass in any 16-bit type, and in any quantised one.
    """
    recorded, found = network.target_sample, WeightSample.of(tables, device)
    if not recorded:
        return False
    tolerance = 1e-7 + found.tolerance + network.target_sample_tolerance
    return len(recorded) != len(found.values) or not np.allclose(found.values, recorded, rtol=2**-8, atol=tolerance)


def _warn_of_other_weights(
    network: _core.Network, tables: _core.Tables | None, device: _core.Device, *, stacklevel: int
) -> None:
    if tables and has_other_weights(network, tables, device):
        warnings.warn(
            f"the drafter was trained for {network.target_name}, and this model has other weights. "
            "Output is unchanged, but `dspark train` would make a faster drafter",
            stacklevel=stacklevel,
        )
