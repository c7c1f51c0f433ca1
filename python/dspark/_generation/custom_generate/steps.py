"""Rows that advance at their own speeds, lined up into the steps that transformers shows to its callbacks."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput


class Streamers:
    """Passes tokens on to a call's streamers, and ends each of them exactly once."""

    def __init__(self, *streamers: Any) -> None:
        self._open = [streamer for streamer in streamers if streamer is not None]

    def put(self, tokens: Tensor) -> None:
        for streamer in self._open:
            streamer.put(tokens)

    def end(self) -> None:
        while self._open:
            self._open.pop().end()


class Steps:
    """Builds `generate`'s result. The stopping criteria and the streamers see each step whole, once and in order."""

    def __init__(self, input_ids: Tensor, criteria: Any, config: Any, streamers: Streamers) -> None:
        self._sequences, self._criteria, self._config, self._streamers = input_ids, criteria, config, streamers
        self._answers: list[list[int]] = [[] for _ in input_ids]
        self._finished = [False] * len(input_ids)
        self._count = 0
        # With no end token transformers has no padding, and a finished row goes on until the last has finished.
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad = int(config._pad_token_tensor or 0)
        returned = ("scores", "logits") if config.return_dict_in_generate else ()
        self._kept: dict[str, tuple[Tensor, ...]] = {name: () for name in returned if getattr(config, f"output_{name}")}
        self._kept_by_row: dict[tuple[int, int], dict[str, Tensor]] = {}

    @property
    def keeps_scores(self) -> bool:
        return bool(self._kept)

    @property
    def are_over(self) -> bool:
        return all(self._finished)

    def add_scores(self, row: int, logits: Tensor, scores: Tensor) -> None:
        """Keeps the [V] rows that the row's next token is chosen from, before and after processing."""
        if self._kept:
            self._kept_by_row[row, len(self._answers[row])] = {"logits": logits, "scores": scores}

    def add_token(self, row: int, token: int) -> bool:
        """Returns whether the row is known to need no more. One that is ahead of the others learns that late."""
        self._answers[row].append(token)
        while not self.are_over and all(
            self._is_padded(other) or len(answer) > self._count for other, answer in enumerate(self._answers)
        ):
            self._take_step()
        return self.are_over or self._is_padded(row)

    def result(self) -> Any:
        if not self._config.return_dict_in_generate:
            return self._sequences
        fields: dict[str, Any] = {"sequences": self._sequences, **self._kept}
        return GenerateDecoderOnlyOutput(**fields)

    def _is_padded(self, row: int) -> bool:
        return self._pads and self._finished[row]

    def _take_step(self) -> None:
        step, rows = self._count, range(len(self._answers))
        live = [row for row in rows if not self._is_padded(row)]
        tokens = torch.tensor([self._pad if self._is_padded(row) else self._answers[row][step] for row in rows])
        self._sequences = torch.cat([self._sequences, tokens[:, None].to(self._sequences.device)], 1)
        if self._kept:
            kept = [self._kept_by_row.pop((row, step)) for row in live]
            for name in self._kept:
                values = torch.stack([each[name] for each in kept])
                whole = values.new_zeros(len(rows), values.shape[1])
                whole[live] = values
                self._kept[name] += (whole,)
        self._count += 1
        stops = self._criteria(self._sequences, self._kept.get("scores")).tolist()
        self._finished = [before or now for before, now in zip(self._finished, stops, strict=True)]
        self._streamers.put(tokens)
