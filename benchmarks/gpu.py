"""Everything that needs a real GPU, in ten minutes and with no network. It writes one JSON report.

    python benchmarks/gpu.py --out gpu.json

Each part runs in a process of its own, under a time limit. What it has printed by then is kept.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dspark import _core
from dspark._loading import machine
from dspark._support.files import read_json
from dspark._support.outputs import ResultFile, ResultKind, write_json
from dspark.errors import Error

HERE = Path(__file__).resolve().parent
REPORT = ResultKind("a report of this script", lambda path: read_json(path).keys() == {"device", "rehearsal", "parts"})
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "tests/cuda"]
SANITIZED = {
    "memcheck": "test_fixture or awkward or match_the_cpu or every_policy",
    "racecheck": "tensor_core or logprobs_match or our_own_drafts or every_policy",
}


def has_findings(output: str) -> bool:
    """Whether compute-sanitizer found something. racecheck also reports cuBLAS's own kernels, which do not count."""
    racing = re.findall(r"^=========.* access at (\w+)", output, re.M)
    errors = re.search(r"^========= (ERROR SUMMARY: [1-9]|Internal Sanitizer Error)", output, re.M)
    return bool(errors) or any(not kernel.startswith("nvjet") for kernel in racing)


def run(command: list[str], seconds: float) -> dict[str, Any]:
    if not shutil.which(command[0]):
        return {"status": f"not run: {command[0]} was not found; it comes with the CUDA toolkit"}
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=HERE.parent, env=environment, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
            status = "failed" if process.returncode or has_findings(output) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, status = process.communicate()[0], f"stopped after {seconds} s"
    lines = output.splitlines()
    results = [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]
    return {"status": status, "results": results, "log": [line for line in lines if not line.startswith('{"')][-40:]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--rehearse", action="store_true", help="run the eager timings on the CPU, at tiny shapes")
    args = parser.parse_args()
    try:
        out = ResultFile("--out", args.out, REPORT)
        device = _core.Device("cpu" if args.rehearse else "cuda:0", "auto", None)
    except Error as error:
        parser.exit(2, f"{error}\n")

    def timing(script: str, *options: str) -> list[str]:
        return [sys.executable, str(HERE / script), *options, *["--rehearse"] * args.rehearse]

    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    checks = {"tests": PYTEST, "training": [*PYTEST[:-1], "tests/training/test_on_a_gpu.py"]} | {
        tool: [sanitizer, "--tool", tool, "--print-limit", "0", "--report-api-errors", "no", *PYTEST, "-k", chosen]
        for tool, chosen in SANITIZED.items()
    }
    # The checks share the GPU, while torch.compile fills its cache. Each timing has it alone.
    steps = [(60, {"stages": timing("gpu_stages.py")}), (135, {"rounds": timing("gpu_rounds.py")})]
    if not args.rehearse:
        checks["compiling"] = timing("gpu_stages.py", "--compiled", "--untimed")
        steps = [(240, checks), *steps, (160, {"compiled": timing("gpu_stages.py", "--compiled")})]
    report: dict[str, Any] = {"device": machine.describe(device), "rehearsal": args.rehearse, "parts": {}}
    for seconds, commands in steps:
        with ThreadPoolExecutor() as pool:
            for name, part in zip(commands, pool.map(run, commands.values(), [seconds] * len(commands)), strict=True):
                report["parts"][name] = part
                print(f"{name}: {part['status']}", *map(json.dumps, part.get("results", [])), sep="\n  ", flush=True)
        with out.writing() as file:
            write_json(file, report)
    return int(any(part["status"] != "passed" for part in report["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
