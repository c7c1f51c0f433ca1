"""A logits processor never lets one request's state reach another's text."""

import functools
import itertools

import numpy as np
import pytest
import torch
from toys import greedy, toy_llm

FLAT = np.zeros(20)
calls = []


def only(token, logits):
    logits[:] = -np.inf
    logits[token] = 0
    return logits


class Counting:
    def __init__(self):
        self.count = 0

    def __call__(self, _, logits):
        self.count += 1
        return only(self.count, logits)

    step = __call__


class Cloned(Counting):
    def clone(self):
        return Cloned()


def drawing_from(tokens):
    return lambda _, logits: only(next(tokens), logits)


def counting_in(counter):
    def processor(_, logits):
        counter[-1] += 1
        return only(int(counter[-1]), logits)

    return processor


def in_a_class_attribute():
    class Processor:
        count = 0

        def __call__(self, _, logits):
            type(self).count += 1
            return only(self.count, logits)

    return Processor()


def rebinding():
    count = 0

    def processor(_, logits):
        nonlocal count
        count += 1
        return only(count, logits)

    return processor


def with_a_global():
    calls.clear()
    return lambda _, logits: calls.append(0) or only(len(calls), logits)


STATEFUL = {
    "an object": Counting,
    "a method": lambda: Counting().step,
    "a partial": lambda: functools.partial(Counting.step, Counting()),
    "a class attribute": in_a_class_attribute,
    "a closure": rebinding,
    "a global": with_a_global,
    "an iterator": lambda: drawing_from(iter(range(1, 20))),
    "a count": lambda: drawing_from(itertools.count(1)),
    "a generator": lambda: drawing_from(token for token in range(1, 20)),
    "a list": lambda: counting_in([0] * 49_000),
    "an array": lambda: counting_in(np.zeros(49_000)),
    "a tensor": lambda: counting_in(torch.zeros(1)),
}


@pytest.mark.parametrize("max_batch", [1, 2])
@pytest.mark.parametrize("make", STATEFUL.values(), ids=STATEFUL)
def test_one_stateful_processor_for_several_prompts_is_refused_with_the_fix(make, max_batch):
    llm = toy_llm(FLAT, max_batch=max_batch)
    assert llm.generate([0], greedy(4, logits_processors=[make()]))[0].token_ids == [1, 2, 3, 4]
    params = greedy(4, logits_processors=[make()])
    with pytest.raises(ValueError, match="give each prompt its own SamplingParams") as kept_as_in_a_notebook:
        llm.generate([[0], [0]], params)
    assert llm.engine.usage()["running"] == llm.engine.usage()["waiting"] == 0
    assert llm.generate([0], params)[0].finish_reason == "length", kept_as_in_a_notebook


def test_it_is_refused_in_separate_params_and_in_separate_requests_too():
    llm, shared = toy_llm(FLAT), Counting()
    with pytest.raises(ValueError, match="keeps state"):
        llm.generate([[0], [0]], [greedy(4, logits_processors=[shared.step]) for _ in range(2)])
    params = greedy(4, logits_processors=[Counting()])
    llm.engine.add([0], params), llm.engine.add([0], params)
    assert ["keeps state" in delta.error for delta in llm.engine.step()] == [True, True]


def test_each_request_has_its_own_state_with_clone_or_with_its_own_processor():
    own = [greedy(4, logits_processors=[Counting()]) for _ in range(2)]
    for params in (own, greedy(4, logits_processors=[Cloned()])):
        assert [answer.token_ids for answer in toy_llm(FLAT).generate([[0], [0]], params)] == [[1, 2, 3, 4]] * 2


def test_processors_without_state_and_those_that_only_watch_may_be_shared():
    mask, layer, seen = functools.cache(lambda length: np.eye(20, dtype="f")[3 + length]), torch.nn.Linear(20, 20), []
    processors = [
        lambda _, logits: 0 * layer(torch.from_numpy(logits)).detach(),
        lambda tokens, logits: logits + mask(len(tokens)),
        lambda tokens, logits: seen.append(len(tokens)) or logits.copy(),
    ]
    answers = toy_llm(FLAT).generate([[0], [0, 0]], greedy(2, logits_processors=processors))
    assert ([answer.token_ids for answer in answers], seen) == ([[4, 5], [5, 6]], [1, 2, 2, 3])


def test_a_processor_may_serve_one_call_after_another():
    llm, params = toy_llm(FLAT), greedy(2, logits_processors=[Counting()])
    assert [llm.generate([0], params)[0].token_ids for _ in range(2)] == [[1, 2], [3, 4]]


def test_the_tokens_are_not_copied_for_each_call_unless_they_are_kept_or_changed():
    lists, kept, seen = set(), [], []

    def vandal(tokens, logits):
        seen.append(list(tokens))
        tokens[0] = 9
        return logits

    processors = [
        lambda tokens, row: lists.add(id(tokens)) or row,
        lambda tokens, row: kept.append(tokens) or row,
        vandal,
    ]
    toy_llm(FLAT).generate([5], greedy(50, logits_processors=processors))
    assert len(lists) == 1
    assert kept == seen == [[5] + [0] * count for count in range(50)]
