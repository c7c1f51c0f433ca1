"""The paper's central comparison: five drafters, each trained for the same time on the same answers.

Each is saved as a checkpoint, and then decodes the evaluation prompts in the engine. A run that was stopped goes on
with the drafters that are missing.
"""

import argparse
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import timing
import torch
from decoding import decode
from eagle import Eagle, EagleBatches

import dspark
from dspark._generation.llm import pipeline_of
from dspark._generation.pipeline import Pipeline
from dspark._loading.drafters import WeightSample
from dspark._text.messages import Conversation
from dspark._text.prompts import read_prompts
from dspark._training import recipe, weights
from dspark._training.answers import AnswerSettings, AnswerStore, StoredAnswer
from dspark._training.batches import Batches
from dspark._training.fit import Trainer, has_fast_bfloat16
from dspark._training.optimizer import Optimizer
from dspark._training.options import Design
from dspark._training.process_group import ProcessGroup
from dspark._training.prompts import Example
from dspark._training.run import RunState

DESIGNS = {
    "parallel": Design(head="none", layers=2),
    "eagle3": Design(head="none", layers=1),
    "markov": Design(layers=2, copying=False),
    "rnn": Design(head="rnn", layers=2, copying=False),
    "markov-with-copying": Design(layers=2),
}
CPU = torch.device("cpu")


class Listed:
    """Feeds a list of prompts to an `AnswerStore`."""

    def __init__(self, llm: dspark.LLM, prompts: Sequence[Conversation]) -> None:
        self._examples = (Example(number, llm.tokenizer.encode_prompt(each), []) for number, each in enumerate(prompts))
        self.advance()

    def advance(self) -> None:
        self.next = next(self._examples, None)


def write_answers(llm: dspark.LLM, folder: Path, prompts: Sequence[Conversation]) -> list[StoredAnswer]:
    model = pipeline_of(llm).model.target
    store, layer_ids = AnswerStore(folder), recipe.layer_ids(Design(), model.num_layers)
    settings = AnswerSettings(seed=0, top=24, feature_width=len(layer_ids) * model.hidden_size, max_tokens=192)
    engine = pipeline_of(llm).new_engine(None, layer_ids=layer_ids)
    store.write(engine, Listed(llm, prompts), settings, seconds=math.inf, max_bytes=2**62, batch=32)
    return store.answers


def train(llm: dspark.LLM, name: str, answers: list[StoredAnswer], minutes: float, folder: Path) -> None:
    loaded, tokens = pipeline_of(llm).model, sum(each.length for each in answers)
    model = loaded.target
    statistics = recipe.AnswerStatistics.of(answers, model.vocab_size)
    target = recipe.TargetInfo(
        llm.model, WeightSample([], 0), model.vocab_size, model.hidden_size, model.num_layers, model.max_positions, {}
    )
    plan = recipe.Plan(recipe.config(DESIGNS[name], target, statistics, tokens), statistics)
    tables = list(map(torch.from_numpy, model.tables(loaded.backend).arrays(loaded.backend)))
    network, scales = weights.build(plan, tables, {}, paper=False, seed=0, device=CPU)
    if name == "eagle3":
        torch.manual_seed(0)
        network = Eagle(network.spec, network.frozen, statistics.mass, scales)
        scales = network.scales
    batches = (EagleBatches if name == "eagle3" else Batches)(answers, network.spec, [0], CPU, tokens)
    optimizer, metrics = Optimizer(network, scales, 3e-3, paper=False), folder.with_suffix(".jsonl")
    # Processor time, so that other work on the machine costs no contender any steps.
    trainer = Trainer(network, optimizer, False, ProcessGroup(), metrics, time.process_time, has_fast_bfloat16(CPU))
    run_state = RunState([0], end=1)
    trainer.fit(batches, run_state, 60 * minutes, lambda: None, lambda: None)
    if name == "eagle3":
        network.save(folder, plan.config)
    else:
        weights.save(network, folder, plan.config, {})
    print(f"{name}: {run_state.step} steps in {run_state.chunk_seconds / 60:.1f} minutes", flush=True)


def compare(llm: dspark.LLM, args: argparse.Namespace) -> None:
    """Prints each drafter's accepted length with all its drafts verified, and its speed under `auto` for one user."""
    folders, sets, plain = {name: args.work / name for name in args.only}, timing.prompt_sets(args), pipeline_of(llm)
    # Long copies would help every drafter alike, and hide the differences.
    timed = {"plain": plain} | {name: plain.with_drafter(at, "auto", long_copies=False) for name, at in folders.items()}
    prompts = [llm.tokenizer.encode_chat(prompt) for each in sets.values() for prompt in each]
    for temperature in (0, 1):
        params = dspark.SamplingParams(temperature=temperature, max_tokens=args.max_tokens, seed=0)
        print(dspark.evaluate_table(llm, sets, folders, params), flush=True)
        speeds = tokens_per_second(timed, prompts[:: args.time_every], params)
        for name, speed in speeds.items():
            print(f"{name}: {speed:.0f} tokens/s, {speed / speeds['plain']:.2f}x", flush=True)


def tokens_per_second(
    pipelines: Mapping[str, Pipeline], prompts: Sequence[list[int]], params: dspark.SamplingParams
) -> dict[str, float]:
    """The pipelines take turns, and under a seed they all write the same answers."""
    tokens, seconds = 0, dict.fromkeys(pipelines, 0.0)
    for seed, prompt in enumerate(prompts):
        answers = {name: decode(each, prompt, replace(params, seed=seed)) for name, each in pipelines.items()}
        (expected,) = {tuple(answer) for answer, _ in answers.values()}
        tokens += len(expected) - 1
        for name, (_, spent) in answers.items():
            seconds[name] += spent
    return {name: tokens / spent for name, spent in seconds.items()}


def main() -> None:
    parser = timing.parser(__doc__, limit=20)
    parser.add_argument("--train", required=True, metavar="PROMPT_FILE")
    parser.add_argument("--work", required=True, type=Path, metavar="DIR", help="for the answers and the drafters")
    parser.add_argument("--answers", type=int, default=1400, help="to train on (default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=20, help="of processor time for each (default: %(default)s)")
    parser.add_argument("--only", nargs="*", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--time-every", type=int, default=4, metavar="N", help="time each Nth prompt (default: 4)")
    args = parser.parse_args()
    timing.announce()
    torch.set_num_threads(1)
    with dspark.LLM(drafter=None, prefix_cache=False) as llm:
        answers = write_answers(llm, args.work / "answers", read_prompts(args.train)[: args.answers])
        print(f"{len(answers)} answers, {sum(each.length for each in answers)} tokens", flush=True)
        for name in args.only:
            if not (args.work / name / "config.json").exists():
                train(llm, name, answers, args.minutes, args.work / name)
        compare(llm, args)


if __name__ == "__main__":
    main()
