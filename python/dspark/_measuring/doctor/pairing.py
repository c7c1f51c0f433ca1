"""Examining a model with a drafter: whether they fit, why acceptance is low, and what the pair gains."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dspark._generation.pipeline import Pipeline
from dspark._loading import choice, draft_models, drafters, hub
from dspark._measuring.doctor import Finding, causes, trial
from dspark.errors import InvalidArgument, Unsupported


@dataclass(frozen=True)
class Candidate:
    """The drafter to examine. It is not loaded, since it may not fit."""

    name: str
    folder: Path | None
    """Only a trained drafter that the user has named has a folder."""

    @classmethod
    def find(cls, name: str) -> "Candidate":
        if name in choice.KEYWORDS:
            return cls(name, None)
        path = hub.resolve(name, "drafter")
        return cls(name, None if draft_models.is_model(path) else path)

    def target_name(self) -> str:
        """Returns the model to examine it with, if the user names none."""
        if self.name == "mtp":
            raise InvalidArgument("an MTP head is part of a model; give that as --model")
        if self.name in choice.KEYWORDS:
            return drafters.BUNDLED_TARGET
        name = drafters.target_name(self.folder) if self.folder else None
        if not name:
            raise InvalidArgument("this drafter does not name its target; give that as --model")
        return name


def examine(
    plain: Pipeline, drafter: Candidate, prompts: Sequence[Sequence[int]], max_tokens: int, *, raw: bool
) -> Iterator[Finding]:
    """Yields findings as they are made. `plain` has no drafter, and `raw` says that the prompts skip the template."""
    model = plain.model
    yield Finding(
        "ok", "model", f"{model.name}, on the {model.runtime} runtime, {model.device}, {model.describe_precision()}"
    )
    if model.no_drafts_reason:
        reason = f"the model can only decode plainly, since {model.no_drafts_reason}"
        is_named = drafter.name not in ("auto", "none")
        yield (
            Finding("problem", "drafter", f"{reason}; leave out the drafter")
            if is_named
            else Finding("note", "drafter", reason)
        )
        return
    for rank, each in enumerate(choice.choices(model), 1):
        yield Finding("note" if each.kind == "community" else "ok", f"choice {rank}", str(each))
    if drafter.folder:
        try:
            model.check_drafter(drafter.folder)
        except InvalidArgument as error:
            yield causes.misfit(plain, drafter.folder, error)
            return
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            drafting = plain.with_drafter(drafter.name, "auto")
    except (InvalidArgument, Unsupported) as error:
        yield Finding("problem", "drafter", str(error))
        return
    found, loaded = list(causes.template(plain, raw=raw)), drafting.drafter
    if loaded and loaded.folder:
        yield Finding("ok", "drafter", f"{loaded.name}; its shapes and vocabulary fit the model")
        found += causes.examine(plain, loaded.folder, prompts, max_tokens)
        found = found or [Finding("ok", "acceptance", "no sign of a wrong target, layers, block layout or template")]
    elif loaded and isinstance(loaded.proposer, drafters.DraftModel):
        yield Finding("ok", "drafter", f"{loaded.name}; its tokenizer fits the model")
    elif loaded and loaded is not drafters.COPYING:
        yield Finding("ok", "drafter", f"{loaded.name}; its shapes and vocabulary fit the model")
    elif drafter.name == "auto":
        yield Finding("note", "drafter", "none is at hand, so drafts are only copied; `dspark train` makes one")
    yield from found
    yield from trial.examine(plain, drafting, prompts, max_tokens)
