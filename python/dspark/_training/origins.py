"""What a training job starts from: the target, and any drafter to go on training."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from dspark import _core, _drafters, _hub
from dspark._export import tensors
from dspark._files import read_json
from dspark._llm import LLM
from dspark._training import recipe
from dspark._training.options import Options

BUNDLED_INIT = "bundled"
"""In place of a digest, so that a run resumes after an upgrade that brings other weights. The checkpoint replaces all
of those; the design and the draft vocabulary, which it does not hold, must never change."""


@dataclass
class Origins:
    target: recipe.Target
    layer_ids: list[int]
    paper: bool
    """Whether the loss and the optimiser are the paper's."""
    init_config: dict[str, Any] | None = None
    init_tensors: dict[str, Tensor] = field(default_factory=dict)
    init_digest: str | None = None

    @classmethod
    def read(cls, llm: LLM, options: Options) -> "Origins":
        model, tables = llm._target, llm._target.tables(llm._device)
        if isinstance(model, _core.NativeModel):
            config = read_json(_hub.resolve(llm.model, "model") / "config.json")
        else:
            config = model.config.to_dict() if hasattr(model, "config") else {}
        sizes = (model.vocab_size, model.hidden_size, model.num_layers, model.max_positions)
        target = recipe.Target(llm.model, tables.sample(llm._device), *sizes, config)
        if options.init is None:
            return cls(target, recipe.layer_ids(options.design, target.layers), options.design.preset == "paper")

        folder, real_tokens = _drafters.find(options.init), len(llm._text.pieces)
        _core.Network.check(folder, model, real_tokens)
        # Loading it names any tensor that is missing or misshapen.
        _core.Network(llm._device, folder, tables, real_tokens, [])
        layout, config = _drafters.Layout.read(folder), recipe.for_target(read_json(folder / "config.json"), target)
        return cls(target, layout.layer_ids, not layout.compact_markov, config, tensors.read(folder), _digest(folder))

    @property
    def learning_rate(self) -> float:
        """Weights that are trained already want smaller steps."""
        fresh, trained = (6e-4, 1e-4) if self.paper else (3e-3, 2e-3)
        return fresh if self.init_config is None else trained

    @property
    def top(self) -> int:
        """How many of the target's likeliest tokens the loss sees."""
        return min(128 if self.paper else 24, self.target.vocab)


def _digest(folder: Path) -> str:
    if folder == _drafters.BUNDLED:
        return BUNDLED_INIT
    digest = hashlib.sha256()
    for file in sorted([folder / "config.json", *folder.glob("model*.safetensors")]):
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
