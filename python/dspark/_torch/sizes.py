"""Refusing a config whose sizes are absurd, before transformers builds or allocates anything for them."""

import re
from pathlib import Path
from typing import Any

import torch

from dspark._support.files import read_json
from dspark._text.vocabulary import MAX_VOCABULARY
from dspark.errors import InvalidArgument

_LIMITS = {
    r"((n|num)_.*(?<!per_)layers?)|(en|de)coder_layers|depth": 1024,
    r".*head_dim": 4096,
    r"vocab_size": MAX_VOCABULARY,
    r".*_(size|dim|heads?|experts)|n_embd|n_inner|d_model": 1 << 24,
}
"""The largest value of the keys that match each pattern. The first match counts."""
_SLACK_BYTES = 128 << 20


def check_config(path: Path) -> None:
    """Checks the sizes in a config.json, and in the configs nested in it."""
    configs = [read_json(path)]
    while configs:
        for key, value in configs.pop().items():
            if isinstance(value, dict):
                configs.append(value)
            elif isinstance(value, int) and (limit := _limit(key)) and value > limit:
                raise InvalidArgument(f"{path}: {key} is {value}, and can be at most {limit}; restore the file")


def _limit(key: str) -> int | None:
    return next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)), None)


def check_weights(folder: Path, loader: Any, config: Any, trust_remote_code: bool) -> None:
    """Checks that the files are large enough for the config, since transformers allocates the tensors they lack."""
    with torch.device("meta"):
        parameters = loader.from_config(config, trust_remote_code=trust_remote_code).num_parameters()
    stored = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
    least_bits = 1 if getattr(config, "quantization_config", None) else 8
    if parameters * least_bits // 8 > stored + _SLACK_BYTES:
        raise InvalidArgument(
            f"{folder}: config.json describes {parameters:,} parameters, and the files hold {stored:,} bytes; "
            "check that its weights are all there, and belong to that config"
        )
