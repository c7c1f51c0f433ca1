"""A drafter's model card."""

import hashlib
import re
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dspark._export.commands import ServedModel
from dspark._loading import hub
from dspark._loading.drafters import DrafterSpec
from dspark._measuring.comparison import as_table

if TYPE_CHECKING:
    from dspark._training.run import RunState

_UNSEALED_CARD = re.compile(
    r"""---
base_model: (?P<target>.+)
tags: \[dspark, speculative-decoding\]
---

# A DSpark drafter for (?P=target)

    dspark generate --model (?P=target) --drafter THIS_FOLDER "Hello"

It changes how fast that model writes, and not what it writes\. `dspark train` made it in \d+ minutes:
[\d,]+ steps on [\d,]+ answers, [\d,]+ tokens in all\.

\| Design \| Value \|
(\|.*\|\n){6}
Measured by decoding \d+ held-out prompts at temperature 1, with every draft verified:

\| Figure \| Value \|
(\|.*\|\n){5}"""
)
"""The card that a run of format version 2 ended in."""


def write(
    spec: DrafterSpec, model: ServedModel, run_state: "RunState", init: str | None, figures: Mapping[str, Any]
) -> str:
    from huggingface_hub import ModelCardData

    def show(value: float | None, form: str) -> str:
        return "n/a" if value is None else format(value, form)

    header = ModelCardData(base_model=hub.split_tag(model.name)[0], tags=["dspark", "speculative-decoding"]).to_yaml()
    command = shlex.join(["dspark", "generate", "--model", *model.arguments(), "--drafter", "THIS_FOLDER", "Hello"])
    code_block = "\n".join(f"    {line}" for line in re.split("\r\n?|\n", command))
    minutes = run_state.seconds / 60
    by_position = ", ".join(show(rate, ".2f") for rate in figures["acceptance_by_position"] or [None])
    heading, *rows = (f"| {' | '.join(row)} |" for row in as_table(figures["comparison"]))
    compared = "\n".join(rows)
    body = f"""---
{header}
---

# A DSpark drafter for {_as_text(model.name)}

{code_block}

It changes how fast that model writes, and not what it writes. `dspark train` made it in {minutes:.0f} minutes:
{run_state.step:,} steps on {run_state.answers:,} answers, {run_state.tokens:,} tokens in all.

| Design | Value |
|---|---|
| Started from | {_as_text(init or "random weights")} |
| Layers | {len(spec.sliding)}, reading the target's {", ".join(map(str, spec.layer_ids))} |
| Sequential head | {f"{spec.head}, rank {spec.rank}" if spec.head else "none"} |
| Copy gate | {"yes" if spec.copy_head else "no"} |
| Drafts in a block | {spec.num_drafts}, from {spec.draft_vocab:,} tokens |

Measured by decoding {figures["prompts"]} held-out prompts at temperature 1, with every draft verified:

| Figure | Value |
|---|---|
| Accepted length | {figures["accepted_length"]:.2f} |
| Acceptance by position | {by_position} |
| ROC-AUC of confidence | {show(figures["auc"], ".3f")} |
| Calibration error of survival | {show(figures["ece"], ".1%")} |

On the same held-out answers, with the coupled rule:

{heading}
|---|---|---|
{compared}

"""
    # A file's name may hold bytes that are not text.
    return _sealed(body.encode(errors="backslashreplace").decode())


def is_unedited(card: str) -> bool:
    """Says whether a card is still as training wrote it, and so holds nothing of the user's."""
    return card == _sealed(card.rpartition("<!--")[0]) or _UNSEALED_CARD.fullmatch(card) is not None


def _sealed(body: str) -> str:
    digest = hashlib.sha256(body.encode()).hexdigest()[:16]
    return f"{body}<!-- `dspark train --overwrite` replaces this card only while it is unedited: {digest} -->\n"


def _as_text(name: str) -> str:
    """Escapes a name so that Markdown shows it as it is, on one line."""
    escaped = re.sub(r"[\\`*_~\[\]<>&|#$]", r"\\\g<0>", name)
    return re.sub("[\0-\x1f\x7f]", lambda control: f"&#{ord(control[0])};", escaped)
