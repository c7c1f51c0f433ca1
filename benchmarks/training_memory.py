"""Peak memory and disk of `dspark train` on some prompts, and on ten times as many. Linux."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from dspark._text.prompts import read_prompts


def peaks(command: list[str], out: Path) -> tuple[int, int]:
    """Resident bytes, and the bytes of stored answers."""
    disk = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(FileNotFoundError):
                disk = max(disk, sum(file.stat().st_size for file in out.glob("run/answers-*/*/*")))
            time.sleep(0.1)
    assert ended[1] == 0, "training failed"
    return ended[2].ru_maxrss * 1024, disk


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `dspark train`.")
    parser.add_argument("prompts", metavar="PROMPT_FILE")
    parser.add_argument("--count", type=int, default=30)
    args, others = parser.parse_known_args()
    for count in (args.count, 10 * args.count):
        with tempfile.TemporaryDirectory() as folder:
            prompts, out = Path(folder, "prompts.json"), Path(folder, "drafter")
            prompts.write_text(json.dumps(read_prompts(args.prompts)[:count]))
            command = [sys.executable, "-m", "dspark", "train", "--prompts", str(prompts), "--out", str(out), *others]
            memory, disk = peaks(command, out)
            (learned,) = (line for line in (out / "README.md").read_text().splitlines() if " steps on " in line)
        print(
            f"{count} prompts: {memory / 1e6:.0f} MB of memory, {disk / 1e6:.1f} MB of answers; {learned}", flush=True
        )


if __name__ == "__main__":
    main()
