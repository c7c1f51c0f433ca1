"""A model's own sampling defaults, from its generation config."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dspark._generation.params import SamplingParams
from dspark.errors import InvalidArgument

_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "suppress_tokens": "logit_bias",
}
"""This maps a key of the generation config to the field that it sets."""

_ONLY_IN_OTHER_ENGINES: dict[str, object] = {
    "num_beams": 1,
    "min_length": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "top_h": None,
    "dola_layers": None,
    "watermarking_config": None,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "mirostat": 0,
    "xtc_probability": 0,
}
"""These are the keys that `SamplingParams` has no field for, with the value at which each does nothing."""


def overridden(defaults: SamplingParams, named: Mapping[str, Any]) -> SamplingParams:
    """Returns a model's defaults with the options that a user has named in their place."""
    implied: dict[str, Any] = {}
    if named.get("max_tokens") is not None:
        implied["min_tokens"] = min(defaults.min_tokens, named["max_tokens"])
    # The tokens that the model suppresses stay so.
    logit_bias = {**defaults.logit_bias, **named.get("logit_bias", {})}
    return replace(defaults, **{**implied, **named, "logit_bias": logit_bias})


def default_params(config: Mapping[str, Any], model: str, vocab_size: int) -> SamplingParams:
    """Returns the params that a generation config asks for. A key that cannot be applied is named in a warning."""
    params = SamplingParams()
    left_out = [key for key, neutral in _ONLY_IN_OTHER_ENGINES.items() if config.get(key) not in (None, neutral)]
    for key, field in _FIELDS.items():
        value: Any = config.get(key)
        if value is None:
            continue
        try:
            if key == "suppress_tokens":
                value = {token: -math.inf for token in value if 0 <= token < vocab_size}
            params = replace(params, **{field: value})
        except (InvalidArgument, TypeError):
            left_out.append(key)
    if left_out:
        listed = ", ".join(f"{key}={config[key]!r:.40}" for key in left_out)
        warnings.warn(f"default_params cannot apply {listed}, from the generation config of {model}", stacklevel=4)
    return replace(params, temperature=0) if config.get("do_sample") is False else params
