"""From a folder or a Hugging Face id to a local folder."""

import os
import re
from pathlib import Path

from dspark._files import StrPath, read_json
from dspark.errors import Error, InvalidArgument

_PATTERNS = ["*.json", "*.jinja", "model*.safetensors"]


def resolve(name: StrPath, what: str) -> Path:
    """The folder of a model or drafter. One that is wholly cached is used without touching the network."""
    folder = Path(name).expanduser()
    if folder.is_dir() and os.fspath(name):
        if not (folder / "config.json").is_file():
            raise InvalidArgument(f"{folder} has no config.json, so it is not a {what}; pass the folder that has")
        return folder
    if not isinstance(name, str) or folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InvalidArgument(f"the {what} {os.fspath(name)!r} is neither a folder nor a Hugging Face id (owner/name)")
    return _cached(name, what) or _download(name, what)


def _cached(name: str, what: str) -> Path | None:
    # This follows the cache's documented layout. `try_to_load_from_cache` imports an HTTP client, in up to 0.5 s.
    from huggingface_hub.constants import HF_HUB_CACHE

    if "--" in name:  # No id has this, but the folder of another might.
        return None
    repository = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text()
    except (OSError, ValueError):
        return None
    index = folder / "model.safetensors.index.json"
    needed = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
    needed.add("config.json")
    if what == "model":
        needed |= {"tokenizer.json", "tokenizer_config.json"}
    return folder if all((folder / file).exists() for file in needed) else None


def _download(name: str, what: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=_PATTERNS, ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        raise Error(f"the {what} {name!r} is gated; accept its terms on huggingface.co, then `hf auth login`") from None
    except Exception as error:  # The hub's HTTP client, and so its exceptions, differ between versions.
        responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        if isinstance(error, errors.HFValidationError) or any(
            getattr(response, "status_code", None) in (401, 403, 404) for response in responses
        ):
            raise InvalidArgument(
                f"there is no {what} {name!r}, as a folder or on Hugging Face; check the spelling, "
                "and run `hf auth login` if it is private"
            ) from None
        if isinstance(error, OSError) and error.filename:
            raise Error(f"cannot store the {what} {name!r} in {error.filename}: {error.strerror}") from None
        raise Error(
            f"the {what} {name!r} is not cached, and Hugging Face cannot be reached; "
            "connect to the network (and unset HF_HUB_OFFLINE), or pass a local folder"
        ) from None
    if not (folder / "config.json").is_file():
        raise InvalidArgument(f"{name!r} on Hugging Face has no config.json, so it is not a {what} that dspark reads")
    return folder
