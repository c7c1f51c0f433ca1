"""The folder that an export goes into, which must be new or empty."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dspark._support.outputs import remove_if_empty
from dspark.errors import InvalidArgument

_PREFIX, _SUFFIX = ".export.", ".partial"


def check(out: Path) -> None:
    """Fails unless the folder is new or empty. The working folder of a killed export does not count."""
    if os.path.lexists(out) and (not out.is_dir() or set(out.iterdir()) - set(out.glob(f"{_PREFIX}*{_SUFFIX}"))):
        raise _taken(out)


@contextmanager
def filling(out: Path) -> Iterator[Path]:
    """Yields a working folder, whose files move into `out` if the block ends well.

    `out` itself is never replaced, since it may be a link, a mount point or the shell's current folder.
    """
    new_folders = [folder for folder in (out, *out.parents) if not folder.exists()]
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, out) as working:
            yield Path(working)
            check(out)
            try:
                # Of two exports that end together, only one can make this file.
                (out / "model.safetensors").touch(exist_ok=False)
            except FileExistsError:
                raise _taken(out) from None
            # With config.json, the folder is a finished drafter.
            for file in sorted(Path(working).iterdir(), key=lambda file: file.name == "config.json"):
                file.replace(out / file.name)
    except BaseException:
        for folder in new_folders:
            remove_if_empty(folder)
        raise


def _taken(out: Path) -> InvalidArgument:
    return InvalidArgument(f"{out} exists and is not an empty folder; choose another")
