"""DSpark speculative decoding: faster generation, unchanged output."""

from dspark import plot
from dspark._core import (
    Calibration,
    CostTable,
    Draft,
    Drafter,
    Planner,
    Scheduler,
    SequentialHead,
    Verdict,
    Verifier,
    __version__,
)
from dspark._export.export import export
from dspark._generation import hooks as _hooks
from dspark._generation.custom_generate import generate
from dspark._generation.engine import Engine
from dspark._generation.llm import LLM
from dspark._generation.params import SamplingBatch, SamplingParams
from dspark._generation.results import Completion, Delta, Stats
from dspark._generation.trace import Trace
from dspark._measuring.bench.sweep import bench
from dspark._measuring.calibrate import calibrate
from dspark._measuring.evaluate import Evaluation, evaluate
from dspark._measuring.evaluate_table import evaluate_table
from dspark._measuring.table import EvaluationTable
from dspark._training.train import train
from dspark.errors import Error

__all__ = [
    "LLM",
    "Calibration",
    "Completion",
    "CostTable",
    "Delta",
    "Draft",
    "Drafter",
    "Engine",
    "Error",
    "Evaluation",
    "EvaluationTable",
    "Planner",
    "SamplingBatch",
    "SamplingParams",
    "Scheduler",
    "SequentialHead",
    "Stats",
    "Trace",
    "Verdict",
    "Verifier",
    "__version__",
    "bench",
    "calibrate",
    "evaluate",
    "evaluate_table",
    "export",
    "generate",
    "plot",
    "train",
]

_hooks.install()
