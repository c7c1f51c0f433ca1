"""Examining a model with a drafter: whether they fit, why acceptance is low, and what the pair gains."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dspark._generation.pipeline import Pipeline
from dspark._loading import drafters
from dspark._measuring.doctor import Finding, causes, trial
from dspark.errors import InvalidArgument


@dataclass(frozen=True)
class Candidate:
    """The drafter to examine. It is not loaded, since it may not fit."""

    name: str
    folder: Path | None
    """Copying and plain decoding have no folder."""

    @classmethod
    def find(cls, name: str) -> "Candidate":
        return cls(name, None if name in ("copy", "none") else drafters.find(name))

    def target_name(self) -> str:
        """Returns the model to examine it with, if the user names none."""
        name = drafters.DrafterSpec.read(self.folder).target_name if self.folder else drafters.BUNDLED_TARGET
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
    if drafter.folder:
        try:
            model.check_drafter(drafter.folder)
        except InvalidArgument as error:
            if drafter.name != "auto":
                yield causes.misfit(plain, drafter.folder, error)
                return
            yield Finding("note", "drafter", "no bundled one fits, so drafts are only copied; `dspark train` makes one")
            drafter = Candidate.find("copy")
    found = list(causes.template(plain, raw=raw))
    if drafter.folder:
        yield Finding("ok", "drafter", "its shapes and vocabulary fit the model")
        found += causes.examine(plain, drafter.folder, prompts, max_tokens)
        found = found or [Finding("ok", "acceptance", "no sign of a wrong target, layers, block layout or template")]
    yield from found
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            drafting = plain.with_drafter(drafter.name, "auto")
    except InvalidArgument as error:
        yield Finding("problem", "drafter", str(error))
        return
    yield from trial.examine(plain, drafting, prompts, max_tokens)
