"""`dspark train`: answer prompts, fit the drafter, calibrate it, and write it out."""

import hashlib
import itertools
import json
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dspark import _core, _evaluation
from dspark._chat import Conversation
from dspark._files import read_json, write_json
from dspark._llm import LLM
from dspark._params import SamplingParams
from dspark._progress import Progress
from dspark._training import card, checkpoint, prompts, recipe
from dspark._training.answers import Store
from dspark._training.batches import Batches
from dspark._training.fit import fit
from dspark.errors import InvalidArgument

FORMAT_VERSION = 1

_SHARES = {"prompts": 0.05, "answers": 0.37, "training": 0.58, "evaluation": 0.03}
"""Of the time. Writing prompts, where that is needed, comes out of the share for answers."""
_ANSWER_TOKENS = 192


@dataclass
class Job:
    model: Any
    out: Path
    conversations: Sequence[Conversation] | None
    minutes: float
    max_disk_bytes: int
    seed: int
    keep_run: bool
    llm_options: dict[str, Any]
    progress: Progress = field(default_factory=Progress)

    @property
    def folder(self) -> Path:
        return self.out / "run"

    def run(self) -> dict[str, Any]:
        if (self.out / "config.json").exists() or ((self.out / "README.md").exists() and not self.folder.exists()):
            raise InvalidArgument(f"{self.out} already holds a config.json or a README.md; choose another folder")
        llm = LLM(self.model, drafter=None, **self.llm_options)
        tables = llm._target.tables(llm._device)
        target = {
            "name": llm.model,
            "sample": tables.sample(llm._device),
            "layers": llm._target.num_layers,
            "layer_ids": recipe.layer_ids(llm._target.num_layers),
            "max_positions": llm._target.max_positions,
        }
        store, held_out = self._answer(llm, target)
        embedding, head = map(torch.from_numpy, tables.arrays(llm._device))
        del llm, tables

        network = recipe.build(embedding, head, store.answers, self.seed)
        batches = Batches(store.answers, network.backbone.shape.block, self.seed)
        if not batches.steps_per_pass:
            raise InvalidArgument("the model ended every answer at once; check that the prompts suit it")
        steps = fit(
            network,
            batches,
            self.folder,
            self._seconds("training"),
            lambda text, done: self._report("training", text, done),
        )
        staged = self.folder / "drafter"
        shutil.rmtree(staged, ignore_errors=True)
        checkpoint.save(network, staged, target)

        figures = self._calibrate(staged, held_out)
        tokens = sum(len(answer.top_ids) for answer in store.answers)
        (staged / "README.md").write_text(
            card.write(str(target["name"]), len(store.answers), tokens, steps, self.minutes, figures), "utf-8"
        )
        self._publish(staged)
        return figures

    def _answer(self, llm: LLM, target: dict[str, Any]) -> tuple[Store, list[list[int]]]:
        conversations, seconds = self.conversations, self._seconds("answers")
        split = None if conversations is None else prompts.split(llm, conversations)
        digest = hashlib.sha256(json.dumps(conversations, default=str).encode()).hexdigest()
        self._claim({"format_version": FORMAT_VERSION, "model": target, "prompts": digest, "seed": self.seed})
        if split is None:
            own = self.folder / "prompts.json"
            if not own.exists():
                self.progress.say("no prompts were given, so the model writes its own")
                write_json(own, {"prompts": prompts.write_own(llm, self._seconds("prompts"), self.seed)})
            split, seconds = prompts.split(llm, read_json(own)["prompts"]), seconds - self._seconds("prompts")
        store = Store(self.folder / "answers")
        taken = itertools.count(len(store.answers))

        def is_enough(spent: float) -> bool:
            count = next(taken)
            self._report("answers", f"answering prompt {count + 1}", spent / seconds)
            return count >= 4 and (spent >= seconds or store.bytes >= self.max_disk_bytes)

        # The vocabulary and the order of batches come from the answers, so none is added once training has begun.
        if not (self.folder / "checkpoint.safetensors").exists():
            engine = llm._new_engine(None, layer_ids=target["layer_ids"])
            store.write(engine, split[0], max_tokens=_ANSWER_TOKENS, seed=self.seed, is_enough=is_enough)
        return store, split[1]

    def _claim(self, identity: dict[str, Any]) -> None:
        """Starts a run, or checks that the one in the folder is this one."""
        path = self.folder / "run.json"
        if not path.exists():
            if self.folder.exists() and any(file.suffix != ".partial" for file in self.folder.iterdir()):
                raise InvalidArgument(f"{self.folder} exists and is not a training run; choose another folder")
            self.folder.mkdir(parents=True, exist_ok=True)
            write_json(path, identity)
            return
        stored = read_json(path)
        if stored.get("format_version") != FORMAT_VERSION:
            raise InvalidArgument(f"{path} has format version {stored.get('format_version')}; upgrade dspark")
        if changed := [name for name, value in identity.items() if stored.get(name) != value]:
            raise InvalidArgument(
                f"{self.out} holds an unfinished run with a different {' and '.join(changed)}; "
                "repeat that run's command to resume it, or choose another folder"
            )
        self.progress.say(f"resuming the run in {self.out}")

    def _calibrate(self, staged: Path, held_out: list[list[int]]) -> dict[str, Any]:
        self.progress.say("calibrating on held-out prompts")
        llm = LLM(self.model, drafter=staged, schedule=_evaluation.WHOLE_BLOCK, **self.llm_options)
        deadline = time.monotonic() + self._seconds("evaluation")
        timely = (prompt for index, prompt in enumerate(held_out) if index < 2 or time.monotonic() < deadline)
        recording = _evaluation.record(
            llm.engine,
            timely,
            SamplingParams(max_tokens=128, min_tokens=16, seed=self.seed, rule="rejection"),
        )
        assert llm._calibration is not None
        fitted = _evaluation.fit_calibration(recording, llm._calibration)
        chosen: _core.Calibration = fitted.calibration if fitted.helps else llm._calibration
        chosen.save(staged / "calibration.json")
        return _evaluation.figures(recording) | {"ece": min(fitted.ece_before, fitted.ece_after)}

    def _publish(self, staged: Path) -> None:
        """`config.json` goes last: with it, the folder is a finished drafter."""
        for name in ("model.safetensors", "calibration.json", "README.md", "config.json"):
            (staged / name).replace(self.out / name)
        if (self.folder / "metrics.jsonl").exists():
            shutil.copy(self.folder / "metrics.jsonl", self.out)
        if not self.keep_run:
            shutil.rmtree(self.folder)
        self.progress.say(f"wrote the drafter to {self.out}")

    def _seconds(self, phase: str) -> float:
        return 60 * self.minutes * _SHARES[phase]

    def _report(self, phase: str, text: str, done: float) -> None:
        later = list(_SHARES)[list(_SHARES).index(phase) + 1 :]
        left = self._seconds(phase) * max(1 - done, 0) + sum(map(self._seconds, later))
        self.progress.update(f"{text}; at most {left / 60:.1f} minutes left")
