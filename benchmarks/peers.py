"""dspark beside llama.cpp and transformers on a CPU: one model, the same prompts, token counts and threads, in turns.

Each peer first tries its settings on prompts of our own, and keeps the fastest.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import llama_tools
import timing
from contenders import Binding, Contender, Dspark, Server, Transformers

import dspark
from dspark._generation.llm import pipeline_of
from dspark._loading import hub, machine
from dspark._loading.drafters import BUNDLED_TARGET
from dspark._support.files import read_json
from dspark._support.outputs import ResultFile, ResultKind, write_json
from dspark._text.prompts import SAMPLE_PROMPTS

Opener = Callable[[], AbstractContextManager[Contender]]
BASELINE = "llama.cpp"
SAMPLED = ("dspark", "dspark, plain", BASELINE)
USERS = 32
REPORT = ResultKind("a report of this script", lambda path: {"machine", "limits", "results"} <= read_json(path).keys())


class Field:
    """The contenders, each at its best settings."""

    def __init__(self, args: argparse.Namespace, stack: ExitStack) -> None:
        self.args, self._stack, self.settings = args, stack, {}
        self._work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.folder = hub.resolve(args.model, "model")
        model = args.gguf or args.model
        self.plain = Dspark(model, None, args.threads)
        self.contenders: dict[str, Contender] = {
            "dspark": Dspark(model, args.drafter, args.threads),
            "dspark, plain": self.plain,
        }
        self._trials = [self.plain.llm.tokenizer.encode_chat(prompt) for prompt in SAMPLE_PROMPTS[:3]]
        files = [args.gguf] if args.gguf else [self._convert(self.folder, kind) for kind in ("f16", "bf16")]
        self.builds = {
            f"{file.name}, flash attention {'on' if flash else 'off'}": (file, args.threads, flash)
            for file in files
            for flash in (True, False)
        }

    def enter_peers(self) -> None:
        args, server = self.args, self.args.llama_server
        build = self.builds[
            self._enter(BASELINE, {name: held(Binding, *each) for name, each in self.builds.items()}, 16)
        ]
        if args.draft_gguf:
            self._enter_draft_model(build)
        if args.plain_only:
            return
        lookups = itertools.product((2, 3), (2, 4))
        self._enter(
            "llama.cpp, prompt lookup", {f"match {n}, {m} drafts": held(Binding, *build, (n, m)) for n, m in lookups}
        )
        if server:
            ngram = "--spec-type ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}".format
            drafting = "--spec-type draft-dspark --spec-draft-n-max {} --spec-draft-p-min {}".format
            for name, flags, extra in (
                ("llama-server", [""], []),
                ("llama-server, n-gram", [ngram(2, 3), ngram(3, 3), ngram(3, 7), ngram(5, 7)], []),
                (
                    "llama-server, DSpark",
                    [drafting(1, 0), drafting(3, 0), drafting(3, 0.4), drafting(7, 0.5)],
                    self._export(),
                ),
            ):
                self._enter(name, {each: partial(Server.open, server, *build, *each.split(), *extra) for each in flags})
        if args.gguf:
            return  # transformers would expand the file to floats, and so run other arithmetic on more bytes.
        dtypes = {dtype: held(Transformers, args.model, dtype, args.threads) for dtype in ("bfloat16", "float32")}
        dtype = self._enter("transformers", dtypes, 8)
        lookups = {f"{count} drafts": held(Transformers, args.model, dtype, args.threads, count) for count in (3, 10)}
        self._enter("transformers, prompt lookup", lookups, 32)

    def _enter_draft_model(self, build: tuple[Path, int, bool]) -> None:
        """Enters llama-server without and with a draft model. Its length is tuned first, and then its file."""
        opener = partial(Server.open, self.args.llama_server, *build)
        self._enter("llama-server", {"": opener})
        first, *others = self.args.draft_gguf

        def choices(file: Path, lengths: Sequence[str]) -> dict[str, Opener]:
            return {f"{file.name} {each}": partial(opener, "-md", file, *each.split()) for each in lengths}

        drafting = "--spec-type draft-simple --spec-draft-n-max {} --spec-draft-p-min {}".format
        lengths = [drafting(1, 0), drafting(3, 0), drafting(3, 0.5), drafting(3, 0.8), drafting(7, 0.8)]
        best = self._fastest(choices(first, lengths), 48).removeprefix(f"{first.name} ")
        files = {name: each for file in (first, *others) for name, each in choices(file, [best]).items()}
        self._enter("llama-server, draft model", files, 48)

    def _enter(self, name: str, choices: Mapping[str, Opener], tokens: int = 64) -> str:
        best = self.settings[name] = self._fastest(choices, tokens)
        self.contenders[name] = self._stack.enter_context(choices[best]())
        self.contenders[name].speed(self._trials[0], 4, 0)
        print(f"{name}: {best}", file=sys.stderr, flush=True)
        return best

    def _fastest(self, choices: Mapping[str, Opener], tokens: int) -> str:
        def trial(setting: str) -> float:
            with choices[setting]() as contender:
                contender.speed(self._trials[0], 4, 0)
                return statistics.geometric_mean(contender.speed(prompt, tokens, 0) for prompt in self._trials)

        return max(choices, key=trial) if len(choices) > 1 else next(iter(choices))

    def _convert(self, folder: Path, kind: str, *arguments: Any) -> Path:
        return llama_tools.convert(
            self.args.converter, folder, self._work / f"{folder.name}.{kind}.gguf", kind, *arguments
        )

    def _export(self) -> list[Any]:
        out = self._work / "drafter"
        command = ["export", self.args.drafter, "--format", "speculators", "--out", out, "--limit", "1"]
        subprocess.run([sys.executable, "-m", "dspark", *command], check=True, capture_output=True)
        return ["-md", self._convert(out, "f16", "--target-model-dir", self.folder)]


def held(kind: Callable[..., Contender], *arguments: Any) -> Opener:
    return lambda: nullcontext(kind(*arguments))


def one_user(field: Field, temperature: float) -> dict[str, dict[str, Any]]:
    """Every contender writes as many tokens as the model's greedy answer has."""
    names, llm = SAMPLED if temperature else list(field.contenders), field.plain.llm
    speeds: dict[str, dict[str, list[float]]] = {name: {} for name in names}
    for label, conversations in timing.prompt_sets(field.args).items():
        prompts = list(map(llm.tokenizer.encode_chat, conversations))
        answers = llm.generate(
            prompts, dspark.SamplingParams(temperature=0, max_tokens=field.args.max_tokens, min_tokens=16)
        )
        for (prompt, answer), name in itertools.product(zip(prompts, answers, strict=True), names):
            speeds[name].setdefault(label, []).append(
                field.contenders[name].speed(prompt, len(answer.token_ids), temperature)
            )
    return {name: summary(sets, speeds[BASELINE]) for name, sets in speeds.items()}


def summary(sets: Mapping[str, Sequence[float]], baseline: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    def centre(speeds: Mapping[str, Sequence[float]]) -> float:
        return statistics.geometric_mean(map(statistics.median, speeds.values()))

    ratios = [ours / theirs for label in sets for ours, theirs in zip(sets[label], baseline[label], strict=True)]
    low, _, high = statistics.quantiles(ratios, method="inclusive")
    return {
        "tokens_per_second": centre(sets),
        "ratio": centre(sets) / centre(baseline),
        "quartiles": [low, high],
        "all": sets,
    }


def batched(field: Field) -> dict[str, dict[str, dict[str, Any]]]:
    """Plain decoding. llama-server is tried at each setting for each job. For GGUF files, see `quantized.py`."""
    text = pipeline_of(field.plain.llm).encode(" ".join(SAMPLE_PROMPTS) * 8)
    jobs = {
        "prefill of 512 tokens": ([text[:512]], 1, 512),
        f"{USERS} users": ([text[at : at + 8] for at in range(USERS)], 32, USERS * 32),
    }

    def speed(contender: Contender, job: str) -> float:
        prompts, tokens, counted = jobs[job]
        started = time.perf_counter()
        contender.serve(prompts, tokens)
        return counted / (time.perf_counter() - started)

    results = {}
    for job, (prompts, _, _) in jobs.items():
        with ExitStack() as stack:
            opener = partial(Server.open, field.args.llama_server, users=len(prompts))
            servers = {name: stack.enter_context(opener(*build)) for name, build in field.builds.items()}
            for contender in (field.plain, *servers.values()):
                contender.serve([prompt[:8] for prompt in prompts], 1)
            best = field.settings[job] = max(servers, key=lambda name: speed(servers[name], job))
            turns = [[speed(contender, job) for contender in (field.plain, servers[best])] for _ in range(3)]
        ours, theirs = ({job: each} for each in zip(*turns, strict=True))
        results[job] = {"dspark, plain": summary(ours, theirs), "llama-server": summary(theirs, theirs)}
    return results


def table(results: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> str:
    lines = ["| Job | Contender | Tokens/s | Against llama.cpp | Quartiles |", "|---|---|---|---|---|"]
    for job, rows in results.items():
        for index, (name, row) in enumerate(rows.items()):
            spread = "" if row["quartiles"] == [1, 1] else "{:.2f} to {:.2f}".format(*row["quartiles"])
            lines.append(
                f"| {'' if index else job} | {name} | {row['tokens_per_second']:.1f} | {row['ratio']:.2f} | {spread} |"
            )
    return "\n".join(lines)


def main() -> None:
    parser = timing.parser(__doc__, limit=5)
    parser.add_argument("--model", default=BUNDLED_TARGET)
    parser.add_argument("--gguf", type=Path, help="a file of that model, which dspark and llama.cpp then both run")
    parser.add_argument("--converter", required=True, type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--draft-gguf", type=Path, nargs="+", help="files of a draft model, for llama-server to try")
    parser.add_argument("--plain-only", action="store_true", help="no peer drafts, except with --draft-gguf")
    parser.add_argument("--temperature", type=float, default=1, help="of the sampled answers (default: 1)")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--out", default="peers.json", type=Path)
    args = parser.parse_args()
    if args.draft_gguf and not args.llama_server:
        parser.error("--draft-gguf needs --llama-server")
    try:
        out = ResultFile("--out", args.out, REPORT)
    except dspark.Error as error:
        parser.exit(2, f"{error}\n")
    with ExitStack() as stack:
        field = Field(args, stack)
        field.enter_peers()
        results = {"one user, greedy": one_user(field, 0)}
        results[f"one user, temperature {args.temperature:g}"] = one_user(field, args.temperature)
        print(table(results), file=sys.stderr, flush=True)
        results |= batched(field) if args.llama_server and not args.gguf else {}
        device, size = (
            pipeline_of(field.plain.llm).model.backend,
            sum(file.stat().st_size for file in ([args.gguf] if args.gguf else field.folder.glob("*.safetensors"))),
        )
        limits = {
            "seconds_to_read_the_weights": device.time_reading(size, 20),
            "peak_gflops": device.peak_flops() / 1e9,
        }
    hardware = machine.describe(device)
    report = {
        "model": args.gguf.name if args.gguf else args.model,
        "machine": hardware,
        "settings": field.settings,
        "limits": limits,
        "results": results,
    }
    with out.writing() as file:
        write_json(file, report)
    print(f"{report['model']} on {hardware}\n\n{table(results)}\n\n{limits}")


if __name__ == "__main__":
    main()
