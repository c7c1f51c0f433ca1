"""Text that is piped or redirected into `dspark generate`."""

import io
import os
import select
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import cast

from dspark._support.files import decode
from dspark._support.terminal import say
from dspark._text.length import MAX_CHARACTERS
from dspark.errors import InvalidArgument

_UNATTENDED_SECONDS = 10
"""How long a pipe may stay silent if it is no command's output. Many programs leave one open and never write."""
_NOTICE_SECONDS = 2


def read_all() -> str:
    """Returns standard input up to its end, without its last line ending."""
    if sys.stdin is None or sys.stdin.closed or not sys.stdin.readable():
        return ""
    stream = getattr(sys.stdin, "buffer", None) or io.BytesIO(sys.stdin.read().encode())
    blocks, length = [], 0
    for block in decode(cast(io.BufferedIOBase, stream), "standard input"):
        blocks.append(block)
        if (length := length + len(block)) > MAX_CHARACTERS:
            raise InvalidArgument(
                f"standard input has more than the {MAX_CHARACTERS} characters of a prompt; shorten it"
            )
    return "".join(blocks).removesuffix("\n")


def read_if_offered() -> str:
    """Returns standard input if it is a pipe or a file that is meant for us, and otherwise nothing."""
    if sys.stdin is None or sys.stdin.closed or sys.stdin.isatty():
        return ""
    try:
        descriptor = sys.stdin.fileno()
    except io.UnsupportedOperation:  # A program that calls `main` has put a stream of its own there.
        return read_all()
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode):
        # Someone else is part of the way through such a file, as in `while read ...; done < file`.
        return read_all() if os.lseek(descriptor, 0, os.SEEK_CUR) == 0 else ""
    is_pipe = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    return read_all() if is_pipe and _wait_for_writer(descriptor) else ""


def _wait_for_writer(descriptor: int) -> bool:
    """Returns whether to read the pipe. A command in a pipeline is waited for, however slow it is."""
    if os.name == "nt" or select.select([descriptor], [], [], _NOTICE_SECONDS)[0]:  # Windows selects only sockets.
        return True
    if (sys.stderr and sys.stderr.isatty()) or _may_be_a_commands_output(descriptor):
        say("dspark: waiting for standard input; if none is coming, press Ctrl-C and add < /dev/null")
        return True
    if select.select([descriptor], [], [], _UNATTENDED_SECONDS)[0]:
        return True
    say(
        "dspark: standard input gave nothing, and is left out; "
        "give - as the prompt to wait for it, or add < /dev/null to skip the wait"
    )
    return False


def _may_be_a_commands_output(descriptor: int) -> bool:
    """Says whether some process may be writing its output to the pipe.

    Linux shows each process's standard output. Where that cannot be seen, any pipe may be one.
    """
    pipe, outputs = os.fstat(descriptor), [process / "fd/1" for process in Path("/proc").glob("[0-9]*")]
    for output in outputs:
        with suppress(OSError):
            if os.path.samestat(output.stat(), pipe):
                return True
    return not outputs and stat.S_ISFIFO(pipe.st_mode)
