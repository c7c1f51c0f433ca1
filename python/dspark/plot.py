"""Pictures of what dspark measures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dspark._core import Calibration, CostTable
from dspark._measuring.evaluate import Evaluation
from dspark._measuring.table import MEAN, EvaluationTable
from dspark._support import extras
from dspark.errors import InvalidArgument

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["acceptance", "accepted_lengths", "cost", "frontier", "reliability", "thresholds", "verified"]

_Rows = Sequence[Mapping[str, Any]]
_BINS = 10
_LEAST_IN_BIN = 15
_AUTO: dict[str, Any] = {"color": "black", "linewidth": 2.2, "zorder": 3}


def acceptance(evaluations: Evaluation | Mapping[str, Evaluation], *, ax: "Axes | None" = None) -> "Axes":
    """Plots each draft's acceptance rate, given that the earlier drafts in its block were accepted.

    Args:
        evaluations: A result of `dspark.evaluate`, or several by name, which get a line each.
        ax: The matplotlib axes to draw on. The default is a new figure's.

    Returns:
        The axes.

    Example:
        >>> dspark.plot.acceptance(dspark.evaluate(llm))
    """
    ax = _axes(ax, "Acceptance by position", "draft in the block", "accepted, if the earlier drafts were")
    named = {"drafter": evaluations} if isinstance(evaluations, Evaluation) else evaluations
    for name, each in named.items():
        depths = np.arange(each.survival.shape[1])
        judged, won = (each.accepted[:, None] >= depths).sum(0), (each.accepted[:, None] > depths).sum(0)
        shown = judged >= min(_LEAST_IN_BIN, judged.max(initial=1))
        rates = won[shown] / judged[shown]
        label = f"{name}: accepted length {each.figures['accepted_length']:.2f}"
        ax.errorbar(
            depths[shown] + 1, rates, np.sqrt(rates * (1 - rates) / judged[shown]), fmt="o-", capsize=2, label=label
        )
    ax.set_ylim(0, 1)
    ax.locator_params("x", integer=True)
    ax.legend(title="bars: one standard error", fontsize=9, title_fontsize=8)
    return ax


def accepted_lengths(table: EvaluationTable, *, ax: "Axes | None" = None) -> "Axes":
    """Plots a bar for each drafter on each dataset, and for its mean over them, with 95% intervals.

    Args:
        table: A result of `dspark.evaluate_table`. A pair that failed has no bar.
        ax: The matplotlib axes to draw on. The default is a new figure's.

    Returns:
        The axes.

    Example:
        >>> dspark.plot.accepted_lengths(dspark.evaluate_table(llm, ["math.jsonl", "chat.jsonl"], ["auto", "copy"]))
    """
    ax = _axes(ax, "Accepted length, with 95% intervals", "", "tokens in a round")
    groups, width = [*table.datasets, *([MEAN] if len(table.datasets) > 1 else [])], 0.8 / len(table.drafters)
    bars = []
    for index, drafter in enumerate(table.drafters):
        estimates = [*(table.accepted_length(drafter, dataset) for dataset in table.datasets), table.mean(drafter)]
        # As floats, what is missing becomes NaN, which matplotlib leaves out.
        value, low, high = np.array(estimates[: len(groups)], float).T
        places = np.arange(len(groups)) - 0.4 + (index + 0.5) * width
        bars.append(ax.bar(places, value, width, label=drafter))
        ax.vlines(places, low, high, color="black", linewidth=1.2)
    is_crowded = sum(map(len, groups)) > 40
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_crowded else {}
    ax.set_xticks(range(len(groups)), list(map(_literal, groups)), **slant)
    ax.set_xlim(-0.6, len(groups) - 0.4)
    ax.xaxis.grid(False)
    ax.legend(bars, list(map(_literal, table.drafters)), fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def reliability(evaluation: Evaluation, calibration: Calibration | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """Plots predicted survival against how often drafts really survived. An accurate head follows the diagonal.

    Args:
        evaluation: A result of `dspark.evaluate`, for a drafter with a confidence head.
        calibration: A calibration, whose curve is drawn beside that of the head alone.
        ax: The matplotlib axes to draw on. The default is a new figure's.

    Returns:
        The axes.
    """
    confidence = _confidence(evaluation)
    ax = _axes(ax, "Reliability of survival", "predicted survival", "share that survived")
    survived = (evaluation.accepted[:, None] > np.arange(confidence.shape[1])).ravel()
    curves = {"before STS": confidence.cumprod(1)}
    if calibration is not None:
        curves["after STS"] = calibration.survival(confidence)
    ax.plot([0, 1], [0, 1], "--", color="grey", label="perfect")
    for name, survival in curves.items():
        bins = np.minimum(survival.ravel() * _BINS, _BINS - 1).astype(int)
        counts, predicted, happened = (np.bincount(bins, each, _BINS) for each in (None, survival.ravel(), survived))
        shown = counts >= min(_LEAST_IN_BIN, counts.max())
        label = f"{name}: error {evaluation.calibration_error(survival):.1%}"
        ax.plot(predicted[shown] / counts[shown], happened[shown] / counts[shown], "o-", label=label)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    ax.legend(loc="upper left")
    return ax


def thresholds(evaluation: Evaluation, *, ax: "Axes | None" = None) -> "Axes":
    """Plots what a round would verify and accept if it stopped at the first confidence below each threshold.

    Args:
        evaluation: A result of `dspark.evaluate`, for a drafter with a confidence head.
        ax: The matplotlib axes to draw on. The default is a new figure's.

    Returns:
        The axes.
    """
    confidence, limits = _confidence(evaluation), np.arange(10) / 10
    ax = _axes(ax, "The threshold sweep", "threshold on confidence", "drafts in a round")
    lengths = (confidence >= limits[:, None, None]).cumprod(2).sum(2)
    verified, accepted = lengths.mean(1), np.minimum(lengths, evaluation.accepted).mean(1)
    ax.bar(limits, accepted, 0.075, color="#009e73", label="accepted")
    bars = ax.bar(limits, verified - accepted, 0.075, accepted, color="#bbbbbb", label="verified in vain")
    ax.bar_label(bars, [f"{won / tried:.0%}" if tried else "" for won, tried in zip(accepted, verified, strict=True)])
    ax.set(xticks=limits, ylim=(0, 1.1 * verified.max()))
    ax.legend(title="labels: the share accepted", title_fontsize=8)
    return ax


def cost(table: CostTable, *, most_rows: int = 64, ax: "Axes | None" = None) -> "Axes":
    """Plots a step's time against the rows that it verifies, for one request with no context.

    Args:
        table: A cost table, such as `llm.engine.cost` after some generating, or one from `dspark profile`.
        most_rows: The largest number of rows to show.
        ax: The matplotlib axes to draw on. The default is a new figure's.

    Returns:
        The axes.
    """
    ax = _axes(ax, "What a step costs", "rows in the step", "milliseconds")
    rows = np.arange(1, most_rows + 1)
    times = 1000 * np.array([table.step_seconds(int(count)) for count in rows])
    ax.plot(rows, times, label="a step")
    ax.plot(rows, rows * times[0], "--", color="grey", label="if each row took a step of its own")
    ax.set(xlim=(0, most_rows), ylim=(0, 1.1 * times.max()))
    ax.legend(loc="lower right")
    return ax


def verified(rows: _Rows, *, ax: "Axes | None" = None) -> "Axes":
    """Plots how many drafts each schedule verifies for a request in a round, against the number of users.

    Args:
        rows: The records that `dspark.bench` returns.
        ax: The matplotlib axes to draw on. The default is a new figure's.

    Returns:
        The axes.
    """
    ax = _axes(ax, _title("Verified length against load", rows), "concurrent users", "drafts verified for each request")
    for schedule, points in _by_schedule(rows, "users").items():
        style = _style(schedule, rows)
        ax.plot(
            [row["users"] for row in points], [row["verified_length"] for row in points], "o-", label=schedule, **style
        )
    users = sorted({row["users"] for row in rows if row["users"]})
    ax.set_xscale("log", base=2)
    ax.set_xticks(users, list(map(str, users)))
    ax.legend(fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    return ax


def frontier(rows: _Rows, *, ax: "Axes | None" = None) -> "Axes":
    """Plots throughput against each user's speed, with a line for each schedule and a point for each load.

    Args:
        rows: The records that `dspark.bench` returns.
        ax: The matplotlib axes to draw on. The default is a new figure's.

    Returns:
        The axes.

    Example:
        >>> dspark.plot.frontier(dspark.bench(llm, users=[1, 4, 16]))
    """
    across = "each user's speed (tokens/s); numbers are concurrent users"
    ax = _axes(ax, _title("The Pareto frontier: up and right is better", rows), across, "throughput (tokens/s)")
    for key, line, suffix in (("users", "o-", ""), ("rate", "x:", ", Poisson arrivals")):
        for schedule, points in _by_schedule(rows, key).items():
            speeds, throughputs = ([row[name] for row in points] for name in ("user_speed", "throughput"))
            ax.plot(speeds, throughputs, line, label=schedule + suffix, markersize=4, **_style(schedule, rows))
    closed = _by_schedule(rows, "users")
    for row in closed.get("auto") or next(iter(closed.values()), []):
        ax.annotate(str(row["users"]), (row["user_speed"], row["throughput"]), (5, 5), textcoords="offset points")
    ax.margins(0.08)
    ax.set(xlim=0, ylim=0)
    ax.legend(fontsize=9)
    return ax


def _axes(ax: "Axes | None", title: str, across: str, up: str) -> "Axes":
    if ax is None:
        extras.require("notebooks", "matplotlib", what="plots need")
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(6.8, 4.2), layout="constrained").add_subplot()
    ax.set(title=title, xlabel=across, ylabel=up, axisbelow=True)
    ax.grid(alpha=0.3)
    return ax


def _literal(name: str) -> str:
    """Keeps matplotlib from typesetting what stands between two dollar signs."""
    return name.replace("$", r"\$")


def _confidence(evaluation: Evaluation) -> Any:
    if not evaluation.confidence.size or np.isnan(evaluation.confidence).any():
        raise InvalidArgument("this needs whole rounds of a drafter with a confidence head; evaluate one that has")
    return evaluation.confidence


def _by_schedule(rows: _Rows, load: str) -> dict[str, list[Mapping[str, Any]]]:
    groups: dict[str, list[Mapping[str, Any]]] = {}
    for row in sorted((row for row in rows if row[load]), key=lambda row: row[load]):
        groups.setdefault(row["schedule"], []).append(row)
    return groups


def _style(schedule: str, rows: _Rows) -> dict[str, Any]:
    index = list(dict.fromkeys(row["schedule"] for row in rows)).index(schedule)
    return _AUTO if schedule == "auto" else {"color": f"C{index}"}


def _title(title: str, rows: _Rows) -> str:
    return f"{title} (simulated)" if any(row["simulated"] for row in rows) else title
