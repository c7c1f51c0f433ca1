"""Writing files so that a failure loses nothing, and so that nobody else's file is replaced."""

import json
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dspark import _core
from dspark._support.files import StrPath
from dspark.errors import Error, InvalidArgument

_MAX_RESULT_BYTES = 1 << 26
"""No result is this large, so a larger file is refused unread."""


def write_json(path: Path, value: object) -> None:
    with _core.Replacement(path) as temporary:
        temporary.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def output_path(option: str, name: StrPath) -> Path:
    """Returns the path that an option names. An empty name, as from an unset variable, is not the current folder."""
    if not os.fspath(name):
        raise InvalidArgument(f"{option} is empty; say where to write")
    return Path(os.path.expanduser(name))


@dataclass(frozen=True)
class ResultKind:
    """A kind of result, such as a cost table."""

    name: str
    recognizes: Callable[[Path], bool]
    """Says whether a file is such a result. It may raise if the file is not."""

    def matches(self, path: Path) -> bool:
        try:
            return path.is_file() and path.stat().st_size <= _MAX_RESULT_BYTES and self.recognizes(path)
        except (Error, OSError, ValueError, RecursionError):
            return False


class ResultFile:
    """Where a command will write its result, which may replace only an earlier result of the same kind.

    Making one checks the place, so that a mistake is reported before the work starts.
    """

    def __init__(self, option: str, name: StrPath, kind: ResultKind) -> None:
        self.path, self._option, self._kind = output_path(option, name), option, kind
        self._check()

    @property
    def holds_a_result(self) -> bool:
        return self._kind.matches(self.path)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a temporary file to write. The place is checked again, since it may have been taken meanwhile."""
        if (descriptor := self._own_stream()) is None:
            with _core.Replacement(self.path) as temporary:
                yield temporary
                self._check()
            return
        # If /dev/stdout is redirected to a file, replacing that would lose whatever else is printed to it.
        with tempfile.TemporaryDirectory() as folder, open(descriptor, "wb", closefd=False) as stream:
            yield (temporary := Path(folder, "result"))
            sys.stdout.flush()
            stream.write(temporary.read_bytes())

    def _check(self) -> None:
        if self._own_stream() is not None:
            return
        path, folder = self.path, Path(os.path.realpath(self.path)).parent
        try:
            found = path.stat()
        except FileNotFoundError:
            found = None
        except OSError as error:
            raise InvalidArgument(f"cannot write {path} ({error.strerror}); name another {self._option}") from None
        is_special = found is not None and not stat.S_ISREG(found.st_mode)
        if path.is_dir() or path.is_socket() or not (is_special or folder.is_dir()):
            raise InvalidArgument(f"cannot write {path}; name a file in a folder that exists")
        if not os.access(path if is_special else folder, os.W_OK):
            raise InvalidArgument(f"cannot write {path} (no permission); name another {self._option}")
        if found and not is_special and found.st_size and not self.holds_a_result:
            raise InvalidArgument(
                f"{path} exists and is not {self._kind.name}, so it is left as it is; name another {self._option}"
            )

    def _own_stream(self) -> int | None:
        """Returns the descriptor of standard output or standard error, if the path leads to either."""
        for descriptor in (1, 2):
            with suppress(OSError):
                if os.path.samestat(self.path.stat(), os.fstat(descriptor)):
                    return descriptor
        return None


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
