"""A call of `model.generate`, translated into engine requests and back."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from dspark._llm import LLM
from dspark._params import SamplingParams
from dspark._requests import Mailbox, Request
from dspark.errors import Error, InvalidArgument, Unsupported

_engines: "weakref.WeakKeyDictionary[Any, tuple[tuple[Any, ...], LLM]]" = weakref.WeakKeyDictionary()
"""Each model's last engine, so that its drafter is loaded, and its costs learned, once."""

_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_BY_ROW = {
    transformers.EncoderRepetitionPenaltyLogitsProcessor: "encoder_input_ids",
    transformers.RepetitionPenaltyLogitsProcessor: "prompt_ignore_length",
}
_UNDERSTOOD = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", "cache", "past_key_values"}


class Generation:
    def __init__(
        self,
        model: Any,
        input_ids: Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        model_kwargs: dict[str, Any],
    ) -> None:
        if config is None:
            raise InvalidArgument(
                "pass this function to transformers: model.generate(..., custom_generate=dspark.generate)"
            )
        self._model, self._input_ids, self._config = model, input_ids, config
        mask = model_kwargs.get("attention_mask")
        self._mask = torch.ones_like(input_ids, dtype=torch.bool) if mask is None else mask.bool()
        _refuse_unsupported(config, model_kwargs, self._mask, processors or ())
        self._keeps = config.return_dict_in_generate and (config.output_scores or config.output_logits)
        self._processors, self._options = (
            list(processors or ()),
            {"temperature": 1.0 if config.do_sample else 0.0},
        )
        if config.do_sample and not self._keeps:
            self._take_warpers()
        self._criteria = list(criteria or ())
        limits = self._take_criteria(transformers.MaxLengthCriteria)
        self._max_tokens = min(each.max_length for each in limits) - input_ids.shape[1]
        self._end_tokens = [
            int(token) for each in self._take_criteria(transformers.EosTokenCriteria) for token in each.eos_token_id
        ]
        self._kept: list[list[tuple[Tensor, Tensor]]] = [[] for _ in input_ids]
        self._failure: Exception | None = None

    def run(self, drafter: Any, schedule: Any, streamer: Any) -> Any:
        model = self._model
        key = (drafter, schedule, model.dtype, model.device, model.get_input_embeddings().weight.shape)
        cached = _engines.get(self._model)
        if cached is None or cached[0] != key:
            cached = _engines[self._model] = (
                key,
                LLM(weakref.proxy(self._model), drafter=drafter, schedule=schedule),
            )
        pad = self._config._pad_token_tensor
        answers: list[list[int]] = [[] for _ in self._input_ids]
        steps: list[list[int]] = []
        if streamer:
            streamer.put(self._input_ids.cpu())
        try:
            with Mailbox(cached[1].engine) as mailbox:
                running = {
                    id_: row for row, id_ in enumerate(mailbox.add([self._request(row) for row in range(len(answers))]))
                }
                for delta in mailbox.deltas():
                    if delta.error:
                        raise self._failure or Error(delta.error)
                    answers[running[delta.request_id]] += delta.token_ids
                    if delta.finish_reason:
                        del running[delta.request_id]
                    # A step is complete once every running row has reached it.
                    ready = min((len(answers[row]) for row in running.values()), default=max(map(len, answers)))
                    for step in range(len(steps), ready):
                        steps.append([answer[step] if step < len(answer) else int(pad or 0) for answer in answers])
                        if streamer:
                            streamer.put(torch.tensor(steps[-1]))
        finally:
            if streamer:
                streamer.end()
        sequences: Any = torch.cat([self._input_ids, self._input_ids.new_tensor(steps).T], 1)
        if not self._config.return_dict_in_generate:
            return sequences
        logits, scores = (
            self._by_step(which, len(steps)) if wanted else None
            for which, wanted in enumerate((self._config.output_logits, self._config.output_scores))
        )
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits)

    def _take_warpers(self) -> None:
        """Moves the warpers that end the list into the engine, which then filters the drafts alike."""
        options: dict[str, Any] = {}
        rest = list(self._processors)
        for kind, name in reversed(_WARPERS.items()):
            last = rest[-1] if rest else None
            if (
                type(last) is kind
                and getattr(last, "min_tokens_to_keep", 1) == 1
                and getattr(last, "filter_value", -np.inf) == -np.inf
            ):
                options[name] = getattr(rest.pop(), name)
        # transformers applies min-p after top-p, and the engine before it.
        if not {"top_p", "min_p"} <= options.keys() and options.get("top_p") != 0:
            self._processors, self._options = rest, self._options | options

    def _take_criteria(self, kind: type) -> list[Any]:
        taken = [each for each in self._criteria if type(each) is kind]
        self._criteria = [each for each in self._criteria if type(each) is not kind]
        return taken

    def _request(self, row: int) -> Request:
        prompt = self._input_ids[row][self._mask[row]].tolist()
        processors = [_for_row(processor, row) for processor in self._processors]

        def padded(tokens: list[int]) -> Tensor:
            return torch.cat([self._input_ids[row], self._input_ids.new_tensor(tokens[len(prompt) :])])[None]

        def guarded(function: Any, *args: Any) -> Any:
            try:
                return function(*args)
            except Exception as error:
                self._failure = self._failure or error
                raise

        def process(tokens: list[int], logits: NDArray[np.float32]) -> Tensor:
            ids, raw = padded(tokens), torch.from_numpy(logits)[None].to(self._input_ids.device)
            scores = raw.clone()
            for processor in processors:
                scores = guarded(processor, ids, scores)
            if self._keeps:
                self._kept[row].append((raw[0], scores[0]))
            return scores[0].cpu()

        def stop_when(tokens: list[int]) -> bool:
            return any(bool(guarded(criterion, padded(tokens), None)) for criterion in self._criteria)

        options: dict[str, Any] = self._options
        params = SamplingParams(
            max_tokens=self._max_tokens,
            # From torch's generator, so that `torch.manual_seed` fixes the text.
            seed=int(torch.randint(2**62, ())) if self._config.do_sample else None,
            stop_token_ids=[
                token for token in self._end_tokens if token < self._model.get_input_embeddings().num_embeddings
            ],
            ignore_eos=True,
            logits_processors=[process] if processors or self._keeps else [],
            **options,
        )
        return Request(prompt, params, stop_when if self._criteria else None)

    def _by_step(self, which: int, steps: int) -> Any:
        """One [batch, V] tensor for each step. A row that has finished holds zeros."""
        zeros = torch.zeros_like(self._kept[0][0][which])
        return tuple(
            torch.stack([kept[step][which] if step < len(kept) else zeros for kept in self._kept])
            for step in range(steps)
        )


def _for_row(processor: Any, row: int) -> Any:
    """transformers' processors that index by batch row, made to see a batch of that row alone."""
    if isinstance(processor, transformers.PrefixConstrainedLogitsProcessor):
        allowed = processor._prefix_allowed_tokens_fn
        return transformers.PrefixConstrainedLogitsProcessor(lambda _, tokens: allowed(row, tokens), 1)
    for kind, name in _BY_ROW.items():
        if isinstance(processor, kind) and isinstance(values := getattr(processor, name), Tensor) and len(values) > 1:
            processor = copy.copy(processor)
            setattr(processor, name, values[row : row + 1])
    return processor


def _refuse_unsupported(config: Any, model_kwargs: dict[str, Any], mask: Tensor, processors: Sequence[Any]) -> None:
    cache = model_kwargs.get("cache", model_kwargs.get("past_key_values"))
    positions = model_kwargs.get("position_ids")
    returns = config.return_dict_in_generate
    whole_batch = (
        transformers.EncoderNoRepeatNGramLogitsProcessor,
        transformers.SynthIDTextWatermarkLogitsProcessor,
    )
    refused = {
        "beam search (num_beams)": (config.num_beams or 1) > 1,
        "contrastive search (penalty_alpha)": config.penalty_alpha,
        "dola_layers": config.dola_layers,
        "guidance_scale": config.guidance_scale not in (None, 1),
        "output_attentions": returns and config.output_attentions,
        "output_hidden_states": returns and config.output_hidden_states,
        "a cache that already holds tokens": cache is not None and cache.get_seq_length() > 0,
        "position_ids of your own": positions is not None and bool(((positions != mask.cumsum(-1) - 1) & mask).any()),
        **{f"{type(each).__name__} on a batch": len(mask) > 1 for each in processors if isinstance(each, whole_batch)},
        **{name: True for name, value in model_kwargs.items() if value is not None and name not in _UNDERSTOOD},
    }
    if names := [name for name, asked in refused.items() if asked]:
        raise Unsupported(f"dspark.generate cannot do {', '.join(names)}; leave out custom_generate for this call")
