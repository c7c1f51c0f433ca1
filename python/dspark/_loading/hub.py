"""From a folder or a Hugging Face id to a local folder. `huggingface_hub` does the downloading and the caching."""

import glob
import os
import re
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dspark._support.files import StrPath, read_json
from dspark.errors import Error, InvalidArgument

RepositoryKind = Literal["model", "drafter", "tokenizer"]

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
"""These are in the order in which transformers prefers them."""
_ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
_TOKENIZER = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
_VOCABULARIES = ["vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "*.tiktoken", "tokenizer.model.v*"]
"""A tokenizer is built from these where there is no `tokenizer.json`."""
_CONFIGS: dict[RepositoryKind, list[str]] = {
    "model": ["config.json", "generation_config.json", ADAPTER_CONFIG, *_TOKENIZER],
    "drafter": ["config.json", "calibration.json", "mask_embedding.pt"],
    "tokenizer": ["config.json", *_TOKENIZER],
}


def resolve(
    name: StrPath, what: RepositoryKind, revision: str | None = None, *, trust_remote_code: bool = False
) -> Path:
    """Returns the folder of a model, an adapter, a drafter or a tokenizer, after downloading what it lacks."""
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InvalidArgument(f"revision must name a branch, a tag or a commit, got {revision!r:.100}")
    # Unlike `Path`, these take a name that no system can have, such as `~nobody/x`, for one that does not exist.
    local = os.path.expanduser(name)
    if os.path.isdir(local):
        if revision is not None:
            raise InvalidArgument(f"{local} is a folder, which has no revisions; leave out revision, or give a hub id")
        folder = Path(local)
    elif isinstance(name, str) and not os.path.exists(local) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        folder = _download(name, what, revision, trust_remote_code)
    else:
        raise InvalidArgument(f"the {what} {os.fspath(name)!r} is neither a folder nor a Hugging Face id (owner/name)")
    is_adapter = what == "model" and (folder / ADAPTER_CONFIG).is_file()
    if what != "tokenizer" and not is_adapter and not (folder / "config.json").is_file():
        raise InvalidArgument(f"{os.fspath(name)} has no config.json, so it is not a {what}; pass the folder that has")
    return folder


def has_weights(folder: Path) -> bool:
    return any((folder / file).exists() for file in _WEIGHTS)


def _download(name: str, what: RepositoryKind, revision: str | None, trust_remote_code: bool) -> Path:
    """Returns the hub's current version of the revision, or the cached one if that cannot be had."""
    from huggingface_hub import HfApi, constants, errors

    files, wanted = _Files(name, what, trust_remote_code), revision or "main"
    try:
        cached: Path | None = files.fetch(wanted, from_cache=True)
    except Exception:  # The hub's HTTP client, and so its exceptions, differ between versions.
        cached = None
    commit = None
    try:
        commit = HfApi().model_info(name, revision=wanted, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        folder = files.fetch(commit or wanted)
        # Only now does the cache learn where the branch points, so that a failed update leaves the old model usable.
        return folder if folder == cached else files.fetch(wanted)
    except errors.RevisionNotFoundError:
        raise InvalidArgument(f"the {what} {name!r} has no revision {wanted!r}; check the spelling") from None
    except Exception as error:
        if not cached:
            raise _explained(error, f"{what} {name!r}", is_known=commit is not None) from error
        if commit:
            warnings.warn(f"{name} has changed, and its download failed; the cached version is used", stacklevel=2)
        return cached


@dataclass(frozen=True)
class _Files:
    """The files that dspark reads of one repository."""

    name: str
    what: RepositoryKind
    trust_remote_code: bool

    def fetch(self, revision: str, *, from_cache: bool = False) -> Path:
        """Repositories often hold the same weights in several formats, so the first files say which to ask for."""
        from huggingface_hub import snapshot_download

        def snapshot(revision: str, patterns: Sequence[str]) -> Path:
            # The configs are always named, because the library warns of patterns that match nothing.
            allowed = [*_CONFIGS[self.what], *patterns]
            options: dict[str, Any] = {"local_files_only": from_cache, "tqdm_class": _patient_bar()}
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=allowed, **options))

        # A snapshot's folder is named after its commit, which keeps the later files to the same one.
        folder = snapshot(revision, _WEIGHTS[:2] if self.what != "tokenizer" else [])

        def first_of(alternatives: Sequence[str]) -> str | None:
            for file in alternatives:
                if (folder / file).exists() or (snapshot(folder.name, [file]) / file).exists():
                    return file
            return None

        if self.what != "drafter" and (self.trust_remote_code or not (folder / "tokenizer.json").exists()):
            snapshot(folder.name, [*_VOCABULARIES, *(["*.py"] if self.trust_remote_code else [])])
        if self.what == "tokenizer":
            return folder
        if (folder / ADAPTER_CONFIG).exists():
            first_of(_ADAPTER_WEIGHTS)
        weights = first_of(_WEIGHTS)
        if weights and weights.endswith(".index.json"):
            shards = read_json(folder / weights).get("weight_map")
            if not isinstance(shards, dict) or not shards:
                raise InvalidArgument(f"{weights} of {self.name} lists no shards; try another revision")
            snapshot(folder.name, sorted({glob.escape(str(shard)) for shard in shards.values()}))
        return folder


def _explained(error: Exception, what: str, *, is_known: bool) -> Error:
    """Explains a failure to download. `is_known` says whether the hub has answered that the repository exists."""
    from huggingface_hub import errors

    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    is_denied = any(getattr(response, "status_code", None) in (401, 403, 404) for response in responses)
    if isinstance(error, Error):
        return error
    if isinstance(error, errors.GatedRepoError) or (is_denied and is_known):
        return Error(f"the {what} is gated; accept its terms on huggingface.co, then `hf auth login`")
    if is_denied or isinstance(error, errors.HFValidationError):
        return InvalidArgument(
            f"there is no {what}, as a folder or on Hugging Face; check the spelling and any revision, "
            "and run `hf auth login` if it is private"
        )
    if isinstance(error, OSError) and error.filename:
        return Error(f"cannot store the {what} in {error.filename}: {error.strerror}")
    return Error(
        f"the {what} is not cached, or only in part, and Hugging Face cannot be reached; "
        "connect to the network (and unset HF_HUB_OFFLINE), or pass a local folder"
    )


def _patient_bar() -> Any:
    """Returns the hub's progress bar, shown only after a second, so that loading what is cached prints nothing."""
    from huggingface_hub.utils.tqdm import tqdm

    shown_from = time.monotonic() + 1

    class PatientBar(tqdm):
        monitor_interval = 0  # Otherwise each such class starts a thread that never ends.

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1, "leave": False})  # type: ignore[no-untyped-call]

        def display(self, *args: Any, **options: Any) -> Any:
            return time.monotonic() > shown_from and super().display(*args, **options)

    return PatientBar
