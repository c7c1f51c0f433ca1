"""Why a drafter's acceptance is low. Each guess is tried: the drafter is rerun as that guess would have it."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dspark import _core
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline
from dspark._loading import drafters
from dspark._measuring.doctor import Finding
from dspark._measuring.recording import draft_everywhere
from dspark._support.files import read_json
from dspark._support.outputs import write_json
from dspark.errors import InvalidArgument

_LOW = 0.25
"""A drafter with fewer accepted drafts at a position than this, without copying, has clearly not met its target."""
_GAIN = 1.05
_STANDARD_ERRORS = 3
_CHAT_TOKENS = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>", "<|turn>", "<|user|>", "[INST]")

Config = dict[str, Any]


class _Guess(NamedTuple):
    """A possible mistake in a config, with its correction in words and as a whole config."""

    fault: str
    correction: str
    config: Config


def examine(pipeline: Pipeline, folder: Path, prompts: Sequence[Sequence[int]], max_tokens: int) -> Iterator[Finding]:
    """Yields the causes that it finds of low acceptance, for the drafter in `folder` on the pipeline's model."""
    config, spec = read_json(folder / "config.json"), drafters.DrafterSpec.read(folder)
    tables, params = pipeline.model.tables(), SamplingParams(max_tokens=max_tokens, temperature=0)

    def load(changed: Config) -> _core.Network:
        with _variant(pipeline, folder, changed) as variant:
            # Copying works whatever is wrong with the network, and would hide it.
            return _core.Network(pipeline.model.backend, variant, tables, pipeline.model.real_tokens, ["copying"])

    def accepted(network: _core.Network) -> NDArray[np.int64]:
        drafted = draft_everywhere(pipeline.with_drafter(network, "fixed:0"), prompts, params)
        return np.array([each.accepted for request in drafted for each in request[:max_tokens]])

    network = load(config)
    own, better = accepted(network), []
    for guess in _guesses(config, spec):
        try:
            theirs = accepted(load(guess.config))
        except InvalidArgument:
            continue
        if _is_better(theirs, own):
            gain = f"{own.mean():.2f} to {theirs.mean():.2f} drafts a position"
            advice = f"{guess.correction} in its config.json takes acceptance from {gain}; make that change"
            better.append((theirs.mean(), Finding("problem", guess.fault, advice)))
    if better:
        yield max(better)[1]

    is_low, has_other_weights = (
        own.mean() < _LOW and not better,
        drafters.has_other_weights(network, tables, pipeline.model.backend),
    )
    retrain = f"dspark train --model {pipeline.model.name} --init DRAFTER --out DIR"
    remedy = f"use the model that it was trained for, or: {retrain}"
    if has_other_weights:
        reason = f"the drafter was trained for {spec.target_name}, and this model has other weights"
        yield Finding("problem" if is_low else "note", "wrong target", f"{reason}; {remedy}")
    elif is_low and network.target_sample is None:
        reason = f"only {own.mean():.2f} drafts a position are accepted, and no change to its config helps"
        yield Finding("problem", "wrong target", f"{reason}; {remedy}")
    elif is_low:
        reason = f"this is the drafter's own target, yet only {own.mean():.2f} drafts a position are accepted"
        yield Finding("problem", "too little training", f"{reason}; train for longer, on prompts like these")


def misfit(pipeline: Pipeline, folder: Path, error: InvalidArgument) -> Finding:
    """Explains why the drafter does not fit the model at all."""
    with suppress(InvalidArgument):
        spec = drafters.DrafterSpec.read(folder)
        for guess in _guesses(read_json(folder / "config.json"), spec):
            with suppress(InvalidArgument), _variant(pipeline, folder, guess.config):
                return Finding(
                    "problem", guess.fault, f"{error}. Or put {guess.correction} in its config.json, with which it fits"
                )
    return Finding("problem", "wrong target", str(error))


def template(pipeline: Pipeline, *, raw: bool) -> Iterator[Finding]:
    why = "A drafter learns from the model's answers in a chat, and does worse on other text"
    if pipeline.tokenizer.template and raw:
        yield Finding(
            "problem", "missing chat template", f"the prompts bypass the model's template. {why}; leave out --raw"
        )
    pieces = pipeline.tokenizer.pieces
    marks = [mark for mark in _CHAT_TOKENS if mark.encode() in pieces]
    if marks and not pipeline.tokenizer.template:
        remedy = "unless it is a base model, restore chat_template.jinja or tokenizer_config.json"
        yield Finding(
            "problem", "missing chat template", f"the tokenizer has {marks[0]} but no template. {why}; {remedy}"
        )


def _guesses(config: Config, spec: drafters.DrafterSpec) -> Iterator[_Guess]:
    """Yields the mistakes that are common in a drafter's config."""
    nested = config.get("dflash_config") or {}

    def guess(fault: str, key: str, value: object) -> _Guess:
        changed = {"dflash_config": nested | {key: value}} if key in nested else {key: value}
        return _Guess(fault, f'"{key}": {json.dumps(value)}', config | changed)

    key, layer_ids = drafters.layer_ids_entry(config, spec.layer_ids)
    for shift in (1, -1):
        yield guess("layers off by one", key, [layer + shift for layer in layer_ids])
    if not spec.always_greedy:
        yield guess("wrong block layout", "sample_from_anchor", spec.num_drafts < spec.block_size)


@contextmanager
def _variant(pipeline: Pipeline, source: Path, config: Config) -> Iterator[Path]:
    """Yields a folder with the same weights under another config, and no calibration. They must fit the model."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_json(folder / "config.json", config)
        for file in source.glob("model*.safetensors*"):
            try:
                (folder / file.name).symlink_to(file.resolve())
            except OSError:
                shutil.copyfile(file, folder / file.name)
        pipeline.model.check_drafter(folder)
        yield folder


def _is_better(theirs: NDArray[np.int64], own: NDArray[np.int64]) -> bool:
    """Says whether `theirs` is clearly higher. Both met the same text, so they are compared position by position."""
    gains = theirs[: len(own)] - own[: len(theirs)]
    return bool(
        theirs.mean() > _GAIN * own.mean() and gains.mean() > _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5
    )
