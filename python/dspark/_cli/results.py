"""The kinds of result that commands write, and how an earlier one is told from somebody else's file."""

from pathlib import Path

from dspark import _core
from dspark._support.files import read_json
from dspark._support.outputs import ResultKind

PLOT_CREATOR = "dspark bench"
"""A plot's metadata names this as its creator."""
PLOT_SIGNATURES = {
    ".png": f"Creator\0{PLOT_CREATOR}",
    ".svg": f"<dc:title>{PLOT_CREATOR}</dc:title>",
    ".pdf": f"/Creator ({PLOT_CREATOR})",
}
"""matplotlib writes the creator like this in each format."""


def _is_cost_table(path: Path) -> bool:
    _core.CostTable._check_replaceable(path)
    return path.stat().st_size > 0


def _is_bench_report(path: Path) -> bool:
    return read_json(path).keys() == {"label", "simulated", "headline", "settings", "results"}


def _is_bench_plot(path: Path) -> bool:
    signature = PLOT_SIGNATURES.get(path.suffix.lower())
    return signature is not None and signature.encode() in path.read_bytes()


COST_TABLE = ResultKind("a cost table", _is_cost_table)
BENCH_REPORT = ResultKind("a report of `dspark bench`", _is_bench_report)
BENCH_PLOT = ResultKind("a plot of `dspark bench`", _is_bench_plot)
