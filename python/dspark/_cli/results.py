"""The kinds of result that commands write, and how an earlier one is told from somebody else's file."""

from pathlib import Path

from dspark import _core
from dspark._support.files import read_json
from dspark._support.outputs import ResultKind


def _is_cost_table(path: Path) -> bool:
    _core.CostTable._check_replaceable(path)
    return path.stat().st_size > 0


def _is_bench_report(path: Path) -> bool:
    return read_json(path).keys() == {"label", "simulated", "headline", "settings", "results"}


COST_TABLE = ResultKind("a cost table", _is_cost_table)
BENCH_REPORT = ResultKind("a report of `dspark bench`", _is_bench_report)
