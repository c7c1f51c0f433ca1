"""Training data: the target's own answers, with the features and probabilities that writing them gave."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from dspark import _core
from dspark._files import replacing
from dspark._params import SamplingParams
from dspark._requests import Mailbox, Request
from dspark._results import Delta, join
from dspark.errors import Error

TOP = 24
"""How many of the target's likeliest tokens are kept for each position."""

_TEMPERATURES = (1.0, 0.5, 0.0, 0.7, 1.0, 0.3)
_SHARD_ANSWERS = 64
_BATCH = 32


@dataclass
class Answer:
    """A prompt with its answer, of T tokens in all, N of them the answer's."""

    tokens: torch.Tensor  # [T]
    top_ids: torch.Tensor  # [N, TOP], likeliest first
    top_probs: torch.Tensor  # [N, TOP]
    shard: Path
    index: int

    @property
    def start(self) -> int:
        return len(self.tokens) - len(self.top_ids)

    def features(self) -> torch.Tensor:
        """[T - 1, m·d]. They are nearly all of the data, so they stay on disk."""
        with safe_open(self.shard, "pt") as file:
            features: torch.Tensor = file.get_tensor(f"{self.index}.features")
        return features.float()


class Store:
    """Shards of answers in a folder. Each is whole or absent, so writing can stop at any moment and resume."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.answers: list[Answer] = []
        self.seconds = 0.0
        self.bytes = 0
        for shard in sorted(folder.glob("*.safetensors")):
            self._read(shard)

    def write(
        self,
        engine: _core.Engine,
        prompts: Sequence[list[int]],
        *,
        max_tokens: int,
        seed: int,
        is_enough: Callable[[float], bool],
    ) -> None:
        """Answers prompts in order, until they run out or `is_enough(seconds spent)`."""
        done = {answer.index for answer in self.answers}
        todo = [index for index in range(len(prompts)) if index not in done]
        started = time.monotonic() - self.seconds

        def requests() -> Iterator[Request]:
            for index in todo:
                if is_enough(time.monotonic() - started):
                    return
                temperature = _TEMPERATURES[index % len(_TEMPERATURES)]
                params = SamplingParams(
                    max_tokens=max_tokens, temperature=temperature, seed=seed << 32 | index, logprobs=TOP
                )
                yield Request(prompts[index], params)

        pending: dict[str, torch.Tensor] = {}
        for count, (place, deltas) in enumerate(Mailbox(engine, keep_features=True).run(requests(), _BATCH), 1):
            index = todo[place]
            pending |= {f"{index}.{name}": tensor for name, tensor in _tensors(prompts[index], deltas).items()}
            if count % _SHARD_ANSWERS == 0:
                self._save(pending, time.monotonic() - started)
        if pending:
            self._save(pending, time.monotonic() - started)

    def _save(self, tensors: dict[str, torch.Tensor], seconds: float) -> None:
        shard = self._folder / f"{len(self.answers):08}.safetensors"
        with replacing(shard) as partial:
            save_file(tensors, partial, {"seconds": str(seconds)})
        tensors.clear()
        self._read(shard)

    def _read(self, shard: Path) -> None:
        with safe_open(shard, "pt") as file:
            for index in sorted({int(name.split(".")[0]) for name in file.keys()}):  # noqa: SIM118
                tokens, ids, probs = (
                    file.get_tensor(f"{index}.{name}").clone() for name in ("tokens", "top_ids", "top_probs")
                )
                self.answers.append(Answer(tokens, ids, probs, shard, index))
            self.seconds = float(file.metadata()["seconds"])
        self.bytes += shard.stat().st_size


def _tensors(prompt: list[int], deltas: list[Delta]) -> dict[str, torch.Tensor]:
    completion = join(deltas)
    if completion.error:
        raise Error(f"the target failed to answer a prompt: {completion.error}")
    tokens = prompt + completion.token_ids
    features = np.concatenate([delta._features for delta in deltas if delta._features is not None])
    ranked = [sorted(entry.items(), key=lambda item: -item[1])[:TOP] for entry in completion.logprobs or []]
    top = torch.tensor(ranked, dtype=torch.float64)
    return {
        "tokens": torch.tensor(tokens, dtype=torch.int32),
        "features": torch.from_numpy(features).view(len(tokens) - 1, -1).bfloat16(),
        "top_ids": top[..., 0].int(),
        "top_probs": top[..., 1].exp().half(),
    }
