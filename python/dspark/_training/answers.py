"""Training data: answers, with the features and probabilities that the target gave along them."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from dspark import _core
from dspark._generation.engine import Engine, Request, cut_off
from dspark._generation.params import SamplingParams
from dspark._generation.results import Delta, join
from dspark._training.folder import shards
from dspark._training.prompts import Example, PromptFeed
from dspark.errors import Error, InvalidArgument

TEMPERATURES = (1.0, 0.5, 0.0, 0.7, 1.0, 0.3)
_SHARD_BYTES = 32 << 20
_HEADER_BYTES = 512
"""An answer adds at most this much to its shard's header."""
_LEAST_TOKENS = 16
"""An answer is not cut off for time before it has this many tokens."""


@dataclass
class Record:
    """A prompt with its answer, of T tokens in all, N of them the answer's."""

    tokens: Tensor  # [T]
    features: Tensor  # [T - 1, m·d]
    top_ids: Tensor  # [N, top], likeliest first; the answer's own token is always among them
    top_logprobs: Tensor  # [N, top]

    @property
    def start(self) -> int:
        return len(self.tokens) - len(self.top_ids)


@dataclass(frozen=True, slots=True)
class StoredAnswer:
    """Where a record is on disk."""

    shard: Path
    number: int
    start: int
    length: int

    def read(self) -> Record:
        with safe_open(self.shard, "pt") as file:
            return Record(**{name: file.get_tensor(f"{self.number}.{name}") for name in Record.__annotations__})


@dataclass
class AnswerSettings:
    """How answers are written."""

    max_tokens: int
    seed: int
    top: int
    """How many of the target's likeliest tokens are kept for each position."""
    feature_width: int
    temperatures: Sequence[float] = TEMPERATURES

    def most_bytes(self, example: Example) -> int:
        length = len(example.answer) or self.max_tokens
        return (len(example.prompt) + length) * (4 + 2 * self.feature_width) + length * 6 * self.top + _HEADER_BYTES

    def request(self, example: Example, deadline: float) -> Request:
        if example.answer:
            params = SamplingParams(max_tokens=1, temperature=0, logprobs=self.top)
            return Request(example.prompt + example.answer, params, scored_prompt_tokens=len(example.answer))
        params = SamplingParams(
            max_tokens=self.max_tokens,
            min_tokens=1,
            temperature=self.temperatures[example.number % len(self.temperatures)],
            seed=self.seed << 32 | example.number,
            logprobs=self.top,
        )
        return Request(example.prompt, params, cut_off(deadline, len(example.prompt) + _LEAST_TOKENS))


class AnswerStore:
    """Shards of answers in a folder. Each is whole or absent, so writing can stop at any moment and resume."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self.answers: list[StoredAnswer] = []
        self.seconds = 0.0
        self.bytes = 0
        for shard in shards(folder):
            self._read(shard)

    def write(
        self,
        engine: Engine,
        feed: PromptFeed,
        settings: AnswerSettings,
        *,
        seconds: float,
        max_bytes: int,
        batch: int,
        report: Callable[[int, float], None] = lambda *_: None,
    ) -> None:
        """Answers prompts in order, until they or the time run out, or the next might not fit in `max_bytes`."""
        done, started = {answer.number for answer in self.answers}, time.monotonic() - self.seconds
        running: dict[int, Example] = {}
        pending: dict[str, Tensor] = {}

        def pending_bytes() -> int:
            return sum(tensor.nbytes + _HEADER_BYTES // 4 for tensor in pending.values())

        def requests() -> Iterator[Request]:
            index = 0
            while example := feed.next:
                if example.number not in done:
                    needed = self.bytes + pending_bytes() + sum(map(settings.most_bytes, [example, *running.values()]))
                    if needed > max_bytes and not done:
                        raise InvalidArgument(f"one answer may take {needed} bytes; raise max_disk_bytes")
                    if needed > max_bytes or (len(done) >= 4 and time.monotonic() > started + seconds):
                        return
                    done.add(example.number)
                    running[index], index = example, index + 1
                    yield settings.request(example, started + seconds)
                feed.advance()

        for index, deltas in engine.caller("inline", keep_features=True).run(requests(), batch):
            example = running.pop(index)
            record = vars(_record(example, deltas, settings.top))
            pending |= {f"{example.number}.{name}": tensor for name, tensor in record.items()}
            if pending_bytes() > _SHARD_BYTES:
                self._save(pending, time.monotonic() - started)
            report(len(done) - len(running), time.monotonic() - started)
        if pending:
            self._save(pending, time.monotonic() - started)

    def _save(self, tensors: dict[str, Tensor], seconds: float) -> None:
        shard = self._folder / f"{len(self.answers):08}.safetensors"
        with _core.Replacement(shard) as temporary:
            save_file(tensors, temporary, {"seconds": str(seconds)})
        tensors.clear()
        self._read(shard)

    def _read(self, shard: Path) -> None:
        with safe_open(shard, "pt") as file:
            for number in sorted({int(name.split(".")[0]) for name in file.keys()}):  # noqa: SIM118
                total, length = (file.get_slice(f"{number}.{name}").get_shape()[0] for name in ("tokens", "top_ids"))
                self.answers.append(StoredAnswer(shard, number, total - length, length))
            self.seconds = float(file.metadata()["seconds"])
        self.bytes += shard.stat().st_size


def _record(example: Example, deltas: list[Delta], top: int) -> Record:
    completion = join(deltas)
    if completion.error:
        raise Error(f"the target failed to answer prompt {example.number + 1}: {completion.error}")
    answer = example.answer or completion.token_ids
    tokens = example.prompt + answer
    features = np.concatenate([delta._features for delta in deltas if delta._features is not None])
    rows = features.reshape(len(tokens) - (not example.answer), -1)[: len(tokens) - 1]
    # An entry starts with the answer's token, and has one too many unless that is among the likeliest.
    entries = (completion.logprobs or [])[: len(answer)]
    ids = np.array([[*entry][:top] for entry in entries], np.int32)
    logprobs = np.array([[*entry.values()][:top] for entry in entries])
    order = np.argsort(-logprobs, kind="stable")
    return Record(
        torch.tensor(tokens, dtype=torch.int32),
        torch.from_numpy(rows).bfloat16(),
        torch.from_numpy(np.take_along_axis(ids, order, 1)),
        torch.from_numpy(np.take_along_axis(logprobs, order, 1)).half(),
    )
