"""From `LLM`'s `drafter` argument to a loaded drafter."""

import os
import warnings
from dataclasses import dataclass
from typing import Any, Literal

from dspark import _core
from dspark._loading import draft_models, drafters, hub, inner_drafters
from dspark._loading.drafters import COPYING, LoadedDrafter
from dspark._loading.known_models import KnownModel, Repository, Sizes, recognize
from dspark._loading.loaded import LoadedModel
from dspark._loading.model_files import ModelFiles
from dspark._loading.own_drafters import OwnDrafter, is_own_drafter
from dspark._support.terminal import say
from dspark.errors import Error, InvalidArgument

KEYWORDS = ("auto", "mtp", "copy", "none")
"""These name a drafter, and are no folder or id."""
_MEANINGS = {
    "bundled": "the drafter that comes with dspark",
    "mtp": "the model's own head for multi-token prediction",
    "dspark": "the DSpark drafter in the model's own files",
    "published": "the drafter that was published for this model",
    "smaller": "a smaller model of the same family",
    "community": "a community drafter, which dspark fetches only if you name it",
    "copy": "what followed the same words earlier in the text",
}


@dataclass(frozen=True)
class Choice:
    """Something that could draft for a model."""

    kind: Literal["bundled", "mtp", "dspark", "published", "smaller", "community", "copy"]
    repository: Repository | None = None

    @property
    def name(self) -> str:
        return self.repository.id if self.repository else "mtp" if self.kind == "dspark" else self.kind

    def __str__(self) -> str:
        licence = f" ({self.repository.licence})" if self.repository else ""
        return f"{self.name}, {_MEANINGS[self.kind]}{licence}"


def choose(drafter: Any, model: LoadedModel) -> LoadedDrafter | None:
    """Loads the drafter that `LLM`'s `drafter` argument stands for. Returns None for plain decoding."""
    if drafter is None or drafter == "none":
        return None
    if drafter == "auto" and model.no_drafts_reason:
        warnings.warn(
            f"{model.name} decodes plainly, with no drafts, since {model.no_drafts_reason}; to do without this "
            "warning, choose the drafter 'none'",
            stacklevel=4,
        )
        return None
    model.require_drafts("choose the drafter 'none' to decode plainly")
    if is_own_drafter(drafter):
        own = OwnDrafter(drafter, model)
        return LoadedDrafter(own.name, own)
    if drafter == "copy":
        return COPYING
    if drafter == "auto":
        return _choose_best(model)
    if drafter == "mtp":
        return inner_drafters.load(model)
    if isinstance(drafter, LoadedDrafter):
        return drafter
    if isinstance(drafter, _core.Drafter):
        return LoadedDrafter(repr(drafter), drafter._network)
    if isinstance(drafter, _core.Network):
        return LoadedDrafter(drafter.target_name, drafter)
    if not isinstance(drafter, str | os.PathLike):
        raise InvalidArgument(
            "drafter must be 'auto', 'mtp', 'copy', None, a Drafter or an object like one, or the folder, hub id or "
            f"GGUF file of a drafter or of a smaller model; got {drafter!r:.100}"
        )
    name, path = os.fspath(drafter), hub.resolve(drafter, "drafter")
    if not draft_models.is_model(path):
        return drafters.load(name, path, model)
    # A drafter's download leaves out the tokenizer.
    return draft_models.load(name, ModelFiles.find(drafter if path.is_dir() else path), model)


def choices(model: LoadedModel) -> list[Choice]:
    """Returns what could draft for a model, best first. Nothing is downloaded."""
    if model.no_drafts_reason:
        return []
    found = []
    try:
        model.check_drafter(drafters.BUNDLED)
        found.append(Choice("bundled"))
    except InvalidArgument:
        if inner := inner_drafters.find(model):
            found.append(Choice(inner))
        if known := _recognize(model):
            listed = [Choice("published", known.published), Choice("smaller", known.smaller)]
            found += [each for each in (*listed, Choice("community", known.community)) if each.repository]
    return [*found, Choice("copy")]


def _choose_best(model: LoadedModel) -> LoadedDrafter:
    """Loads the first choice that can be had, and says which that is."""
    listed = choices(model)
    if listed[0].kind == "bundled":
        return drafters.load("bundled", drafters.BUNDLED, model)
    community = next((f"drafter={each.name!r}" for each in listed if each.kind == "community"), None)
    for choice in listed:
        if choice.kind in ("community", "copy"):
            continue
        try:
            loaded = _fetch(choice, model) if choice.repository else inner_drafters.load(model)
        except Error as error:
            say(f"cannot draft with {choice.name}: {error}")
            continue
        other = f". The community's {community} may be faster" if community else ""
        say(f"drafting with {choice.name}, {_MEANINGS[choice.kind]}{other}")
        return loaded
    # The smaller models of a recurrent family are recurrent too, and so cannot draft.
    advice = "" if getattr(model.target, "request_bytes", 0) else "pass a smaller model of its family, or "
    advice = f"pass the community's {community}, or " if community else advice
    warnings.warn(
        f"no drafter is at hand for {model.name}, so drafts are only copied; for more speed, {advice}make a drafter "
        "with `dspark train`",
        stacklevel=5,
    )
    return COPYING


def _fetch(choice: Choice, model: LoadedModel) -> LoadedDrafter:
    known, name = _recognize(model), choice.name
    # If only the model's name is the known one's, the small files must show a fit before the weights are fetched.
    if known and known.sizes != _sizes(model):
        small_files = hub.resolve(name, "tokenizer")
        if choice.kind == "published":
            model.check_drafter(small_files)
        else:
            draft_models.check_tokenizer(name, ModelFiles(small_files, None).read_tokenizer(), model)
    if hub.would_download(name):
        say(f"downloading {choice}; to do without it, choose the drafter 'copy'")
    if choice.kind == "published":
        return drafters.load(name, drafters.find(name), model)
    return draft_models.load(name, ModelFiles.find(name), model)


def _recognize(model: LoadedModel) -> KnownModel | None:
    return recognize([hub.short_name(model.name), *model.other_names], _sizes(model))


def _sizes(model: LoadedModel) -> Sizes:
    return Sizes(model.target.hidden_size, model.target.num_layers, model.target.vocab_size)
