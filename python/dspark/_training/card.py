"""A drafter's model card."""

from collections.abc import Mapping
from typing import Any

from dspark._drafters import Layout
from dspark._training.run import Place


def write(layout: Layout, place: Place, init: str | None, figures: Mapping[str, Any]) -> str:
    def show(value: float | None, form: str) -> str:
        return "n/a" if value is None else format(value, form)

    target = layout.target_name
    minutes = place.seconds / 60
    by_position = ", ".join(show(rate, ".2f") for rate in figures["acceptance_by_position"] or [None])
    return f"""---
base_model: {target}
tags: [dspark, speculative-decoding]
---

# A DSpark drafter for {target}

    dspark generate --model {target} --drafter THIS_FOLDER "Hello"

It changes how fast that model writes, and not what it writes. `dspark train` made it in {minutes:.0f} minutes:
{place.step:,} steps on {place.answers:,} answers, {place.tokens:,} tokens in all.

| Design | Value |
|---|---|
| Started from | {init or "random weights"} |
| Layers | {len(layout.sliding)}, reading the target's {", ".join(map(str, layout.layer_ids))} |
| Sequential head | {f"{layout.head}, rank {layout.rank}" if layout.head else "none"} |
| Copy gate | {"yes" if layout.copy_head else "no"} |
| Drafts in a block | {layout.num_drafts}, from {layout.draft_vocab:,} tokens |

Measured by decoding {figures["prompts"]} held-out prompts at temperature 1, with every draft verified:

| Figure | Value |
|---|---|
| Accepted length | {figures["accepted_length"]:.2f} |
| Acceptance by position | {by_position} |
| ROC-AUC of confidence | {show(figures["auc"], ".3f")} |
| Calibration error of survival | {show(figures["ece"], ".1%")} |
"""
