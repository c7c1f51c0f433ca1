"""The trials for a model whose state is more than keys and values. They find out whether it can be rolled back.

A cache's `is_croppable` cannot tell: RecurrentGemma's says yes, and its recurrent state is not in the cache at all.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils

from dspark._torch.findings import Findings, Footprint, agree, logits_of_passes, trial_tokens
from dspark._torch.replay import PassRule
from dspark._torch.runner import Pass, Runner
from dspark._torch.states import Attribute, ForwardOnlyState, NewState, RecordedState
from dspark._torch.text import CachedText
from dspark.errors import Unsupported

_PROMPT = 6
_LENGTH = 10
_PASSES_OF_GENERATE = [_PROMPT] + [1] * (_LENGTH - _PROMPT)
_USUAL_ROWS = 8
"""An anchor and a usual block of drafts. Memory is set aside for the states that are recorded for so many rows."""


def examine(runner: Runner, rule: PassRule | None) -> Findings:
    """`rule` is what the model's rotary embedding asks of its passes."""
    if runner.virtual_tokens and runner.virtual_tokens.fill_a_cache:
        raise Unsupported(
            f"this adapter's prefix holds only keys and values, and a {runner.config.model_type} model has other "
            "state too; use PEFT's own generate"
        )
    tokens = trial_tokens(runner, _LENGTH)
    attributes = _state_in_modules(runner, tokens)
    forward_only = functools.partial(ForwardOnlyState, attributes=attributes)
    expected = logits_of_passes(CachedText(runner, forward_only), tokens, _PASSES_OF_GENERATE)
    if runner.makes_own_cache:
        whole = logits_of_passes(CachedText(runner, forward_only), tokens, [_LENGTH])
        if not agree(runner, whole, expected):
            raise ValueError("the cache that it returns does not carry the text from one pass to the next")
    footprint = _measure(runner, forward_only)

    def plain_only(reason: str) -> Findings:
        return Findings(new_state=forward_only, no_drafts_reason=reason, footprint=footprint)

    if reason := _obstacle(runner, attributes, rule):
        return plain_only(reason)
    try:
        recorded = _find_rollback(runner, tokens, expected)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        return plain_only(f"transformers cannot roll its state back (a trial raised {type(error).__name__}: {error})")
    if recorded is None:
        return plain_only("in a trial, its results changed when transformers rolled its state back")
    return Findings(
        ignores_padding=_ignores_padding(runner, tokens, expected),
        rule=PassRule(free_length=0, token_by_token=False, whole_prompt=True) if _scan_clamps(runner) else rule,
        new_state=recorded,
        footprint=Footprint(footprint.token_bytes, footprint.request_bytes * (1 + _USUAL_ROWS)),
    )


def _obstacle(runner: Runner, attributes: list[Attribute], rule: PassRule | None) -> str | None:
    """Returns a reason not to try a rollback at all."""
    if runner.makes_own_cache:
        return "it keeps its state in a cache of its own, which transformers cannot roll back"
    if attributes:
        return "it keeps recurrent state outside its cache, where transformers cannot roll it back"
    for layer in DynamicCache(config=runner.config).layers:
        # Such a layer may treat the first pass as the prompt, which would show only beyond a short trial.
        if type(layer).__module__ != cache_utils.__name__:
            return f"its cache has layers of a kind that dspark does not know, {type(layer).__name__}"
    if rule and (rule.token_by_token or _scan_clamps(runner)):
        return "its scaled RoPE needs the passes of `generate`, and its state can be rolled back by only one pass"
    return None


def _state_in_modules(runner: Runner, tokens: list[int]) -> list[Attribute]:
    """Returns the attributes of the model's modules that a step replaces with a tensor, if they are a text's state."""

    def attributes() -> dict[Attribute, Any]:
        modules = runner.inner.named_modules()
        return {Attribute(path, name): value for path, module in modules for name, value in vars(module).items()}

    def step(text: CachedText) -> Tensor:
        return text.run(_PROMPT, [tokens[_PROMPT]], 1, []).logits

    def prompted(prompt: list[int]) -> CachedText:
        text = CachedText(runner, ForwardOnlyState)
        text.run(0, prompt[:_PROMPT], 1, [])
        return text

    original, text = attributes(), prompted(tokens)
    before, alone = attributes(), step(text)
    changed = [key for key, value in attributes().items() if isinstance(value, Tensor) and value is not before.get(key)]
    if not changed:
        return []
    # A hook may store tensors on a module too. Only state lets one text disturb another, however slightly.
    text = prompted(tokens)
    prompted(tokens[::-1])
    if torch.equal(step(text), alone):
        return []
    for key in changed:
        setattr(runner.inner.get_submodule(key.module_name), key.name, original.get(key))
    return changed


def _find_rollback(runner: Runner, tokens: list[int], expected: Tensor) -> NewState | None:
    """Returns the fastest way to record the state under which rejected drafts leave no trace, if there is one."""
    may_scan = not _scan_clamps(runner) and _scan_reads_state(runner, tokens)
    if _scan_clamps(runner):  # The trial's first pass is one token, so that is the prompt to compare with.
        expected = logits_of_passes(CachedText(runner, ForwardOnlyState), tokens, [1] * _LENGTH)
    for is_stepwise in (False, True) if may_scan else (True,):
        recorded = functools.partial(RecordedState, is_stepwise=is_stepwise)
        found = _logits_with_rejections(CachedText(runner, recorded), tokens, undoes_a_round=not is_stepwise)
        if agree(runner, found, expected[4:]):
            return recorded
    return None


def _scan_clamps(runner: Runner) -> bool:
    """Says whether the model limits its time steps, as Zamba2 does.

    transformers applies that limit in a scan over many rows and not in a single step. So a prompt must be scanned and
    an answer stepped through, as in `generate`. A short trial may never reach the limit.
    """
    limits = (vars(module).get("time_step_limit") for module in runner.inner.modules())
    return any(limit and tuple(limit) != (0, math.inf) for limit in limits)


def _scan_reads_state(runner: Runner, tokens: list[int]) -> bool:
    """Says whether a pass of several rows starts from the recurrent state, if the model has one.

    The state is changed grossly, since at 16 bits the effect of losing it could pass for rounding.
    """
    results = []
    for change in (0, 100):
        text = CachedText(runner, RecordedState)
        text.run(0, tokens[:_PROMPT], 0, [])
        by_layer = (getattr(layer, "recurrent_states", {}) for layer in text.state.cache.layers)
        states = [state for each in by_layer for state in each.values() if state is not None]
        if not states:
            return True
        for state in states:
            state += change
        results.append(text.run(_PROMPT, tokens[_PROMPT:], 1, []).logits)
    return not agree(runner, results[1], results[0])


def _logits_with_rejections(text: CachedText, tokens: list[int], *, undoes_a_round: bool) -> Tensor:
    """Runs a prompt of five tokens in two chunks, and then rounds. Returns the logits from its last token on."""
    wrong = tokens[:3]
    text.run(0, tokens[:1], 0, [])
    all_rejected = text.run(1, tokens[1:5] + wrong, 4, []).logits[:1]
    if undoes_a_round:  # The engine does that when another request's pass has failed.
        text.run(5, wrong, 3, [])
    one_accepted = text.run(5, tokens[5:7] + wrong, 5, []).logits[:2]
    all_accepted = text.run(7, tokens[7:9], 2, []).logits
    return torch.cat([all_rejected, one_accepted, all_accepted, text.run(9, tokens[9:], 1, []).logits])


def _ignores_padding(runner: Runner, tokens: list[int], expected: Tensor) -> bool:
    # Inkling scales its queries by the length of the cache, padding included, but only far into a text.
    if runner.virtual_tokens or getattr(runner.config, "log_scaling_n_floor", None):
        return False
    padding = 3
    rows = Pass(
        tokens=tokens[-padding:] + tokens,
        positions=[0] * padding + list(range(_LENGTH)),
        wanted=range(padding, padding + _LENGTH),
        padding=padding,
    )
    return agree(runner, runner.run(rows, DynamicCache(config=runner.config)).logits, expected)


def _measure(runner: Runner, new_state: NewState) -> Footprint:
    """Compares the state's size at two lengths."""
    sizes = []
    for length in (_LENGTH, 2 * _LENGTH):
        text = CachedText(runner, new_state)
        text.run(0, trial_tokens(runner, length), 1, [])
        assert isinstance(text.state, ForwardOnlyState)
        sizes.append(sum(tensor.nbytes for tensor in _tensors([text.state.cache, text.state.attributes], set())))
    growth = max(0, sizes[1] - sizes[0])
    return Footprint(token_bytes=-(-growth // _LENGTH), request_bytes=max(0, sizes[0] - growth))


def _tensors(holder: Any, seen: set[int]) -> Iterator[Tensor]:
    """Yields each tensor that can be reached from an object, once."""
    if id(holder) in seen or isinstance(holder, type | torch.nn.Module):
        return
    seen.add(id(holder))
    if isinstance(holder, Tensor):
        yield holder
    elif isinstance(holder, list | tuple):
        for each in holder:
            yield from _tensors(each, seen)
    else:
        for each in (holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})).values():
            yield from _tensors(each, seen)
