"""A call of `model.generate`, translated into engine requests and back."""

import warnings
import weakref
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from dspark._generation.custom_generate import processors
from dspark._generation.custom_generate.steps import Steps, Streamers
from dspark._generation.engine import Request
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import EngineSettings, Pipeline
from dspark._loading.models import LoadOptions
from dspark._loading.own_drafters import OwnDrafter, is_own_drafter, settings_of
from dspark._torch import adapters, rotary
from dspark._torch.description import NO_LIMIT
from dspark._torch.target import TorchTarget
from dspark.errors import Error

_pipelines: "weakref.WeakKeyDictionary[Any, tuple[tuple[Any, ...], Pipeline]]" = weakref.WeakKeyDictionary()
"""Each model's last pipeline is kept, so that its drafter is loaded, and its costs learned, once."""


class Generation:
    def __init__(
        self, model: Any, input_ids: Tensor, mask: Tensor, logits_processors: Any, criteria: Any, config: Any
    ) -> None:
        self._model, self._input_ids, self._mask = model, input_ids, mask
        self._processors, self._criteria, self._config = logits_processors, criteria, config
        limits = [each.max_length for each in criteria if type(each) is transformers.MaxLengthCriteria]
        self._max_length = min([*limits, NO_LIMIT])

    def run(self, drafter: Any, schedule: Any, streamers: Streamers, model_kwargs: dict[str, Any]) -> Any:
        model = _with_virtual_tokens(self._model)
        adapters.refuse_unsupported(model)
        if not (obstacle := self._obstacle_in_call()):
            pipeline = _pipeline_for(model, drafter, schedule)
            assert isinstance(pipeline.model.target, TorchTarget)
            if not (obstacle := self._obstacle_in_model(pipeline.model.target)):
                return self._speculate(pipeline, Steps(self._input_ids, self._criteria, self._config, streamers))
        warnings.warn(f"transformers decodes this call, with no drafts, since {obstacle}", stacklevel=2)
        return self._model._sample(
            self._input_ids, self._processors, self._criteria, self._config, streamer=streamers, **model_kwargs
        )

    def _obstacle_in_call(self) -> str | None:
        """Returns why running each row on its own might not give transformers' result, if the call has a reason."""
        hooks = adapters.hooks(self._model)
        if any("xlora" in str(hook.__module__) for hook in hooks):
            adapters.refuse_method("XLORA")
        if (self._mask[:, :-1] > self._mask[:, 1:]).any() or not self._mask[:, -1].all():
            return "the attention mask has padding that is not on the left; set padding_side='left'"
        if len(self._input_ids) == 1:
            return None
        if hooks:
            return "adapter_names gives each row its own adapter; pass one prompt at a time for speed"
        for processor in filter(processors.may_need_the_batch, self._processors):
            name = getattr(processor, "__name__", type(processor).__name__)
            return f"the logits processor {name} may need the whole batch; pass one prompt at a time for speed"
        return None

    def _obstacle_in_model(self, target: TorchTarget) -> str | None:
        """As `_obstacle_in_call`, for reasons that lie in how the model treats positions."""
        is_padded, rule = not self._mask.all(), target.findings.rule
        if self._max_length > target.max_positions:
            return f"the text may outgrow the model's {target.max_positions} positions; lower max_new_tokens for speed"
        if is_padded and not target.findings.ignores_padding:
            return "this model may count padding as positions; pass one prompt at a time for speed"
        changes_passes = is_padded or self._config.use_cache is False or self._config.prefill_chunk_size
        if changes_passes and rule and self._max_length > rule.free_length:
            return (
                f"beyond {rule.free_length} tokens this model's text depends on padding, use_cache and "
                "prefill_chunk_size"
            )
        return None

    def _speculate(self, pipeline: Pipeline, steps: Steps) -> Any:
        problem = None
        with pipeline.engine.caller("inline") as caller:
            caller.add(
                [self._request(row, steps, pipeline.model.target.vocab_size) for row in range(len(self._input_ids))]
            )
            for delta in caller.deltas():
                if steps.are_over:
                    return steps.result()
                # A row may fail beyond the step at which a criterion, still waiting for the others, will end it.
                problem = problem or delta.error
        raise Error(problem or f"the context ended after {pipeline.max_context} tokens; lower max_new_tokens")

    def _request(self, row: int, steps: Steps, vocab_size: int) -> Request:
        padded_prompt, prompt = self._input_ids[row], self._input_ids[row][self._mask[row]].tolist()
        shared = list(self._processors)
        options: dict[str, Any] = {"temperature": 1.0 if self._config.do_sample else 0.0}
        if self._config.do_sample and not steps.keeps_scores:
            shared, warpers = processors.split_warpers(shared)
            options |= warpers
        own: Any = transformers.LogitsProcessorList(
            processors.for_row(each, row, len(self._input_ids)) for each in shared
        )

        def process(tokens: list[int], logits: NDArray[np.float32]) -> Tensor:
            ids = torch.cat([padded_prompt, padded_prompt.new_tensor(tokens[len(prompt) :])])[None]
            raw = torch.tensor(logits, device=ids.device)[None]
            scores: Tensor = own(ids, raw)
            steps.add_scores(row, raw[0], scores[0])
            return scores[0].cpu()

        ends = [each.eos_token_id.tolist() for each in self._criteria if type(each) is transformers.EosTokenCriteria]
        params = SamplingParams(
            max_tokens=max(1, self._max_length - len(padded_prompt)),
            # From torch's generator, so that `torch.manual_seed` fixes the text.
            seed=int(torch.randint(2**62, ())) if self._config.do_sample else None,
            stop_token_ids=[token for tokens in ends for token in np.ravel(tokens) if 0 <= token < vocab_size],
            ignore_eos=True,
            logits_processors=[process] if own or steps.keeps_scores else [],
            **options,
        )
        return Request(prompt, params, lambda tokens: steps.add_token(row, tokens[-1]))


def _with_virtual_tokens(model: Any) -> Any:
    """Returns the PEFT model whose `generate` is running, if it does prompt learning, and otherwise `model`.

    transformers hands us the base model. PEFT adds its virtual tokens by lending it one of its own methods.
    """
    owner = getattr(model.prepare_inputs_for_generation, "__self__", model)
    return owner if hasattr(owner, "prompt_encoder") else model


def _pipeline_for(model: Any, drafter: Any, schedule: Any) -> Pipeline:
    methods = {name: adapters.method(config) for name, config in adapters.configs(model).items()}
    # A drafter of the user's may hold the model, which the cache would then keep alive. So it is held weakly, and known
    # by its id. The weak reference in the key tells it from a later object at the same address.
    is_own = is_own_drafter(drafter)
    is_held_weakly = is_own and hasattr(drafter, "__weakref__")
    identity = (id(drafter), is_held_weakly and weakref.ref(drafter), settings_of(drafter)) if is_own else drafter
    key = (identity, schedule, model.dtype, model.device, model.get_input_embeddings().weight.shape, methods)
    cached = _pipelines.get(model)
    if cached is None or cached[0] != key:
        # Like `generate`, it runs all rows at once, in any memory, and at any position that RoPE can rotate to.
        settings = EngineSettings(max_batch=1 << 16, kv_cache_bytes=2**63)
        plain = Pipeline.load(weakref.proxy(model), LoadOptions(), None, settings)
        assert isinstance(plain.model.target, TorchTarget)
        if rotary.parameter_sets(plain.model.target.config):
            plain.model.target.max_positions = NO_LIMIT
        pipeline = plain.with_drafter(drafter, schedule)
        if is_held_weakly and pipeline.drafter and isinstance(pipeline.drafter.proposer, OwnDrafter):
            pipeline.drafter.proposer.object = weakref.proxy(drafter)
        cached = _pipelines[model] = (key, pipeline)
    return cached[1]
