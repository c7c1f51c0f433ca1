"""Moving a drafter to another size of its model's family.

A drafter meets its target only through `fc`, which mixes the target's features. The new target's features predict the
old one's well through a linear map, and that map folds into `fc`. The drafter keeps its own width, embedding and head.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspark._generation.engine import Request
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import EngineSettings, Pipeline
from dspark._loading import draft_models, known_models, models
from dspark._loading.drafters import DrafterSpec, layer_ids_entry
from dspark._loading.loaded import LoadedModel
from dspark._loading.models import LoadOptions
from dspark._training.answers import StoredAnswer
from dspark._training.options import TrainOptions
from dspark._training.run import InitialDrafter
from dspark.errors import Error, InvalidArgument

_PENALTY = 0.3
"""This is the ridge penalty for each row, on inputs whose mean square is 1."""
_MOST_ROWS = 24_000
_BATCH = 8


def is_needed(spec: DrafterSpec, model: LoadedModel) -> bool:
    """Says whether the drafter was trained for a model of other sizes."""
    target = model.target
    return spec.target_hidden != target.hidden_size or spec.target_layers not in (None, target.num_layers)


def load_source(config: Mapping[str, Any], options: TrainOptions, loading: LoadOptions) -> LoadedModel:
    """Loads the model that the drafter of this config was trained for."""
    ours, verifier = config.get("dspark") or {}, (config.get("speculators_config") or {}).get("verifier") or {}
    recorded = ours.get("target") or known_models.target_of(options.init or "") or verifier.get("name_or_path")
    reason = "init was trained for a model of other sizes, which is needed to move it to this one"
    if not (name := options.init_model or recorded):
        raise InvalidArgument(f"{reason}; name that model with --init-model, or init_model=")
    revision = None if options.init_model else ours.get("target_revision")
    # The user's trust, tokenizer and quantisation are for their own model.
    hardware = LoadOptions(revision=revision, device=loading.device, dtype=loading.dtype, threads=loading.threads)
    try:
        return models.load(name, hardware)
    except Error as error:
        raise type(error)(f"{reason}, but {error}. You can name it with --init-model, or init_model=") from None


def with_own_tables(init: InitialDrafter, source: LoadedModel, model: LoadedModel) -> InitialDrafter:
    """Returns the drafter with a copy of what it borrows from its `source`, which `model` cannot lend."""
    draft_models.check_tokenizer(source.name, source.tokenizer, model)
    embedding, head = map(torch.from_numpy, source.tables().arrays(source.backend))
    if (offsets := init.tensors.get("d2t")) is not None:
        head = head[offsets + torch.arange(len(offsets))]
    borrowed = {"embed_tokens.weight": embedding.bfloat16(), "lm_head.weight": head.bfloat16()}
    return replace(init, tensors=borrowed | init.tensors)


def moved_config(config: Mapping[str, Any], model: LoadedModel) -> dict[str, Any]:
    """Returns the config of a drafter that reads `model` at the depths at which it read its own target."""
    layers, source_layers = model.target.num_layers, config["num_target_layers"]
    ids = sorted({round((layer + 1) * layers / source_layers) - 1 for layer in DrafterSpec.of(config).layer_ids})
    changes = dict([("num_target_layers", layers), layer_ids_entry(config, ids)])
    if nested := config.get("dflash_config"):
        changes["dflash_config"] = nested | {key: value for key, value in changes.items() if key in nested}
    return {**config, **changes, "target_hidden_size": model.target.hidden_size}


def fit(
    init: InitialDrafter, source: LoadedModel, answers: Sequence[StoredAnswer], feature_power: Tensor, seconds: float
) -> Tensor:
    """Returns the `fc` that gives from the answers' features what the drafter's own gives from those of `source`."""
    fc, scale = init.tensors["fc.weight"].float(), (feature_power + 1e-12).rsqrt()
    gram, moments = torch.zeros(len(scale), len(scale)), torch.zeros(len(scale), len(fc))
    rows, deadline = 0, time.monotonic() + seconds
    for answer, features in _source_features(source, DrafterSpec.of(init.config).layer_ids, answers):
        outputs = features @ fc.T
        inputs = answer.read().features[: len(outputs)].float() * scale
        # A norm follows `fc`, so only a row's direction matters. This also tames the first position's huge values.
        size = outputs.square().mean(1, keepdim=True).sqrt() + 1e-12
        weight = size.median() / size
        inputs, outputs = inputs * weight, outputs * weight
        gram.addmm_(inputs.T, inputs)
        moments.addmm_(inputs.T, outputs)
        rows += len(inputs)
        if rows >= _MOST_ROWS or (rows >= len(scale) and time.monotonic() > deadline):
            break
    gram.diagonal().add_(_PENALTY * rows)
    return (torch.cholesky_solve(moments, torch.linalg.cholesky(gram)).T * scale).contiguous()


def _source_features(
    source: LoadedModel, layer_ids: Sequence[int], answers: Sequence[StoredAnswer]
) -> Iterator[tuple[StoredAnswer, Tensor]]:
    """Yields each answer with the features that `source` has along its tokens."""
    settings = EngineSettings(layer_ids=layer_ids, prefix_cache=False, max_batch=_BATCH)
    pipeline, params = Pipeline(source, None, settings, SamplingParams()), SamplingParams(max_tokens=1, temperature=0)
    prompts = (answer.read().tokens[:-1][: pipeline.max_context - 1].tolist() for answer in answers)
    with pipeline.engine.caller("inline", keep_features=True) as caller:
        for index, deltas in caller.run((Request(prompt, params) for prompt in prompts), _BATCH):
            if deltas[-1].error:
                raise Error(f"{source.name} failed to read an answer: {deltas[-1].error}")
            features = np.concatenate([delta._features for delta in deltas if delta._features is not None])
            yield answers[index], torch.from_numpy(features).reshape(-1, len(layer_ids) * source.target.hidden_size)
