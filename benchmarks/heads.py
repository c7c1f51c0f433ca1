"""The paper's central comparison: five drafters, each trained for the same time on the same answers.

They are measured by replaying the target's own answers to the evaluation prompts. Given such an answer, its token
was an accepted draft with chance min(1, q / p), so the figures are exact expectations of real decoding.
"""

import argparse
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timing
import torch
from eagle import Eagle, EagleBatches
from torch import nn

import dspark
from dspark._generation.llm import pipeline_of
from dspark._loading.drafters import WeightSample
from dspark._text.messages import Conversation
from dspark._text.prompts import read_prompts
from dspark._training import loss, recipe, weights
from dspark._training.answers import AnswerSettings, AnswerStore, StoredAnswer
from dspark._training.batches import Batches
from dspark._training.fit import Trainer
from dspark._training.optimizer import Optimizer
from dspark._training.options import Design
from dspark._training.process_group import ProcessGroup
from dspark._training.prompts import Example
from dspark._training.run import RunState

DESIGNS = {
    "parallel": Design(head="none", layers=2),
    "autoregressive": Design(head="none", layers=1),
    "markov": Design(layers=2, copying=False),
    "rnn": Design(head="rnn", layers=2, copying=False),
    "markov with copying": Design(layers=2),
}
CPU = torch.device("cpu")


class Listed:
    """Feeds a list of prompts to an `AnswerStore`."""

    def __init__(self, llm: dspark.LLM, prompts: Sequence[Conversation]) -> None:
        self._examples = (Example(number, llm.tokenizer.encode_prompt(each), []) for number, each in enumerate(prompts))
        self.advance()

    def advance(self) -> None:
        self.next = next(self._examples, None)


def answer(
    llm: dspark.LLM, folder: Path, prompts: Sequence[Conversation], seconds: float, **options: Any
) -> list[StoredAnswer]:
    store, layer_ids = AnswerStore(folder), recipe.layer_ids(Design(), pipeline_of(llm).model.target.num_layers)
    settings = AnswerSettings(
        seed=0, top=24, feature_width=len(layer_ids) * pipeline_of(llm).model.target.hidden_size, **options
    )
    engine = pipeline_of(llm).new_engine(None, layer_ids=layer_ids)
    store.write(engine, Listed(llm, prompts), settings, seconds=seconds, max_bytes=2**62, batch=32)
    return store.answers


@torch.no_grad()
def replay(network: nn.Module, batches: Batches, answers: Sequence[StoredAnswer], greedy: bool) -> np.ndarray:
    """[2, K + 1]: rounds and their tokens, and then for each slot the drafts that were judged and accepted."""
    totals = np.zeros((2, network.spec.num_drafts + 1))
    for each in answers:
        batch = batches.collate([(each.read(), each.start + torch.arange(each.length - 1))])
        prediction = network(batch)
        chance = prediction.best_token == batch.label if greedy else loss.acceptance(prediction, batch)
        survival = np.pad((chance * batch.supervised).double().cumprod(1).numpy(), ((0, 0), (1, 0)), constant_values=1)
        # The chance that a round starts at each position.
        visits = np.eye(1, len(survival) + survival.shape[1])[0]
        for at, row in enumerate(survival):
            visits[at + 1 : at + 1 + len(row)] -= visits[at] * np.diff(row, append=0)
        visits = visits[: len(survival)]
        totals[0] += [visits.sum(), *visits @ (survival[:, :-1] * batch.supervised.numpy())]
        totals[1] += [len(survival), *visits @ survival[:, 1:]]
    return totals


def train(
    llm: dspark.LLM, name: str, answers: list[StoredAnswer], args: argparse.Namespace
) -> tuple[nn.Module, Batches, int]:
    model, tokens = pipeline_of(llm).model.target, sum(each.length for each in answers)
    statistics = recipe.AnswerStatistics.of(answers, model.vocab_size)
    target = recipe.TargetInfo(
        llm.model, WeightSample([], 0), model.vocab_size, model.hidden_size, model.num_layers, model.max_positions, {}
    )
    plan = recipe.Plan(recipe.config(DESIGNS[name], target, statistics, tokens), statistics)
    tables = list(
        map(torch.from_numpy, model.tables(pipeline_of(llm).model.backend).arrays(pipeline_of(llm).model.backend))
    )
    network, scales = weights.build(plan, tables, {}, paper=False, seed=0, device=CPU)
    if name == "autoregressive":
        torch.manual_seed(0)
        network = Eagle(network.spec, network.frozen, statistics.mass, scales)
        scales = network.scales
    batches = (EagleBatches if name == "autoregressive" else Batches)(answers, network.spec, [0], CPU, tokens)
    # Processor time, so that other work on the machine costs no contender any steps.
    optimizer, metrics = Optimizer(network, scales, 3e-3, paper=False), args.work / f"{name}.jsonl"
    trainer = Trainer(network, optimizer, False, ProcessGroup(), metrics, time.process_time)
    run_state = RunState([0], end=1)
    trainer.fit(batches, run_state, 60 * args.minutes, lambda: None, lambda: None)
    return network, batches, run_state.step


def main() -> None:
    parser = timing.parser(__doc__, limit=20)
    parser.add_argument("--train", required=True, metavar="PROMPT_FILE")
    parser.add_argument("--work", required=True, type=Path, metavar="DIR", help="for the answers, which are reused")
    parser.add_argument("--answers", type=int, default=600, help="to train on (default: %(default)s)")
    parser.add_argument("--minutes", type=float, default=5, help="of processor time for each (default: %(default)s)")
    parser.add_argument("--only", nargs="*", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    llm = dspark.LLM(drafter=None, threads=args.threads, prefix_cache=False)
    answers = answer(llm, args.work / "train", read_prompts(args.train)[: args.answers], math.inf, max_tokens=192)
    sets = timing.prompt_sets(args)
    held_out = {
        (heat, name): answer(
            llm, args.work / f"{name}-{heat}", prompts, math.inf, max_tokens=args.max_tokens, temperatures=(heat,)
        )
        for heat in (0, 1)
        for name, prompts in sets.items()
    }
    print(f"{len(answers)} answers, {sum(each.length for each in answers)} tokens", flush=True)
    for contender in args.only:
        network, batches, steps = train(llm, contender, answers, args)
        for heat in (0, 1):
            totals = {name: replay(network, batches, held_out[heat, name], greedy=heat == 0) for name in sets}
            lengths = {name: round(each[1, 0] / each[0, 0], 2) for name, each in totals.items()}
            judged, accepted = sum(totals.values())[:, 1:]
            figures = {"accepted_length": lengths, "by_position": (accepted / judged).round(2).tolist()}
            print(json.dumps({"drafter": contender, "steps": steps, "temperature": heat, **figures}), flush=True)


if __name__ == "__main__":
    main()
