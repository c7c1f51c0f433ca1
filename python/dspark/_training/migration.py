"""Resuming runs of format version 1 (`docs/formats.md`).

Their checkpoints lack `earlier_rows`, which were read again from the drafter that the run started from. They also name
the bundled drafter by a digest of its weights, and those have changed. So its rows are kept here.
"""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from dspark._training.origins import BUNDLED_INIT

ROWS = "markov_head.earlier_rows"
_BUNDLED_DIGEST = "ae794ded89471ca06ab11c09c83cc95ca6e1d7e05f20445e7d85d6e4aa57ac2a"
_BUNDLED_ROWS = Path(__file__).with_suffix(".safetensors")


def identity(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a run's identity would be today."""
    is_bundled = (stored.get("init"), wanted["init"]) == (_BUNDLED_DIGEST, BUNDLED_INIT)
    return {**stored, "init": BUNDLED_INIT} if is_bundled else stored


def missing(stored: Mapping[str, Any], saved: Container[str], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What a checkpoint with the `saved` names lacks by its age. `state` is as `--init` made it."""
    if stored["format_version"] != 1 or ROWS in saved or ROWS not in state:
        return {}
    return load_file(_BUNDLED_ROWS) if stored.get("init") == _BUNDLED_DIGEST else {ROWS: state[ROWS]}
