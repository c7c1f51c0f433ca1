"""`dspark.evaluate`: how well a drafter does in real decoding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dspark._generation import html
from dspark._generation.engine import Engine
from dspark._generation.llm import LLM, pipeline_of
from dspark._generation.params import SamplingParams, for_each
from dspark._generation.pipeline import Pipeline
from dspark._measuring.figures import Outcomes, calibration_error, shown, summarize
from dspark._measuring.recording import WHOLE_BLOCK, Recording, record, whole_rounds
from dspark._support.files import StrPath
from dspark._support.progress import Progress
from dspark._text.prompts import listed


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `dspark.evaluate` measured: summary figures, and the rounds behind them.

    The arrays cover the N rounds whose outcome is fully known, each with K drafts. A notebook shows the figures as
    a table, and `dspark.plot` draws the rounds.

    Attributes:
        figures: The figures of `dspark eval`: "prompts", "rounds", "accepted_length" (tokens for each pass of the
            target), "repetition", "acceptance_by_position", "auc" (of confidence), and the expected calibration
            errors "ece" and "ece_uncalibrated". A figure that the rounds cannot give is None.
        confidence: [N, K], the confidence head's own estimate that a draft is accepted if those before it are.
            It is NaN for a drafter with no such head.
        survival: [N, K], the chance that a draft and all before it are accepted, as the scheduler saw it.
        accepted: [N], how many drafts each round accepted. `Calibration.fit` takes `confidence` and this.
        emitted_by_prompt: For each prompt, how many tokens all its rounds emitted.
        rounds_by_prompt: For each prompt, how many rounds it took.
        most_verified: The most drafts that any round verified.
    """

    figures: dict[str, Any]
    confidence: NDArray[np.float64] = field(repr=False)
    survival: NDArray[np.float64] = field(repr=False)
    accepted: NDArray[np.int64] = field(repr=False)
    emitted_by_prompt: Sequence[int] = field(default=(), repr=False)
    rounds_by_prompt: Sequence[int] = field(default=(), repr=False)
    most_verified: int = field(default=0, repr=False)

    def records(self) -> list[dict[str, Any]]:
        """Returns a flat record for each draft, ready for `pandas.DataFrame`.

        Each has its "round", its "slot" (its depth in the block), its "confidence" and "survival", whether it was
        "judged" (which it was if the drafts before it were accepted), and whether it was "accepted".
        """
        return [
            {
                "round": index,
                "slot": depth,
                "confidence": float(self.confidence[index, depth]),
                "survival": float(self.survival[index, depth]),
                "judged": bool(depth <= self.accepted[index]),
                "accepted": bool(depth < self.accepted[index]),
            }
            for index, depth in np.ndindex(self.survival.shape)
        ]

    def calibration_error(self, survival: NDArray[np.floating[Any]]) -> float:
        """Returns the expected calibration error of a prediction of these rounds. Lower is better.

        Args:
            survival: [N, K], a predicted survival for each draft, such as `calibration.survival(self.confidence)`.
        """
        return calibration_error(survival, self.accepted)

    def _repr_html_(self) -> str:
        return html.table({name: shown(value) for name, value in self.figures.items()})


def evaluate(
    llm: LLM,
    prompts: StrPath | Sequence[Any] | None = None,
    params: SamplingParams | None = None,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Measures how many of a drafter's tokens are accepted, and how accurate its confidence is.

    It measures as the DSpark paper does: every draft is verified, whatever the schedule of `llm`, and the rejection
    rule applies even with a seed.

    Args:
        llm: The model, with the drafter to measure.
        prompts: A prompt file, or a list of strings, conversations or token-id lists. The default is eight sample
            prompts.
        params: How to sample. The default is `llm.default_params`.
        chat_template_kwargs: Options for the chat template. Thinking is off unless these turn it on.

    Returns:
        The figures, and the rounds behind them.

    Example:
        >>> evaluation = dspark.evaluate(llm, params=dspark.SamplingParams(temperature=0, max_tokens=64))
        >>> print(evaluation.figures["accepted_length"])
    """
    pipeline = pipeline_of(llm)
    params = measuring_params(pipeline, params)
    encoded = encode_prompts(pipeline, prompts, chat_template_kwargs)
    return evaluate_on(pipeline.new_engine(WHOLE_BLOCK), encoded, params)


def evaluate_on(engine: Engine, prompts: Sequence[Sequence[int]], params: SamplingParams) -> Evaluation:
    """Does the work of `evaluate`, on prompts that are encoded already and under the engine's own schedule."""
    return evaluation_of(record(engine, Progress().counting(prompts, len(prompts), "prompt"), params))


def evaluation_of(recording: Recording) -> Evaluation:
    """Returns the figures and the rounds of prompts that have been decoded."""
    outcomes = Outcomes.of(whole_rounds(recording.rounds))
    # An answer's first token belongs to no round. A round that drafted nothing is not recorded, and emitted one token.
    emitted = [max(len(answer) - 1, 0) for answer in recording.answers]
    rounds = [
        tokens - sum(each.emitted - 1 for each in drafted)
        for tokens, drafted in zip(emitted, recording.rounds, strict=True)
    ]
    return Evaluation(
        figures=summarize(recording),
        confidence=outcomes.confidence,
        survival=outcomes.survival,
        accepted=outcomes.accepted,
        emitted_by_prompt=emitted,
        rounds_by_prompt=rounds,
        most_verified=max((each.verified for rounds in recording.rounds for each in rounds), default=0),
    )


def measuring_params(pipeline: Pipeline, given: SamplingParams | None) -> SamplingParams:
    """Returns the given params or the model's own, under the rejection rule unless they name another."""
    (params,) = for_each(given, 1, pipeline.default_params)
    return replace(params, rule="rejection") if params.rule == "auto" else params


def encode_prompts(pipeline: Pipeline, prompts: Any, template_options: Mapping[str, Any] | None) -> list[Any]:
    """Returns the token ids of the prompts that a measuring function was given. Thinking is off by default."""
    return pipeline.encode_all(
        listed(prompts, template_options), {"enable_thinking": False, **(template_options or {})}
    )
