"""From a path or a Hugging Face id to local files. `huggingface_hub` does the downloading and the caching."""

import glob
import os
import re
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dspark._loading import gguf_files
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
_FOLDER_FILES = (".safetensors", ".json", ".model", ".pt", ".pth", "pytorch_model.bin")
"""A file with any other ending is taken for a GGUF file, since Ollama's have none."""
_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_ADDRESS = re.compile(
    r"(https?://)?(hf|huggingface)\.co/(?P<id>[\w.-]+/[\w.-]+)(:(?P<tag>.+)|/\w+/[^/]+/(?P<file>.+\.gguf).*|/.*)?"
)
_CONFIGS: dict[RepositoryKind, list[str]] = {
    "model": ["config.json", "generation_config.json", ADAPTER_CONFIG, *_TOKENIZER],
    "drafter": ["config.json", "calibration.json", "mask_embedding.pt"],
    "tokenizer": ["config.json", *_TOKENIZER],
}


def resolve(
    name: StrPath, what: RepositoryKind, revision: str | None = None, *, trust_remote_code: bool = False
) -> Path:
    """Returns the folder of a model, an adapter, a drafter or a tokenizer, after downloading what it lacks.

    Each may be a GGUF file instead. It is named by its path, or as `source:tag`, where the source is
    an id or a folder. For a split model, the result is one of its files.
    """
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InvalidArgument(f"revision must name a branch, a tag or a commit, got {revision!r:.100}")
    source, tag = split_tag(os.fspath(name))
    # Unlike `Path`, these take a name that no system can have, such as `~nobody/x`, for one that does not exist.
    local = os.path.expanduser(source)
    is_gguf_file = os.path.isfile(local) and tag is None and not local.endswith(_FOLDER_FILES)
    if os.path.isdir(local) or is_gguf_file:
        if revision is not None:
            kind = "file" if is_gguf_file else "folder"
            raise InvalidArgument(f"{local} is a {kind}, which has no revisions; leave out revision, or give a hub id")
        found = Path(local)
        if found.is_dir() and _means_gguf(what, tag, files := _list_folder(found)):
            found /= gguf_files.choose(files, tag, source)[0]
    elif isinstance(name, str) and not os.path.exists(local) and _ID.fullmatch(source) and not _has_gguf_ending(source):
        found = _download(_Files(source, tag, what, trust_remote_code), revision)
    else:
        raise _not_found(os.fspath(name), what)
    is_adapter = what == "model" and (found / ADAPTER_CONFIG).is_file()
    if found.is_dir() and what != "tokenizer" and not is_adapter and not (found / "config.json").is_file():
        if (found / "params.json").is_file():
            raise InvalidArgument(
                f"{os.fspath(name)} is in Mistral's or Meta's own format, with params.json and no config.json; "
                "pass the model's files for transformers, or a GGUF file"
            )
        raise InvalidArgument(f"{os.fspath(name)} has no config.json, so it is not a {what}; pass the folder that has")
    return found


def has_weights(folder: Path) -> bool:
    return any((folder / file).exists() for file in _WEIGHTS)


def would_download(repository: str) -> bool:
    """Says whether loading a repository would begin to fetch its weights."""
    from huggingface_hub import constants, try_to_load_from_cache

    is_cached = any(isinstance(try_to_load_from_cache(repository, file), str) for file in _WEIGHTS)
    return not is_cached and not constants.HF_HUB_OFFLINE


def short_name(name: str) -> str:
    """Returns the part of a path or an id that names the model. In the hub's cache, that is not the last part."""
    parts = Path(name).parts or ("",)
    return next((part for part in parts if part.startswith("models--")), parts[-1])


def split_tag(name: str) -> tuple[str, str | None]:
    """Parts `owner/name:Q4_K_M` at its colon. A colon in a path that exists, or after a drive's letter, is no tag's."""
    source, _, tag = name.rpartition(":")
    is_tagged = len(source) > 1 and tag and not tag.startswith("/") and not os.path.exists(os.path.expanduser(name))
    return (source, tag) if is_tagged else (name, None)


def _has_gguf_ending(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _not_found(name: str, what: RepositoryKind) -> InvalidArgument:
    """Explains a name that stands for nothing, and says what was probably meant."""
    source, tag = split_tag(name)
    local = os.path.expanduser(source)
    if os.path.isfile(local) and tag is not None:
        return InvalidArgument(f"{source} is one file, and a tag chooses among several; leave out ':{tag}'")
    if address := _ADDRESS.fullmatch(name):
        meant = ":".join(filter(None, [address["id"], address["file"] or address["tag"]]))
        return InvalidArgument(f"the {what} {name!r} is an address; write it as {meant!r}")
    if _has_gguf_ending(name):
        return InvalidArgument(f"there is no file {name!r}; check the path, or for the hub write owner/name:FILE.gguf")
    advice = "; pass the folder that holds this file" if os.path.isfile(local) else ""
    return InvalidArgument(f"the {what} {name!r} is neither a folder nor a Hugging Face id (owner/name){advice}")


def _list_folder(folder: Path) -> list[str]:
    """Returns those of a folder's files by which `_means_gguf` decides."""
    others = (*_WEIGHTS, ADAPTER_CONFIG, "tokenizer.json")
    return [*gguf_files.list_folder(folder), *(file for file in others if (folder / file).exists())]


def _means_gguf(what: RepositoryKind, tag: str | None, files: Sequence[str]) -> bool:
    """Says whether a name stands for GGUF files. Without a tag it does only if there is nothing else to load."""
    if tag is not None:
        return True
    others = {"tokenizer.json", *_WEIGHTS} if what == "tokenizer" else {*_WEIGHTS, ADAPTER_CONFIG}
    return bool(gguf_files.models(files)) and others.isdisjoint(files)


def _download(files: "_Files", revision: str | None) -> Path:
    """Returns the hub's current version of the revision, or the cached one if that cannot be had."""
    from huggingface_hub import HfApi, constants, errors

    name, what, wanted = files.name, files.what, revision or "main"
    try:
        cached: Path | None = files.fetch(wanted, listing=None)
    except Exception:  # The hub's HTTP client, and so its exceptions, differ between versions.
        cached = None
    commit = None
    try:
        info = HfApi().model_info(name, revision=wanted, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        commit, listing = info.sha, [file.rfilename for file in info.siblings or ()]
        found = files.fetch(commit or wanted, listing)
        # Only now does the cache learn where the branch points, so that a failed update leaves the old model usable.
        return found if found == cached else files.fetch(wanted, listing)
    except errors.RevisionNotFoundError:
        raise InvalidArgument(f"the {what} {name!r} has no revision {wanted!r}; check the spelling") from None
    except gguf_files.NoChoice:
        raise
    except Exception as error:
        if not cached:
            named = name if files.tag is None else f"{name}:{files.tag}"
            raise _explained(error, f"{what} {named!r}", is_known=commit is not None) from error
        if commit:
            warnings.warn(f"{name} has changed, and its download failed; the cached version is used", stacklevel=2)
        return cached


@dataclass(frozen=True)
class _Files:
    """The files that dspark reads of one repository."""

    name: str
    tag: str | None
    what: RepositoryKind
    trust_remote_code: bool

    def fetch(self, revision: str, listing: Sequence[str] | None) -> Path:
        """Returns the folder, or the GGUF file. Without the hub's listing of its files, only the cache is read."""
        from huggingface_hub import snapshot_download

        def download(revision: str, patterns: Sequence[str]) -> Path:
            options: dict[str, Any] = {"local_files_only": listing is None, "tqdm_class": _patient_bar()}
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=list(patterns), **options))

        files = _list_folder(download(revision, [])) if listing is None else listing
        if not _means_gguf(self.what, self.tag, files):
            return self._fetch_folder(revision, download)
        chosen = gguf_files.choose(files, self.tag, self.name)
        return download(revision, [glob.escape(file) for file in chosen]) / chosen[0]

    def _fetch_folder(self, revision: str, download: Callable[[str, Sequence[str]], Path]) -> Path:
        """Repositories often hold the same weights in several formats, so the first files say which to ask for."""

        def snapshot(revision: str, patterns: Sequence[str]) -> Path:
            # The configs are always named, because the library warns of patterns that match nothing.
            return download(revision, [*_CONFIGS[self.what], *patterns])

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
