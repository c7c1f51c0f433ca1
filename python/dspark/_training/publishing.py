"""Putting a finished drafter into the user's folder, without replacing anything but an earlier drafter."""

import filecmp
import json
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from dspark import _core
from dspark._support.outputs import ResultKind
from dspark._training import card
from dspark._training.folder import DRAFTER_FILES
from dspark.errors import Error, InvalidArgument


def _is_metrics(path: Path) -> bool:
    rows = map(json.loads, path.read_bytes().splitlines())
    return all(isinstance(row, dict) and {"step", "seconds", "rate"} <= row.keys() for row in rows)


_BESIDE_THE_WEIGHTS = {
    "calibration.json": ResultKind("a calibration", lambda path: bool(_core.Calibration.load(path).temperatures)),
    "metrics.jsonl": ResultKind("the metrics of `dspark train`", _is_metrics),
    "README.md": ResultKind(
        "a card as `dspark train` wrote it", lambda path: card.is_unedited(path.read_text("utf-8"))
    ),
}


def check(out: Path, staging: Path | None, *, overwrite: bool) -> None:
    """Fails if publishing would replace something that it may not. `staging` is that of the run in `out`, if any."""
    if os.path.lexists(out) and not out.is_dir():
        raise InvalidArgument(f"{out} exists and is not a folder; choose another")
    present = [name for name in DRAFTER_FILES if os.path.lexists(out / name)]
    if "config.json" not in present:
        for name in present:
            if staging is None or not _is_copy(out / name, staging / name):
                raise InvalidArgument(f"{out} already holds a {name}; move it, or choose another folder")
        return
    try:
        _core.Network.check(out, None, None)
    except Error:
        raise InvalidArgument(f"{out} holds a model that is no drafter; choose another folder") from None
    if not overwrite:
        raise InvalidArgument(f"{out} already holds a drafter; choose another folder, or ask to overwrite")
    for name, kind in _BESIDE_THE_WEIGHTS.items():
        if name in present and not kind.matches(out / name):
            raise InvalidArgument(
                f"{out / name} is not {kind.name}, and would be lost with the drafter; "
                "move it, or choose another folder"
            )


def publish(staging: Path, out: Path) -> None:
    """Copies the drafter into `out`.

    Every file is copied before any is replaced, so that a full disk leaves an earlier drafter whole.
    """
    with ExitStack() as replacements:
        # The stack ends them last first.
        for name in reversed(DRAFTER_FILES):
            # A file that is a link belongs to another folder too, such as the hub's cache, and stays as it is there.
            if (out / name).is_symlink():
                (out / name).unlink()
            if (staging / name).exists():
                shutil.copyfile(staging / name, replacements.enter_context(_core.Replacement(out / name)))
    for name in DRAFTER_FILES:
        if not (staging / name).exists():
            (out / name).unlink(missing_ok=True)


def withdraw(staging: Path, out: Path) -> None:
    """Deletes what an interrupted `publish` left in `out`."""
    for name in DRAFTER_FILES:
        if not (out / "config.json").exists() and _is_copy(out / name, staging / name):
            (out / name).unlink()
        for temporary in out.glob(f".{name}.??????.partial"):
            temporary.unlink()


def _is_copy(file: Path, original: Path) -> bool:
    return file.is_file() and original.is_file() and filecmp.cmp(file, original, shallow=False)
