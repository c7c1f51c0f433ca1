"""The Pareto frontier of throughput against each user's speed, and the paper's two figures from it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Row = Mapping[str, Any]


def frontier(rows: Sequence[Row], schedule: str) -> list[tuple[float, float]]:
    """Returns a schedule's (user speed, throughput) points that no other of its points beats on both, slowest first."""
    points = {(row["user_speed"], row["throughput"]) for row in rows if row["schedule"] == schedule and row["users"]}
    return sorted(a for a in points if not any(b != a and b[0] >= a[0] and b[1] >= a[1] for b in points))


def headline(rows: Sequence[Row], required_speed: float | None) -> dict[str, Any] | None:
    """Compares `auto` with `fixed:1`, interpolating along each frontier.

    Returns None unless both were run in a closed loop.
    """
    ours, baseline = frontier(rows, "auto"), frontier(rows, "fixed:1")
    if not ours or not baseline:
        return None
    required = required_speed or float(np.median([speed for speed, _ in baseline]))
    ours_by_throughput = [(throughput, speed) for speed, throughput in reversed(ours)]
    return {
        "speed_at_equal_throughput": [
            {"throughput": throughput, "fixed:1": speed, "auto": _best_at(ours_by_throughput, throughput)}
            for speed, throughput in reversed(baseline)
        ],
        "throughput_at_required_speed": {
            "user_speed": required,
            "fixed:1": _best_at(baseline, required),
            "auto": _best_at(ours, required),
        },
    }


def _best_at(points: Sequence[tuple[float, float]], x: float) -> float | None:
    """Returns the best y of any point with at least this x, or between two; None if x is out of reach."""
    xs, ys = zip(*points, strict=True)
    return float(np.interp(x, xs, ys)) if x <= xs[-1] else None
