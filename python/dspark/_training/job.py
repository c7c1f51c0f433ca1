"""`dspark train`: answer prompts and learn from the answers, chunk by chunk; then calibrate, and write it out."""

import time
from pathlib import Path
from typing import Any

import torch

from dspark._export.commands import ServedModel
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import EngineSettings, Pipeline
from dspark._loading.drafters import Layout
from dspark._loading.models import LoadOptions
from dspark._measuring.calibrate import refit
from dspark._measuring.figures import summarize
from dspark._measuring.recording import WHOLE_BLOCK, record
from dspark._support.files import read_json
from dspark._support.outputs import remove_if_empty, write_json
from dspark._support.progress import Progress
from dspark._training import card, init, recipe, weights
from dspark._training.answers import TEMPERATURES, Brief, Store
from dspark._training.batches import MANY_TOKENS, Batches
from dspark._training.fit import Trainer, has_fast_bfloat16
from dspark._training.network import Network
from dspark._training.optimizer import Optimizer
from dspark._training.options import Options
from dspark._training.origins import Origins
from dspark._training.prompts import Feed, Prompts, write_own
from dspark._training.run import Place, Run
from dspark._training.sources import Source
from dspark._training.team import Team
from dspark.errors import InvalidArgument

_SHARES = {"prompts": 0.06, "answers": 0.37, "answers and training": 0.95, "evaluation": 0.03}
"""Of the time. Writing prompts, where that is needed, comes out of the share for answers."""
_BATCH, _GPU_BATCH = 32, 256
"""Answers that are written at once. The torch runtime's cost grows with each request, on a GPU too."""


class Job:
    def __init__(self, model: Any, loading: LoadOptions, options: Options, run: Run, team: Team) -> None:
        self._options, self._run, self._team = options, run, team
        self._progress = Progress(quiet=team.rank > 0)
        self._pipeline = pipeline = Pipeline.load(model, loading, None, EngineSettings(prefix_cache=False))
        self._model = ServedModel(pipeline.model.name, loading.revision, loading.trust_remote_code)
        self._init = team.lead(lambda: None if options.init is None else init.read(options.init, pipeline, run))
        self._origins = Origins.read(pipeline, self._model.revision, options.design, self._init)
        lacks_gpu = pipeline.model.device.startswith("cuda") and not torch.cuda.is_available()
        self._device = torch.device("cpu" if lacks_gpu else pipeline.model.device)
        self._on_gpu = self._device.type == "cuda"
        if self._on_gpu and team.size > 1:
            torch.cuda.set_device(self._device.index or 0)
        self._plan: recipe.Plan | None = None
        self._place = Place(cursors=list(range(team.size)))

    def run(self, source: Source | None) -> dict[str, Any]:
        prompts = Prompts.for_run(source, self._team.lead(self._run.resumable)) if source else None
        name = self._claim(prompts)
        prompts = prompts or self._own_prompts()
        team, place, folder = self._team, self._place, self._run.folder
        feed = Feed(prompts, self._pipeline, self._options, range(place.cursors[team.rank], prompts.count, team.size))
        trainer = None
        while True:
            chunk = folder.answers(team.rank, name, place.chunk)
            folder.delete_answers(team.rank, keep=chunk)
            store = Store(chunk)
            is_new = place.end is None
            if is_new:
                self._answer(store, feed, prompts.count)
            if not all(team.gather(bool(store.answers))):
                raise InvalidArgument(f"answers are missing from {folder.path}; restore them, or delete it")
            trainer = trainer or self._trainer(store)
            if is_new:
                self._save(trainer)
            self._learn(trainer, store)
            if place.end == 1:
                break
            place.begin_next_chunk()
            self._save(trainer)
        self._save(trainer)
        if feed.passed_over:
            self._progress.say(f"passed over {feed.passed_over} prompts; the last because {feed.reason}")
        figures = team.lead(lambda: self._finish(trainer, feed.held_out))
        self._clear_up()
        return figures

    def _claim(self, prompts: Prompts | None) -> str:
        team, target = self._team, self._origins.target
        identity = self._options.identity() | {
            "model": [target.name, target.sample],
            "prompts": prompts and prompts.digest,
            "revision": self._model.revision,
            "init": self._init and self._init.digest,
            "number of processes": team.size,
        }
        name, resumes = team.lead(lambda: self._run.claim(identity, self._options.init, self._init))
        if resumes:
            self._progress.say(f"resuming the run in {self._run.out}")
        self._plan, self._place = team.lead(self._run.saved) or (None, self._place)
        return name

    def _own_prompts(self) -> Prompts:
        team, path = self._team, self._run.folder.own_prompts
        if not team.lead(path.exists):
            self._progress.say("no prompts were given, so the model writes its own")
            seed, started = (self._options.seed * team.size + team.rank) % 2**31, time.monotonic()
            shares = team.gather(write_own(self._pipeline, self._seconds("prompts"), seed))
            written = {"seconds": time.monotonic() - started, "prompts": [each for share in shares for each in share]}
            team.lead(lambda: write_json(path, written))
        stored = team.lead(lambda: read_json(path))
        if self._plan is None:
            self._place.answering_seconds = stored["seconds"]
        return Prompts.scan(lambda: iter(stored["prompts"]))

    def _answer(self, store: Store, feed: Feed, prompts: int) -> None:
        """Writes a chunk's answers, and decides what share of the run they are."""
        options, origins, place, budget = self._options, self._origins, self._place, self._seconds("answers")
        batch = (
            _GPU_BATCH
            if self._pipeline.model.device.startswith("cuda") and self._pipeline.model.runtime == "native"
            else _BATCH
        )
        width = len(origins.layer_ids) * origins.target.hidden
        store.write(
            self._pipeline.new_engine(None, layer_ids=origins.layer_ids, max_batch=batch),
            feed,
            Brief(options.max_tokens, options.seed, origins.top, width, options.temperatures or TEMPERATURES),
            seconds=budget - place.answering_seconds,
            max_bytes=options.max_disk_bytes,
            batch=batch,
            report=lambda count, seconds: self._report(f"answer {place.answers + count * self._team.size}", seconds),
        )
        tokens, cursor = sum(answer.length for answer in store.answers), feed.next.number if feed.next else prompts
        cursors, seconds, answers, tokens_of = zip(
            *self._team.gather((cursor, store.seconds, len(store.answers), tokens)), strict=True
        )
        if not all(answers):
            raise InvalidArgument(f"too few of the prompts can be used; give more. {feed.reason}")
        place.cursors, place.answering_seconds = list(cursors), place.answering_seconds + max(seconds)
        place.answers, place.tokens = place.answers + sum(answers), place.tokens + sum(tokens_of)
        place.end = min(1.0, max(place.start, place.answering_seconds / budget, max(cursors) / prompts))

    def _trainer(self, store: Store) -> Trainer:
        options, origins, team, place, pipeline = self._options, self._origins, self._team, self._place, self._pipeline
        resumes = self._plan is not None
        if self._plan is None:
            statistics = recipe.Statistics.pooled(
                team.gather(recipe.Statistics.of(store.answers, origins.target.vocab))
            )
            fresh = recipe.config(options.design, origins.target, statistics, place.expected_tokens)
            self._plan = recipe.Plan(origins.init_config or fresh, statistics)
            place.large_steps = all(team.gather(self._on_gpu)) and place.expected_tokens > MANY_TOKENS * team.size
        tables = list(map(torch.from_numpy, pipeline.model.tables().arrays(pipeline.model.backend)))
        network, scales = weights.build(
            self._plan,
            tables,
            origins.init_tensors,
            paper=origins.paper,
            seed=options.seed,
            device=self._device,
            resumes=resumes,
        )
        rate, bfloat16 = options.learning_rate or origins.learning_rate, has_fast_bfloat16(self._device)
        optimizer = Optimizer(network, scales, rate, paper=origins.paper, bfloat16=bfloat16)
        trainer = Trainer(network, optimizer, origins.paper, team, self._run.folder.metrics, bfloat16=bfloat16)
        if resumes:
            team.lead(lambda: self._run.restore(trainer.state, place.step))
            team.share(trainer.state.values())
        return trainer

    def _learn(self, trainer: Trainer, store: Store) -> None:
        place = self._place
        assert place.end is not None and isinstance(trainer.network, Network)
        # Later chunks will take as long to answer, for their share, as these have.
        left = self._seconds("answers and training") - place.training_seconds - place.answering_seconds / place.end
        seed = (self._options.seed, place.chunk, self._team.rank)
        trainer.fit(
            Batches(
                store.answers, trainer.network.layout, seed, self._device, place.expected_tokens, place.large_steps
            ),
            place,
            left * (place.end - place.start) / (1 - place.start),
            lambda: self._save(trainer),
            lambda: self._report(f"step {place.step}"),
        )

    def _save(self, trainer: Trainer) -> None:
        assert self._plan is not None
        if self._team.rank == 0:
            self._run.save(self._plan, self._place, trainer.state)

    def _finish(self, trainer: Trainer, held_out: list[list[int]]) -> dict[str, Any]:
        assert self._plan is not None and isinstance(trainer.network, Network)
        staged = self._run.new_staging()
        weights.save(trainer.network, staged, self._plan.config, self._origins.init_tensors)
        self._progress.say("calibrating on held-out prompts")
        figures = self._calibrate(staged, held_out)
        (staged / "README.md").write_text(
            card.write(Layout.read(staged), self._model, self._place, self._options.init, figures), "utf-8"
        )
        self._run.publish()
        self._progress.say(f"wrote the drafter to {self._run.out}")
        return figures

    def _calibrate(self, staged: Path, held_out: list[list[int]]) -> dict[str, Any]:
        pipeline = self._pipeline.with_drafter(staged, WHOLE_BLOCK)
        params = SamplingParams(max_tokens=128, min_tokens=16, seed=self._options.seed, rule="rejection")
        recording = record(pipeline.engine, held_out, params, seconds=self._seconds("evaluation"))
        figures = summarize(recording)
        if figures["ece_uncalibrated"] is None:
            return figures
        assert pipeline.calibration is not None
        fit = refit(recording, pipeline.calibration)
        fit.best.save(staged / "calibration.json")
        return figures | {"ece": min(fit.ece_before, fit.ece_after)}

    def _clear_up(self) -> None:
        if self._options.keep_run:
            return
        team, run = self._team, self._run
        # On another machine the folder holds only that machine's answers.
        run.folder.delete_answers(team.rank)
        team.gather(None)  # This waits until everyone has done so.
        team.lead(run.delete)
        team.lead(run.release)
        remove_if_empty(run.folder.path)
        if run.folder.path.is_dir() and any(run.folder.path.iterdir()):
            self._progress.say(f"left {run.folder.path}, which holds files that training did not make")

    def _seconds(self, phase: str) -> float:
        return 60 * self._options.minutes * _SHARES[phase]

    def _report(self, text: str, answering: float = 0.0) -> None:
        whole = 60 * self._options.minutes
        spent = min(answering + self._place.seconds, whole)
        self._progress.update(f"{text}; at most {(whole - spent) / 60:.1f} minutes left", spent / whole)
