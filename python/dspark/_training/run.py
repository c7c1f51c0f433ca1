"""A run's working files (`docs/formats.md`), from which it resumes."""

import json
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dspark import _core
from dspark._files import read_json, replacing, write_json
from dspark._training import migration
from dspark._training.recipe import Plan, Statistics
from dspark.errors import Error, InvalidArgument

FORMAT_VERSION = 2
_PUBLISHED = ("model.safetensors", "calibration.json", "metrics.jsonl", "README.md", "config.json")


@dataclass
class Place:
    """How far a run has come. It goes in chunks: answers are written, learned from, and deleted."""

    cursors: list[int]
    """For each process, the number of the next prompt."""
    chunk: int = 0
    start: float = 0.0
    end: float | None = None
    """The share of the run that is done when this chunk is; None until its answers are written."""
    step: int = 0
    first_step: int = 0
    chunk_seconds: float = 0.0
    """Spent learning from this chunk."""
    training_seconds: float = 0.0
    """Spent learning from earlier ones."""
    answering_seconds: float = 0.0
    answers: int = 0
    tokens: int = 0
    large_steps: bool = False
    """Settled before the first step, so that a step means the same on other hardware."""

    @property
    def seconds(self) -> float:
        return self.answering_seconds + self.training_seconds + self.chunk_seconds

    @property
    def expected_tokens(self) -> float:
        """In the whole run, going by its answers so far."""
        return self.tokens / (self.end or 1)

    def begin_next_chunk(self) -> None:
        assert self.end is not None
        self.chunk, self.start, self.end, self.first_step = self.chunk + 1, self.end, None, self.step
        self.training_seconds, self.chunk_seconds = self.training_seconds + self.chunk_seconds, 0.0


class Run:
    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, out / "run"
        self.metrics, self.own_prompts = self.folder / "metrics.jsonl", self.folder / "prompts.json"
        self._identity, self._checkpoint = self.folder / "run.json", self.folder / "checkpoint.safetensors"
        self._lock = filelock.FileLock(self.folder / "lock.partial", timeout=0)

    def check(self, overwrite: bool) -> None:
        """Fails if training here would destroy something."""
        if (self.out / "config.json").exists():
            try:
                _core.Network.check(self.out, None, None)
            except InvalidArgument:
                raise InvalidArgument(f"{self.out} holds a model that is no drafter; choose another folder") from None
            if not overwrite:
                raise InvalidArgument(f"{self.out} already holds a drafter; choose another folder, or ask to overwrite")
        elif not self._identity.exists() and (found := [name for name in _PUBLISHED if (self.out / name).exists()]):
            raise InvalidArgument(f"{self.out} already holds a {found[0]}; choose another folder")
        if not self._identity.exists() and any(file.suffix != ".partial" for file in self.folder.glob("*")):
            raise InvalidArgument(f"{self.folder} exists and is not a training run; choose another folder")

    def claim(self, identity: Mapping[str, Any]) -> tuple[str, bool]:
        """Starts a run, or checks that the one here is the same. Returns its name, and whether it resumes."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise Error(f"another process is training in {self.out}; wait for it, or choose another folder") from None
        identity = json.loads(json.dumps(identity, default=str))
        # A run that failed before it stored anything has nothing to lose.
        if not self.own_prompts.exists() and not any(self.folder.rglob("*.safetensors")):
            name = secrets.token_hex(4)
            write_json(self._identity, {"format_version": FORMAT_VERSION, "name": name, **identity})
            return name, False
        stored = migration.identity(read_json(self._identity), identity)
        if stored.get("format_version") not in (1, FORMAT_VERSION):
            raise InvalidArgument(f"{self._identity} has format version {stored.get('format_version')}; upgrade dspark")
        if changed := [name for name, value in identity.items() if stored.get(name) != value]:
            raise InvalidArgument(
                f"{self.folder} holds a run with a different {' and '.join(changed)}; "
                "repeat that run's command to resume it, or delete that folder, or choose another"
            )
        return stored["name"], True

    def release(self) -> None:
        self._lock.release()

    def answers(self, rank: int, name: str) -> Path:
        """A process's folder for one chunk's answers. Whatever else it had stored is deleted."""
        own = self.folder / f"answers-{rank}"
        for other in own.glob("*"):
            if other.name != name:
                shutil.rmtree(other)
        return own / name

    def save(self, plan: Plan, place: Place, state: Mapping[str, Tensor]) -> None:
        tensors = {name: tensor.cpu() for name, tensor in {**vars(plan.statistics), **state}.items()}
        with replacing(self._checkpoint) as partial:
            save_file(tensors, partial, {"config": json.dumps(plan.config), "place": json.dumps(asdict(place))})

    def saved(self) -> tuple[Plan, Place] | None:
        if not self._checkpoint.exists():
            return None
        with self._open() as file:
            statistics = Statistics(**{name: file.get_tensor(name).clone() for name in Statistics.__annotations__})
            config, place = (json.loads(file.metadata()[key]) for key in ("config", "place"))
        return Plan(config, statistics), Place(**place)

    def restore(self, state: Mapping[str, Tensor], step: int) -> None:
        """Fills in the state, and forgets the metrics of steps that will be taken again."""
        stored = read_json(self._identity)
        with self._open() as file:
            missing = migration.missing(stored, file.keys(), state)
            for name, tensor in state.items():
                tensor.copy_(missing[name] if name in missing else file.get_tensor(name))
        if self.metrics.exists():
            whole = [line for line in self.metrics.read_text().splitlines(keepends=True) if line.endswith("}\n")]
            with replacing(self.metrics) as partial:
                partial.write_text("".join(line for line in whole if json.loads(line)["step"] <= step))

    def publish(self, staged: Path) -> None:
        """`config.json` goes last: with it, the folder is a finished drafter."""
        if self.metrics.exists():
            shutil.copy(self.metrics, staged)
        for name in reversed(_PUBLISHED):
            (self.out / name).unlink(missing_ok=True)
        for name in _PUBLISHED:
            if (staged / name).exists():
                (staged / name).replace(self.out / name)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with safe_open(self._checkpoint, "pt") as file:
                yield file
        except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise InvalidArgument(
                f"{self._checkpoint} is damaged ({error}); restore it, or delete {self.folder}"
            ) from None
