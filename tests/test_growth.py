"""Work that must grow only in step with its size, at sizes where quadratic work would take many minutes."""

import numpy as np
from toys import chain, greedy, toy_llm

from dspark import _core

CYCLE = chain([0, 1, 2, 0], 3)


def test_copying_from_a_long_looping_text():
    llm = toy_llm(CYCLE, "copy", max_positions=1 << 20)
    (answer,) = llm.generate([0, 1, 2] * 100_000, greedy(60_000))
    assert answer.token_ids == [0, 1, 2] * 20_000 and answer.stats.accepted_length > 7.99


def test_the_copy_lookup_at_every_position_of_a_looping_text():
    token, length, distance, occurrences, votes = _core.copy_matches(np.arange(300_000) % 3)[-1]
    assert (token, length, distance, occurrences, votes) == (0, 12, 3, 99_996, 99_996)


def test_aborting_many_waiting_requests_from_the_last():
    engine, params = toy_llm(CYCLE).engine, greedy()
    ids = [engine.add([0], params) for _ in range(100_000)]
    for request_id in reversed(ids):
        engine.abort(request_id)
    assert [(delta.request_id, delta.finish_reason) for delta in engine.step()] == [(id_, "abort") for id_ in ids[::-1]]


def test_a_processor_on_a_long_text():
    lengths = []
    params = greedy(20_000, logits_processors=[lambda tokens, logits: lengths.append(len(tokens)) or logits])
    toy_llm(CYCLE, "copy", max_positions=1 << 20).generate([0, 1, 2] * 100_000, params)
    assert lengths == list(range(300_000, 320_000))
