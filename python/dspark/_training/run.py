"""A run's working files (`docs/formats.md`), from which it resumes."""

import json
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dspark import _core
from dspark._support.outputs import remove_if_empty, write_json
from dspark._training import publishing
from dspark._training.folder import FORMAT_VERSION, Identity, RunFolder
from dspark._training.recipe import AnswerStatistics, Plan
from dspark.errors import Error, InvalidArgument


@dataclass
class InitialDrafter:
    """A drafter to go on training."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    digest: str


@dataclass
class RunState:
    """How far a run has come. It goes in chunks: answers are written, learned from, and deleted."""

    cursors: list[int]
    """These are the numbers of each process's next prompt."""
    chunk: int = 0
    start: float = 0.0
    end: float | None = None
    """This share of the run is done when the chunk is. It is None until the chunk's answers are written."""
    step: int = 0
    first_step: int = 0
    chunk_seconds: float = 0.0
    """This time was spent learning from this chunk."""
    training_seconds: float = 0.0
    """This time was spent learning from earlier chunks."""
    answering_seconds: float = 0.0
    answers: int = 0
    tokens: int = 0
    large_steps: bool = False
    """This is settled before the first step, so that a step means the same on other hardware."""

    @property
    def seconds(self) -> float:
        return self.answering_seconds + self.training_seconds + self.chunk_seconds

    @property
    def expected_tokens(self) -> float:
        """The tokens that the whole run will learn from, going by its answers so far."""
        return self.tokens / (self.end or 1)

    def begin_next_chunk(self) -> None:
        assert self.end is not None
        self.chunk, self.start, self.end, self.first_step = self.chunk + 1, self.end, None, self.step
        self.training_seconds, self.chunk_seconds = self.training_seconds + self.chunk_seconds, 0.0


class Run:
    """The run in a drafter's folder. Only the process that has claimed it changes it."""

    def __init__(self, out: Path, *, overwrite: bool) -> None:
        self.out, self.folder, self._overwrite = out, RunFolder(out / "run"), overwrite
        self._lock = filelock.FileLock(self.folder.lock, timeout=0)
        self._identity: Identity = {}

    def check(self) -> Identity | None:
        """Fails if training here would destroy something. Returns the identity of the run that is here, if any."""
        stored = self.folder.read_identity()
        publishing.check(self.out, self.folder.staging(stored) if stored else None, overwrite=self._overwrite)
        return stored

    def resumable(self) -> Identity | None:
        """Returns the identity of the run that is here, if it has work to go on from."""
        stored = self.folder.read_identity()
        return stored if stored and self.folder.holds_work(stored) else None

    def claim(
        self, identity: Mapping[str, Any], init_name: str | None, init: InitialDrafter | None
    ) -> tuple[str, bool]:
        """Starts a run, or checks that the one here is the same. Returns its name, and whether it resumes."""
        self.check()
        self.folder.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise Error(f"another process is training in {self.out}; wait for it, or choose another folder") from None
        # Until the lock was ours, another process could have finished a drafter here.
        stored, wanted = self.check(), json.loads(json.dumps(identity, default=str))
        if stored and self.folder.holds_work(stored):
            self._resume(stored, wanted)
        else:
            self._begin(stored, wanted | {"init_name": init_name})
        if init and not self.folder.init(self._identity).exists():
            self.save_init(init)
        return self._identity["name"], self._identity is stored

    def save_init(self, init: InitialDrafter) -> None:
        with _core.Replacement(self.folder.init(self._identity)) as temporary:
            save_file(init.tensors, temporary, {"config": json.dumps(init.config)})

    def _begin(self, earlier: Identity | None, wanted: Identity) -> None:
        """Starts a new run. An `earlier` run that failed before it stored anything has nothing to lose."""
        if wanted["prompts"] is None and self.folder.own_prompts.exists():
            raise InvalidArgument(f"{self.folder.own_prompts} is not this run's; move it, or choose another folder")
        if earlier:
            self.folder.delete_contents(earlier)
        self._identity = {"format_version": FORMAT_VERSION, "name": secrets.token_hex(4), **wanted}
        write_json(self.folder.identity, self._identity)

    def _resume(self, stored: Identity, wanted: Identity) -> None:
        if stored.get("revision") is None:
            # The model may have moved on since, so naming the revision that it then had must be allowed.
            wanted = wanted | {"revision": None}
        if changed := [name for name, value in wanted.items() if stored.get(name) != value]:
            raise InvalidArgument(
                f"{self.folder.path} holds a run with a different {' and '.join(changed)}; "
                "repeat that run's command to resume it, or delete that folder, or choose another"
            )
        self._identity = stored
        self.folder.delete_temporaries(stored)
        publishing.withdraw(self.folder.staging(stored), self.out)

    def save(self, plan: Plan, run_state: RunState, state: Mapping[str, Tensor]) -> None:
        tensors = {name: tensor.cpu() for name, tensor in {**vars(plan.statistics), **state}.items()}
        with _core.Replacement(self.folder.checkpoint) as temporary:
            save_file(tensors, temporary, {"config": json.dumps(plan.config), "place": json.dumps(asdict(run_state))})

    def saved(self) -> tuple[Plan, RunState] | None:
        if not self.folder.checkpoint.exists():
            return None
        with self._open(self.folder.checkpoint) as file:
            statistics = AnswerStatistics(
                **{name: file.get_tensor(name).clone() for name in AnswerStatistics.__annotations__}
            )
            config, run_state = (json.loads(file.metadata()[key]) for key in ("config", "place"))
            return Plan(config, statistics), RunState(**run_state)

    def saved_init(self, identity: Identity) -> InitialDrafter:
        with self._open(self.folder.init(identity)) as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return InitialDrafter(json.loads(file.metadata()["config"]), tensors, identity["init"])

    def restore(self, state: Mapping[str, Tensor], step: int) -> None:
        """Fills in the state, and forgets the metrics of steps that will be taken again."""
        with self._open(self.folder.checkpoint) as file:
            for name, tensor in state.items():
                tensor.copy_(file.get_tensor(name))
        if (metrics := self.folder.metrics).exists():
            whole = [line for line in metrics.read_text().splitlines(keepends=True) if line.endswith("}\n")]
            with _core.Replacement(metrics) as temporary:
                temporary.write_text("".join(line for line in whole if json.loads(line)["step"] <= step))

    def new_staging(self) -> Path:
        """Returns a folder in which to put the drafter together for `publish`."""
        self.folder.delete_staging(self._identity)
        staging = self.folder.staging(self._identity)
        staging.mkdir(exist_ok=True)
        return staging

    def publish(self) -> None:
        staging = self.folder.staging(self._identity)
        if self.folder.metrics.exists():
            shutil.copyfile(self.folder.metrics, staging / "metrics.jsonl")
        try:
            self.check()
        except InvalidArgument as error:
            raise InvalidArgument(f"{error}. The training is saved, and the same command will finish it") from None
        publishing.publish(staging, self.out)
        self.folder.delete_staging(self._identity)

    def delete(self) -> None:
        """Deletes the run. `run.json` goes last, so that whatever a kill leaves is still known to be ours."""
        self.folder.delete_contents(self._identity)
        self.folder.identity.unlink()

    def release(self) -> None:
        """Lets go of the lock. If no run is left to guard, the lock's file goes too."""
        if not self._lock.is_locked:
            return
        if not self.folder.identity.exists():
            # Windows refuses this, and there filelock deletes the file itself.
            with suppress(OSError):
                self.folder.lock.unlink()
        self._lock.release()
        remove_if_empty(self.folder.path)

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, "pt") as file:
                yield file
        except (SafetensorError, FileNotFoundError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise InvalidArgument(f"{path} is damaged ({error}); restore it, or delete {self.folder.path}") from None
