"""The training loop."""

import json
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from dspark._training.batches import Batch, Batches
from dspark._training.loss import objective
from dspark._training.optimizer import Optimizer
from dspark._training.process_group import ProcessGroup
from dspark._training.run import RunState

_MAX_EPOCHS = 4
"""More epochs would only memorise the answers."""
_CHECKPOINT_SECONDS = 120
_METRICS_STEPS = 20


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Without these instructions oneDNN emulates them, which is slower than float32. PyTorch has no public test.
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return bool(has_instructions and torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]


@dataclass
class Trainer:
    network: nn.Module
    optimizer: Optimizer
    paper: bool
    processes: ProcessGroup
    metrics: Path
    clock: Callable[[], float] = time.monotonic
    bfloat16: bool = False
    """Whether matrix products are in bfloat16. The weights themselves stay in float32."""

    def __post_init__(self) -> None:
        self.state = {**self.network.state_dict(), **self.optimizer.state}
        self._shared = self.processes.data_parallel(self.network)
        self._figures: list[dict[str, Tensor]] = []

    def fit(
        self,
        batches: Batches,
        run_state: RunState,
        seconds: float,
        save: Callable[[], None],
        report: Callable[[], None],
    ) -> None:
        """Learns from one chunk for `seconds` in all, and moves `run_state` on."""
        assert run_state.end is not None
        most_steps = _MAX_EPOCHS * sum(self.processes.all_gather(batches.steps_per_epoch)) / self.processes.world_size
        started, saved = self.clock() - run_state.chunk_seconds, self.clock()
        with closing(batches.steps(run_state.step - run_state.first_step)) as steps:
            while True:
                taken = run_state.step - run_state.first_step
                done = max(
                    self.processes.all_gather(max(run_state.chunk_seconds / max(seconds, 1e-9), taken / most_steps))
                )
                if done >= 1:
                    return
                progress = run_state.start + (run_state.end - run_state.start) * done
                rate = self.optimizer.rate(run_state.step, progress)
                self._accumulate(next(steps), progress)
                self.optimizer.step(run_state.step, rate)
                run_state.step, run_state.chunk_seconds = run_state.step + 1, self.clock() - started
                if run_state.step % _METRICS_STEPS == 0:
                    self._record(run_state, rate)
                if self.clock() - saved > _CHECKPOINT_SECONDS:
                    save()
                    saved = self.clock()
                report()

    def _accumulate(self, batches: list[Batch], progress: float) -> None:
        anchors = sum(len(batch.label) for batch in batches)
        for batch in batches:
            # Gradients are averaged over the processes with the last batch.
            with nullcontext() if batch is batches[-1] else getattr(self._shared, "no_sync", nullcontext)():
                with torch.autocast(batch.label.device.type, torch.bfloat16) if self.bfloat16 else nullcontext():
                    prediction = self._shared(batch)
                loss, figures = objective(prediction, batch, progress, paper=self.paper)
                torch.autograd.backward(loss * (len(batch.label) / anchors))
            self._figures.append(figures)

    def _record(self, run_state: RunState, rate: float) -> None:
        record = {
            "step": run_state.step,
            "seconds": round(run_state.training_seconds + run_state.chunk_seconds, 1),
            "rate": rate,
        }
        for name in self._figures[0]:
            record[name] = round(float(torch.stack([each[name] for each in self._figures]).mean()), 4)
        self._figures.clear()
        if self.processes.rank == 0:
            with self.metrics.open("a") as file:
                print(json.dumps(record), file=file)
