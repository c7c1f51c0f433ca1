"""`dspark train`: answer prompts and learn from the answers, chunk by chunk; then calibrate, and write it out."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dspark._export.commands import ServedModel
from dspark._generation.pipeline import EngineSettings, Pipeline
from dspark._loading.drafters import DrafterSpec
from dspark._loading.models import LoadOptions
from dspark._support.files import read_json
from dspark._support.outputs import remove_if_empty, write_json
from dspark._support.progress import Progress
from dspark._training import card, init, judging, recipe, transfer, weights
from dspark._training.answers import TEMPERATURES, AnswerSettings, AnswerStore
from dspark._training.batches import MANY_TOKENS, Batches
from dspark._training.fit import Trainer, has_fast_bfloat16
from dspark._training.network import Network
from dspark._training.optimizer import Optimizer
from dspark._training.options import TrainOptions
from dspark._training.process_group import ProcessGroup
from dspark._training.prompts import PromptFeed, PromptSet, write_own
from dspark._training.run import Run, RunState
from dspark._training.sources import PromptSource
from dspark._training.starting_point import StartingPoint
from dspark.errors import InvalidArgument

_SHARES = {
    "prompts": 0.06,
    "answers": 0.37,
    "answers for a drafter of its own width": 0.58,
    "moving": 0.04,
    "answers and training": 0.89,
    "calibration": 0.03,
    "comparison": 0.06,
}
"""Each phase gets this share of the time. Writing prompts comes out of the share for answers, and moving a drafter out
of that for training. A drafter that is narrower than its model learns fast for what answers cost, so it gets more."""
_BATCH, _GPU_BATCH = 32, 256
"""This many answers are written at once. The torch runtime's cost grows with each request, on a GPU too."""


class _Written(NamedTuple):
    """What one process wrote for a chunk."""

    cursor: int
    seconds: float
    answers: int
    tokens: int


class Job:
    """One process's part in a training run."""

    def __init__(
        self, model: Any, loading: LoadOptions, options: TrainOptions, run: Run, processes: ProcessGroup
    ) -> None:
        self._options, self._loading, self._run, self._processes = options, loading, run, processes
        self._progress = Progress(quiet=processes.rank > 0)
        self._pipeline = pipeline = Pipeline.load(model, loading, None, EngineSettings(prefix_cache=False))
        pipeline.model.require_drafts("train for another model")
        self._model = ServedModel(pipeline.model.name, loading.revision, loading.trust_remote_code)
        self._init = processes.on_rank_zero(lambda: init.read(options, loading, pipeline.model, run))
        self._starting_point = StartingPoint.read(pipeline.model, self._model.revision, options.design, self._init)
        self._other_num_drafts = self._check_num_drafts()
        lacks_gpu = pipeline.model.device.startswith("cuda") and not torch.cuda.is_available()
        self._device = torch.device("cpu" if lacks_gpu else pipeline.model.device)
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu and processes.world_size > 1:
            torch.cuda.set_device(self._device.index or 0)
        self._plan: recipe.Plan | None = None
        self._run_state = RunState(cursors=list(range(processes.world_size)))

    def run(self, source: PromptSource | None) -> dict[str, Any]:
        prompts = PromptSet.for_run(source, self._processes.on_rank_zero(self._run.resumable)) if source else None
        name = self._claim(prompts)
        prompts = prompts or self._own_prompts()
        processes, run_state, folder = self._processes, self._run_state, self._run.folder
        feed = PromptFeed(
            prompts,
            self._pipeline,
            self._options,
            range(run_state.cursors[processes.rank], prompts.count, processes.world_size),
        )
        trainer = None
        while True:
            chunk = folder.answers(processes.rank, name, run_state.chunk)
            folder.delete_answers(processes.rank, keep=chunk)
            store = AnswerStore(chunk)
            is_new = run_state.end is None
            if is_new:
                self._answer(store, feed, prompts.count)
            if not all(processes.all_gather(bool(store.answers))):
                raise InvalidArgument(f"answers are missing from {folder.path}; restore them, or delete it")
            trainer = trainer or self._trainer(store)
            if is_new:
                self._save(trainer)
            self._learn(trainer, store)
            if run_state.end == 1:
                break
            run_state.begin_next_chunk()
            self._save(trainer)
        self._save(trainer)
        if feed.passed_over:
            self._progress.say(f"passed over {feed.passed_over} prompts; the last because {feed.reason}")
        figures = processes.on_rank_zero(lambda: self._finish(trainer, feed.held_out))
        self._clear_up()
        return figures

    def _check_num_drafts(self) -> int | None:
        """Returns the number of drafts that was asked for, or None if the run would have that many anyway."""
        wanted, start = self._options.num_drafts, self._starting_point
        if wanted is None or wanted == start.num_drafts:
            return None
        if start.init_config is not None:
            # This fails now, and not once the answers are written, if the block would be too long.
            recipe.with_num_drafts(start.init_config, wanted)
        if wanted >= self._options.max_tokens:
            self._progress.say(
                f"answers of {self._options.max_tokens} tokens are too short to teach all {wanted} drafts; "
                "raise max_tokens, or lower num_drafts"
            )
        return wanted

    def _claim(self, prompts: PromptSet | None) -> str:
        processes, target = self._processes, self._starting_point.target
        # Both types of `quantization` hold the embedding at 8 bits, so the sample does not tell them apart.
        quantization = [kind] if (kind := self._pipeline.model.quantization) else []
        identity = self._options.identity() | {
            "model": [target.name, target.sample.values, *quantization],
            "prompts": prompts and prompts.digest,
            "revision": self._model.revision,
            "init": self._init and self._init.digest,
            "num_drafts": self._other_num_drafts,
            "number of processes": processes.world_size,
        }
        name, resumes = processes.on_rank_zero(lambda: self._run.claim(identity, self._options.init, self._init))
        if resumes:
            self._progress.say(f"resuming the run in {self._run.out}")
        self._plan, self._run_state = processes.on_rank_zero(self._run.saved) or (None, self._run_state)
        return name

    def _own_prompts(self) -> PromptSet:
        processes, path = self._processes, self._run.folder.own_prompts
        if not processes.on_rank_zero(path.exists):
            self._progress.say("no prompts were given, so the model writes its own")
            seed, started = (self._options.seed * processes.world_size + processes.rank) % 2**31, time.monotonic()
            shares = processes.all_gather(write_own(self._pipeline, self._seconds("prompts"), seed))
            written = {"seconds": time.monotonic() - started, "prompts": [each for share in shares for each in share]}
            processes.on_rank_zero(lambda: write_json(path, written))
        stored = processes.on_rank_zero(lambda: read_json(path))
        if self._plan is None:
            self._run_state.answering_seconds = stored["seconds"]
        return PromptSet.scan(lambda: iter(stored["prompts"]))

    def _answer(self, store: AnswerStore, feed: PromptFeed, prompts: int) -> None:
        """Writes a chunk's answers, and decides what share of the run they are."""
        options, starting_point, run_state = self._options, self._starting_point, self._run_state
        budget = self._seconds("answers for a drafter of its own width" if starting_point.has_own_width else "answers")
        batch = (
            _GPU_BATCH
            if self._pipeline.model.device.startswith("cuda") and self._pipeline.model.runtime == "native"
            else _BATCH
        )
        width = len(starting_point.layer_ids) * starting_point.target.hidden
        store.write(
            self._pipeline.new_engine(None, layer_ids=starting_point.layer_ids, max_batch=batch),
            feed,
            AnswerSettings(
                max_tokens=options.max_tokens,
                seed=options.seed,
                top=starting_point.top,
                feature_width=width,
                temperatures=options.temperatures or TEMPERATURES,
            ),
            seconds=budget - run_state.answering_seconds,
            max_bytes=options.max_disk_bytes,
            batch=batch,
            report=lambda count, seconds: self._report(
                f"answer {run_state.answers + count * self._processes.world_size}", seconds
            ),
        )
        own = _Written(
            cursor=feed.next.number if feed.next else prompts,
            seconds=store.seconds,
            answers=len(store.answers),
            tokens=sum(answer.length for answer in store.answers),
        )
        written = self._processes.all_gather(own)
        if not all(each.answers for each in written):
            raise InvalidArgument(f"too few of the prompts can be used; give more. {feed.reason}")
        run_state.cursors = [each.cursor for each in written]
        run_state.answering_seconds += max(each.seconds for each in written)
        run_state.answers += sum(each.answers for each in written)
        run_state.tokens += sum(each.tokens for each in written)
        run_state.end = min(
            1.0, max(run_state.start, run_state.answering_seconds / budget, max(run_state.cursors) / prompts)
        )

    def _trainer(self, store: AnswerStore) -> Trainer:
        options, starting_point, run_state = self._options, self._starting_point, self._run_state
        processes, model = self._processes, self._pipeline.model
        resumes = self._plan is not None
        if self._plan is None:
            statistics = recipe.AnswerStatistics.pooled(
                processes.all_gather(recipe.AnswerStatistics.of(store.answers, starting_point.target.vocab))
            )
            fresh = recipe.config(options.design, starting_point.target, statistics, run_state.expected_tokens)
            config = starting_point.init_config or fresh
            if self._other_num_drafts is not None:
                config = recipe.with_num_drafts(config, self._other_num_drafts)
            self._plan = recipe.Plan(config, statistics)
            run_state.large_steps = (
                all(processes.all_gather(self._on_gpu))
                and run_state.expected_tokens > MANY_TOKENS * processes.world_size
            )
        if starting_point.must_move:
            moved, seconds = processes.on_rank_zero(lambda: self._move(store))
            starting_point.init_tensors, starting_point.must_move = moved, False
            run_state.training_seconds += seconds
        tables = list(map(torch.from_numpy, model.tables().arrays(model.backend)))
        network, scales = weights.build(
            self._plan,
            tables,
            starting_point.init_tensors,
            paper=starting_point.paper,
            seed=options.seed,
            device=self._device,
            resumes=resumes,
        )
        rate, bfloat16 = options.learning_rate or starting_point.learning_rate, has_fast_bfloat16(self._device)
        optimizer = Optimizer(network, scales, rate, paper=starting_point.paper, bfloat16=bfloat16)
        trainer = Trainer(
            network, optimizer, starting_point.paper, processes, self._run.folder.metrics, bfloat16=bfloat16
        )
        if resumes:
            processes.on_rank_zero(lambda: self._run.restore(trainer.state, run_state.step))
            processes.broadcast(trainer.state.values())
        return trainer

    def _move(self, store: AnswerStore) -> tuple[dict[str, torch.Tensor], float]:
        """Fits the initial drafter to the target's features, and returns its tensors and the time that this took."""
        moved_config = self._starting_point.init_config
        assert self._init is not None and self._plan is not None and moved_config is not None
        source, started = transfer.load_source(self._init.config, self._options, self._loading), time.monotonic()
        self._progress.say(f"moving the drafter from {source.name}")
        fc = transfer.fit(
            self._init, source, store.answers, self._plan.statistics.feature_power, self._seconds("moving")
        )
        moved = replace(self._init, config=moved_config, tensors=self._init.tensors | {"fc.weight": fc})
        self._run.save_init(moved)
        return moved.tensors, time.monotonic() - started

    def _learn(self, trainer: Trainer, store: AnswerStore) -> None:
        run_state = self._run_state
        assert run_state.end is not None and isinstance(trainer.network, Network)
        # Later chunks will take as long to answer, for their share, as these have.
        left = (
            self._seconds("answers and training")
            - run_state.training_seconds
            - run_state.answering_seconds / run_state.end
        )
        seed = (self._options.seed, run_state.chunk, self._processes.rank)
        trainer.fit(
            Batches(
                store.answers,
                trainer.network.spec,
                seed,
                self._device,
                run_state.expected_tokens,
                run_state.large_steps,
            ),
            run_state,
            left * (run_state.end - run_state.start) / (1 - run_state.start),
            lambda: self._save(trainer),
            lambda: self._report(f"step {run_state.step}"),
        )

    def _save(self, trainer: Trainer) -> None:
        assert self._plan is not None
        if self._processes.rank == 0:
            self._run.save(self._plan, self._run_state, trainer.state)

    def _finish(self, trainer: Trainer, held_out: list[list[int]]) -> dict[str, Any]:
        assert self._plan is not None and isinstance(trainer.network, Network)
        staging = self._run.new_staging()
        weights.save(trainer.network, staging, self._plan.config, self._starting_point.init_tensors)
        self._progress.say("calibrating on held-out prompts")
        pipeline, seed = self._pipeline, self._options.seed
        figures = judging.calibrate(pipeline, staging, held_out, seed, self._seconds("calibration"))
        self._progress.say("comparing drafters on held-out prompts")
        figures["comparison"] = judging.compare_with_others(
            pipeline, staging, self._starting_point, held_out, seed, self._seconds("comparison")
        )
        (staging / "README.md").write_text(
            card.write(DrafterSpec.read(staging), self._model, self._run_state, self._options.init, figures), "utf-8"
        )
        self._run.publish()
        self._progress.say(f"wrote the drafter to {self._run.out}")
        return figures

    def _clear_up(self) -> None:
        if self._options.keep_run:
            return
        processes, run = self._processes, self._run
        # On another machine the folder holds only that machine's answers.
        run.folder.delete_answers(processes.rank)
        processes.all_gather(None)  # This waits until everyone has done so.
        processes.on_rank_zero(run.delete)
        processes.on_rank_zero(run.release)
        remove_if_empty(run.folder.path)
        if run.folder.path.is_dir() and any(run.folder.path.iterdir()):
            self._progress.say(f"left {run.folder.path}, which holds files that training did not make")

    def _seconds(self, phase: str) -> float:
        return 60 * self._options.minutes * _SHARES[phase]

    def _report(self, text: str, answering: float = 0.0) -> None:
        whole = 60 * self._options.minutes
        spent = min(answering + self._run_state.seconds, whole)
        self._progress.update(f"{text}; at most {(whole - spent) / 60:.1f} minutes left", spent / whole)
