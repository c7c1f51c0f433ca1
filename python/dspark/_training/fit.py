"""The training loop, which resumes from its last checkpoint."""

import json
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from dspark._files import replacing
from dspark._training.batches import Batches
from dspark._training.loss import objective
from dspark._training.network import Network
from dspark._training.optimizer import Optimizer, learning_rate

_MAX_PASSES = 4
_CHECKPOINT_SECONDS = 120
_METRICS_STEPS = 20


def fit(network: Network, batches: Batches, run: Path, seconds: float, report: Callable[[str, float], None]) -> int:
    """Trains for `seconds` in all, or until more passes would only memorise. Returns the steps taken."""
    optimizer = Optimizer(network)
    state = {**network.state_dict(), **optimizer.state}
    checkpoint = run / "checkpoint.safetensors"
    step, spent = _restore(checkpoint, state) if checkpoint.exists() else (0, 0.0)
    started, saved = time.monotonic() - spent, spent
    totals: Counter[str] = Counter()
    while (progress := max(spent / seconds, step / (_MAX_PASSES * batches.steps_per_pass))) < 1 or step == 0:
        parts = batches.step(step)
        anchors = sum(len(batch.label) for batch in parts)
        for batch in parts:
            loss, figures = objective(network(batch), batch, progress)
            torch.autograd.backward(loss * (len(batch.label) / anchors))
            totals.update({**figures, "batches": 1})
        optimizer.step(step, learning_rate(step, progress))
        step, spent = step + 1, time.monotonic() - started
        if step % _METRICS_STEPS == 0:
            count = totals.pop("batches")
            record = {
                "step": step,
                "seconds": round(spent, 1),
                **{name: round(total / count, 4) for name, total in totals.items()},
            }
            with (run / "metrics.jsonl").open("a") as file:
                print(json.dumps(record), file=file)
            totals.clear()
        report(f"training, step {step}", progress)
        if spent - saved > _CHECKPOINT_SECONDS:
            _save(checkpoint, state, step, saved := spent)
    _save(checkpoint, state, step, spent)
    return step


def _save(path: Path, state: dict[str, torch.Tensor], step: int, seconds: float) -> None:
    with replacing(path) as partial:
        save_file(state, partial, {"step": str(step), "seconds": str(seconds)})


def _restore(path: Path, state: dict[str, torch.Tensor]) -> tuple[int, float]:
    with safe_open(path, "pt") as file:
        for name, tensor in state.items():
            tensor.copy_(file.get_tensor(name))
        return int(file.metadata()["step"]), float(file.metadata()["seconds"])
