"""What a training job is asked for, checked before any work starts."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from dspark._core import MAX_BLOCK
from dspark._support.checks import choice, integer, number, optional_integer
from dspark.errors import InvalidArgument

DEFAULT_DRAFTS = 7


@dataclass
class Design:
    """The network to make. None leaves a choice to the preset."""

    preset: str | None = None
    head: str | None = None
    layers: int | None = None
    rank: int | None = None
    draft_vocab: int | None = None
    copying: bool | None = None

    def __post_init__(self) -> None:
        if self.preset is not None:
            choice("preset", self.preset, "quick", "paper")
        if self.head is not None:
            choice("head", self.head, "vanilla", "gated", "rnn", "none")
        self.layers = optional_integer("layers", self.layers, 1, 64)
        self.rank = optional_integer("rank", self.rank, 2, 4096)
        self.draft_vocab = optional_integer("draft_vocab", self.draft_vocab, 2)
        if self.head == "none" and (self.copying or self.rank):
            raise InvalidArgument("copying and rank need a sequential head; leave them out, or choose another head")


@dataclass
class TrainOptions:
    """The arguments of `dspark.train` that shape the run. Its help describes them."""

    design: Design
    init: str | None
    minutes: float
    max_tokens: int
    max_disk_bytes: int
    learning_rate: float | None
    keep_answers: bool
    chat_template_kwargs: Mapping[str, Any]
    seed: int
    keep_run: bool
    temperatures: Sequence[float] | None = None
    init_model: str | None = None
    num_drafts: int | None = None

    def __post_init__(self) -> None:
        self.minutes = number("minutes", self.minutes, 0, above=True)
        self.max_tokens = integer("max_tokens", self.max_tokens, 2)
        self.max_disk_bytes = integer("max_disk_bytes", self.max_disk_bytes, 1, 2**63)
        self.seed = integer("seed", self.seed, 0)
        self.num_drafts = optional_integer("num_drafts", self.num_drafts, 1, MAX_BLOCK)
        if self.learning_rate is not None:
            self.learning_rate = number("learning_rate", self.learning_rate, 0, 1, above=True)
        if (listed := self.temperatures) is not None:
            if not isinstance(listed, list | tuple) or not listed:
                raise InvalidArgument(f"temperatures must be a list such as [0, 0.7], got {listed!r:.100}")
            self.temperatures = [number("each of temperatures", each, 0) for each in listed]
        if not isinstance(self.chat_template_kwargs, Mapping):
            raise InvalidArgument("chat_template_kwargs must be a mapping, such as {'enable_thinking': False}")
        if self.init_model is not None and self.init is None:
            raise InvalidArgument("init_model is the model that init was trained for; give init too, or leave it out")
        given = [name for name, value in asdict(self.design).items() if value is not None]
        if self.init is not None and given:
            raise InvalidArgument(f"init keeps that drafter's design; leave out {' and '.join(given)}")

    def identity(self) -> dict[str, Any]:
        """Returns what cannot change when a run resumes."""
        names = ("max_tokens", "temperatures", "keep_answers", "chat_template_kwargs", "seed")
        return asdict(self.design) | {name: getattr(self, name) for name in names}
