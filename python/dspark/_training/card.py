"""A drafter's model card."""

from collections.abc import Mapping
from typing import Any


def write(target: str, answers: int, tokens: int, steps: int, minutes: float, figures: Mapping[str, Any]) -> str:
    def show(value: float | None, form: str) -> str:
        return "n/a" if value is None else format(value, form)

    by_position = ", ".join(show(rate, ".2f") for rate in figures["acceptance_by_position"] or [None])
    return f"""---
base_model: {target}
tags: [dspark, speculative-decoding]
---

# A DSpark drafter for {target}

    dspark generate --model {target} --drafter THIS_FOLDER "Hello"

It changes how fast that model writes, and not what it writes. `dspark train` made it in {minutes:.0f} minutes:
{steps:,} steps on {answers:,} of the model's own answers, {tokens:,} tokens in all.

Measured by decoding {figures["prompts"]} held-out prompts at temperature 1, with every draft verified:

| Figure | Value |
|---|---|
| Accepted length | {figures["accepted_length"]:.2f} |
| Acceptance by position | {by_position} |
| ROC-AUC of confidence | {show(figures["auc"], ".3f")} |
| Calibration error of survival | {show(figures["ece"], ".1%")} |
"""
