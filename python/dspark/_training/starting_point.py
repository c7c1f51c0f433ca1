"""What a training job starts from: the target, and any drafter to go on training."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dspark._loading import drafters
from dspark._loading.loaded import LoadedModel
from dspark._training import recipe, transfer
from dspark._training.options import DEFAULT_DRAFTS, Design
from dspark._training.run import InitialDrafter


@dataclass
class StartingPoint:
    target: recipe.TargetInfo
    layer_ids: list[int]
    paper: bool
    """Whether the loss and the optimiser are the paper's."""
    init_config: dict[str, Any] | None = None
    init_tensors: dict[str, Tensor] = field(default_factory=dict)
    must_move: bool = False
    """Whether `init_tensors` still read the features of another model."""

    @classmethod
    def read(
        cls, model: LoadedModel, revision: str | None, design: Design, init: InitialDrafter | None
    ) -> "StartingPoint":
        config = model.native_config
        if config is None:
            config = model.target.config.to_dict() if hasattr(model.target, "config") else {}
        target = recipe.TargetInfo(
            name=model.name,
            sample=drafters.WeightSample.of(model.tables(), model.backend),
            vocab=model.target.vocab_size,
            hidden=model.target.hidden_size,
            layers=model.target.num_layers,
            max_positions=model.target.max_positions,
            config=config,
            revision=revision,
        )
        if init is None:
            return cls(target, recipe.layer_ids(design, target.layers), design.preset == "paper")
        must_move = transfer.is_needed(drafters.DrafterSpec.of(init.config), model)
        init_config = recipe.for_target(transfer.moved_config(init.config, model) if must_move else init.config, target)
        spec = drafters.DrafterSpec.of(init_config)
        return cls(target, spec.layer_ids, not spec.compact_markov, init_config, init.tensors, must_move)

    @property
    def num_drafts(self) -> int:
        """How many drafts the new drafter has, unless the user asks for another number."""
        return DEFAULT_DRAFTS if self.init_config is None else drafters.DrafterSpec.of(self.init_config).num_drafts

    @property
    def has_own_width(self) -> bool:
        """Whether the drafter keeps the width of another model that it came from."""
        return self.init_config is not None and drafters.DrafterSpec.of(self.init_config).hidden != self.target.hidden

    @property
    def learning_rate(self) -> float:
        """The default peak rate. Weights that are trained already want smaller steps."""
        fresh, trained = (6e-4, 1e-4) if self.paper else (3e-3, 5e-4 if self.has_own_width else 2e-3)
        return fresh if self.init_config is None else trained

    @property
    def top(self) -> int:
        """How many of the target's likeliest tokens the loss sees."""
        return min(128 if self.paper else 24, self.target.vocab)
