"""`dspark.evaluate_table`: every drafter on every dataset, with the model loaded once."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from dspark._generation.llm import LLM, pipeline_of
from dspark._generation.params import SamplingParams
from dspark._generation.pipeline import Pipeline, Schedule
from dspark._measuring import names
from dspark._measuring.evaluate import Evaluation, encode_prompts, evaluation_of, measuring_params
from dspark._measuring.recording import DRAFTER_FAILED, WHOLE_BLOCK, record
from dspark._measuring.table import EvaluationTable
from dspark._support.checks import optional_integer
from dspark._support.files import StrPath
from dspark._support.progress import Progress
from dspark._support.terminal import say
from dspark._text.prompts import listed
from dspark.errors import Error, InvalidArgument

Encoded = Sequence[Sequence[int]]


def evaluate_table(
    llm: LLM,
    prompts: StrPath | Sequence[StrPath] | Mapping[str, Any],
    drafters: Any,
    params: SamplingParams | None = None,
    *,
    limit: int | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> EvaluationTable:
    """Measures several drafters on several datasets, each pair as `evaluate` would, to make the paper's table.

    All prompts are read, and all drafters loaded, before anything is measured. A pair that fails after that is listed
    in the table's `errors`, and the others go on.

    Args:
        llm: The model. Its own drafter, calibration and schedule are not used, so `drafter=None` will do.
        prompts: A list of prompt files. Or a dictionary that gives each dataset a name, and whose values are files,
            or lists of strings, conversations or token-id lists.
        drafters: A list of anything that `LLM` takes as its `drafter`, or a dictionary that gives each a name. They may
            have different numbers of drafts.
        params: How to sample. The default is `llm.default_params`. The paper's is temperature 1 with no filter.
        limit: How many prompts to take from the start of each dataset. The default is all.
        chat_template_kwargs: Options for the chat template. Thinking is off unless these turn it on.

    Returns:
        Each pair's `Evaluation` and accepted length, and each drafter's mean, with 95% intervals.

    Example:
        >>> params = dspark.SamplingParams(temperature=1, max_tokens=512)
        >>> table = dspark.evaluate_table(llm, ["math.jsonl", "chat.jsonl"], ["auto", "copy"], params)
        >>> print(table)
    """
    pipeline, limit = pipeline_of(llm), optional_integer("limit", limit, 1)
    params, datasets = measuring_params(pipeline, params), {}
    for name, given in _named_datasets(prompts).items():
        with _blaming(f"dataset {name}"):
            chosen = listed(given, chat_template_kwargs)[:limit]
            datasets[name] = encode_prompts(pipeline, chosen, chat_template_kwargs)
    loaded = load_drafters(pipeline, drafters, WHOLE_BLOCK)
    table = EvaluationTable(list(loaded), list(datasets), params)
    try:
        for drafter, dataset in fill(table, loaded, datasets):
            if error := table.errors.get((drafter, dataset)):
                say(f"{drafter} failed on {dataset}: {error}")
    except KeyboardInterrupt:
        if table.evaluations:
            say(str(table))
        raise
    return table


def load_drafters(pipeline: Pipeline, drafters: Any, schedule: Schedule) -> dict[str, Pipeline]:
    """Returns a pipeline on the same weights for each drafter, by name. It fails if any drafter does not fit."""
    is_named = isinstance(drafters, Mapping)
    given = list(drafters.values() if is_named else drafters if isinstance(drafters, list | tuple) else [drafters])
    if not given:
        raise InvalidArgument("drafters is empty; give at least one, such as 'auto'")
    chosen_names, loaded = _keys("drafters", drafters) if is_named else None, []
    for index, drafter in enumerate(given):
        with _blaming(f"drafter {chosen_names[index] if chosen_names else f'{index + 1} of {len(given)}'}"):
            loaded.append(pipeline.with_drafter(drafter, schedule))
        # This engine has shown that the drafter runs. Each pair gets one of its own.
        loaded[-1].engine.close()
    return dict(zip(chosen_names or names.of_drafters(given, [each.drafter for each in loaded]), loaded, strict=True))


def fill(
    table: EvaluationTable, drafters: Mapping[str, Pipeline], datasets: Mapping[str, Encoded]
) -> Iterator[tuple[str, str]]:
    """Measures each pair into the table, and yields its drafter and dataset as soon as it is done or has failed."""
    for pair in itertools.product(table.drafters, table.datasets):
        drafter, dataset = pair
        try:
            table.evaluations[pair] = _measure(drafters[drafter], datasets[dataset], table.params, " on ".join(pair))
        except Exception as error:
            table.errors[pair] = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        yield pair


def _measure(pipeline: Pipeline, prompts: Encoded, params: SamplingParams, label: str) -> Evaluation:
    """Measures one pair. Its engine is new, so that nothing learned or cached on one pair helps the next."""
    with closing(pipeline.new_engine(pipeline.settings.schedule, long_copies=False)) as engine:

        def has_failed() -> bool:
            return engine.usage()["drafter_failures"] > 0

        counted = Progress().counting(prompts, len(prompts), f"{label}: prompt")
        recording = record(engine, itertools.takewhile(lambda _: not has_failed(), counted), params)
        # The engine goes on without drafts when a drafter fails, which would pass for a low accepted length.
        if has_failed():
            raise Error(DRAFTER_FAILED)
    return evaluation_of(recording)


def _named_datasets(prompts: Any) -> dict[str, Any]:
    if isinstance(prompts, Mapping) and prompts:
        return dict(zip(_keys("prompts", prompts), prompts.values(), strict=True))
    files = list(prompts) if isinstance(prompts, list | tuple) else [prompts]
    advice = "a list of prompt files, or a dictionary of named datasets, such as {'chat': ['Hello', 'Why?']}"
    if not files or not all(isinstance(file, str | os.PathLike) for file in files):
        raise InvalidArgument(f"prompts must be {advice}; got {prompts!r:.100}")
    for file in files:
        if file != "-" and not os.path.exists(os.path.expanduser(file)):
            raise InvalidArgument(f"there is no file {os.fspath(file)!r:.200}; prompts must be {advice}")
    return dict(zip(names.of_files(files), files, strict=True))


def _keys(argument: str, named: Mapping[Any, Any]) -> list[str]:
    if not all(isinstance(name, str) for name in named):
        raise InvalidArgument(f"the keys of {argument} are names, and must be strings; got {list(named)!r:.100}")
    return list(named)


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    """Adds to an error which dataset or drafter it is about."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{culprit}: {error}") from error.__cause__
