"""`EvaluationTable`: several drafters' accepted lengths on several datasets, and the ways to show them."""

from dataclasses import dataclass, field
from typing import Any

from dspark._generation import html
from dspark._generation.params import SamplingParams
from dspark._measuring.evaluate import Evaluation
from dspark._measuring.intervals import Estimate, mean_accepted_length
from dspark.errors import InvalidArgument

MEAN = "mean"
"""The column of each drafter's mean has this heading."""


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationTable:
    """What `dspark.evaluate_table` measured: an `Evaluation` for each drafter on each dataset.

    Printing it, or showing it in a notebook, gives the accepted lengths with their 95% intervals.
    `dspark.plot.accepted_lengths` draws them.

    Attributes:
        drafters: The drafters' names, in the order given.
        datasets: The datasets' names, in the order given.
        params: How every pair was sampled.
        evaluations: The `Evaluation` of each pair that was measured, under `(drafter, dataset)`.
        errors: Why each pair that failed did so, under `(drafter, dataset)`.

    Example:
        >>> table = dspark.evaluate_table(llm, ["math.jsonl", "chat.jsonl"], ["auto", "copy"])
        >>> value, low, high = table.accepted_length("copy", "math")
        >>> dspark.plot.acceptance(table.evaluations["copy", "math"])
    """

    drafters: list[str]
    datasets: list[str]
    params: SamplingParams
    evaluations: dict[tuple[str, str], Evaluation] = field(default_factory=dict)
    errors: dict[tuple[str, str], str] = field(default_factory=dict)

    def accepted_length(self, drafter: str, dataset: str) -> Estimate:
        """Returns a pair's accepted length as `value`, and its 95% interval as `low` and `high`.

        The interval is a bootstrap over prompts, and needs at least two. All three are None if the pair failed.

        Args:
            drafter: One of `drafters`.
            dataset: One of `datasets`.
        """
        return self._estimate(drafter, [dataset])

    def mean(self, drafter: str) -> Estimate:
        """Returns the mean of a drafter's accepted lengths, in the form of `accepted_length`.

        Each dataset counts alike, however many prompts it has. There is no mean if the drafter failed on any.

        Args:
            drafter: One of `drafters`.
        """
        return self._estimate(drafter, self.datasets)

    def record(self, drafter: str, dataset: str) -> dict[str, Any]:
        """Returns one pair's record, as in `records`.

        Args:
            drafter: One of `drafters`.
            dataset: One of `datasets`.
        """
        evaluation = self.evaluations.get((drafter, dataset))
        return {
            "drafter": drafter,
            "dataset": dataset,
            "num_drafts": self._num_drafts(drafter, [dataset]),
            **_fields(self.accepted_length(drafter, dataset)),
            **(evaluation.figures if evaluation else {}),
            "error": self.errors.get((drafter, dataset)),
        }

    def records(self) -> list[dict[str, Any]]:
        """Returns a record for each pair, ready for `pandas.DataFrame`.

        Each has its "drafter", "dataset" and "num_drafts", its "accepted_length" between "accepted_length_low" and
        "accepted_length_high", and the other `Evaluation.figures`. A pair that failed has an "error" in their place.
        """
        return [self.record(drafter, dataset) for drafter in self.drafters for dataset in self.datasets]

    def means(self) -> list[dict[str, Any]]:
        """Returns a record for each drafter, with its mean "accepted_length" and the interval, as in `records`."""
        return [{"drafter": drafter, **_fields(self.mean(drafter))} for drafter in self.drafters]

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([self._caption(), *lines, *self._failures()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.text(cell)}</{tag}>' for cell in cells)}</tr>"

        heading, *body = self._rows()
        grid = f"<table>{row('th', heading)}{''.join(row('td', cells) for cells in body)}</table>"
        return grid + "".join(map(html.caption, [self._caption(), *self._failures()]))

    def _estimate(self, drafter: str, datasets: list[str]) -> Estimate:
        for name, known in [(drafter, self.drafters), *((dataset, self.datasets) for dataset in datasets)]:
            if name not in known:
                raise InvalidArgument(f"the table has no {name!r}; choose one of {', '.join(map(repr, known))}")
        found = self._measured(drafter, datasets)
        return mean_accepted_length(found) if len(found) == len(datasets) else Estimate()

    def _measured(self, drafter: str, datasets: list[str]) -> list[Evaluation]:
        return [self.evaluations[drafter, dataset] for dataset in datasets if (drafter, dataset) in self.evaluations]

    def _num_drafts(self, drafter: str, datasets: list[str]) -> int | None:
        """Returns the most drafts that a round verified, or None if there were none."""
        return max((each.most_verified for each in self._measured(drafter, datasets)), default=0) or None

    def _rows(self) -> list[list[str]]:
        """Returns a heading, and a row for each drafter."""
        has_mean = len(self.datasets) > 1
        rows = [["drafter", "drafts", *self.datasets, *([MEAN] if has_mean else [])]]
        for drafter in self.drafters:
            cells = [
                "failed" if (drafter, dataset) in self.errors else str(self.accepted_length(drafter, dataset))
                for dataset in self.datasets
            ]
            num_drafts = str(self._num_drafts(drafter, self.datasets) or "n/a")
            rows.append([drafter, num_drafts, *cells, *([str(self.mean(drafter))] if has_mean else [])])
        return rows

    def _caption(self) -> str:
        """Says how the answers were sampled, since a model's own defaults may filter unasked."""
        params = self.params
        settings = {
            f"temperature {params.temperature:g}": True,
            f"top-k {params.top_k}": params.temperature > 0 and params.top_k > 0,
            f"top-p {params.top_p:g}": params.temperature > 0 and params.top_p < 1,
            f"min-p {params.min_p:g}": params.temperature > 0 and params.min_p > 0,
            f"repetition penalty {params.repetition_penalty:g}": params.repetition_penalty != 1,
            f"at most {params.max_tokens} tokens": params.max_tokens is not None,
        }
        return f"Accepted length [95% interval]; {', '.join(text for text, applies in settings.items() if applies)}"

    def _failures(self) -> list[str]:
        return [f"{drafter} failed on {dataset}: {error}" for (drafter, dataset), error in self.errors.items()]


def _fields(estimate: Estimate) -> dict[str, float | None]:
    return {
        "accepted_length": estimate.value,
        "accepted_length_low": estimate.low,
        "accepted_length_high": estimate.high,
    }
