"""What a training job starts from: the target, and any drafter to go on training."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dspark import _core
from dspark._generation.pipeline import Pipeline
from dspark._loading import drafters
from dspark._support.files import read_json
from dspark._training import recipe
from dspark._training.options import Design
from dspark._training.run import Init


@dataclass
class Origins:
    target: recipe.Target
    layer_ids: list[int]
    paper: bool
    """Whether the loss and the optimiser are the paper's."""
    init_config: dict[str, Any] | None = None
    init_tensors: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def read(cls, pipeline: Pipeline, revision: str | None, design: Design, init: Init | None) -> "Origins":
        model, tables = pipeline.model.target, pipeline.model.tables()
        if isinstance(model, _core.NativeModel) and pipeline.model.folder:
            config = read_json(pipeline.model.folder / "config.json")
        else:
            config = model.config.to_dict() if hasattr(model, "config") else {}
        sizes = (model.vocab_size, model.hidden_size, model.num_layers, model.max_positions)
        target = recipe.Target(pipeline.model.name, tables.sample(pipeline.model.backend), *sizes, config, revision)
        if init is None:
            return cls(target, recipe.layer_ids(design, target.layers), design.preset == "paper")
        layout = drafters.Layout.of(init.config)
        init_config = recipe.for_target(init.config, target)
        return cls(target, layout.layer_ids, not layout.compact_markov, init_config, init.tensors)

    @property
    def learning_rate(self) -> float:
        """Weights that are trained already want smaller steps."""
        fresh, trained = (6e-4, 1e-4) if self.paper else (3e-3, 2e-3)
        return fresh if self.init_config is None else trained

    @property
    def top(self) -> int:
        """How many of the target's likeliest tokens the loss sees."""
        return min(128 if self.paper else 24, self.target.vocab)
