"""Stops, limits and penalties fall on the same token with drafts as without."""

import numpy as np
import pytest
from toys import NEVER, chain, drafter_parts, greedy, save_drafter, softmax, table_drafter, tokenizer_of, toy_llm

import dspark
from dspark._generation.llm import pipeline_of

STOP = 15


def stream(llm, prompt, params):
    return list(pipeline_of(llm).start(prompt, params).deltas())


def perfect(folder, tokens, vocab=32, schedule="fixed:7", **options):
    table = chain(tokens, vocab)
    return toy_llm(table, table_drafter(folder, table), schedule, **options)


@pytest.mark.parametrize(("limit", "tokens", "reason"), [(5, [10, 11, STOP], "stop"), (2, [10, 11], "length")])
def test_an_accepted_block_is_cut_at_a_stop_or_the_limit(tmp_path, limit, tokens, reason):
    llm = perfect(tmp_path, [1, 2, 10, 11, STOP, 20, 21])
    (answer,) = llm.generate([1], greedy(1 + limit, stop_token_ids=[STOP]))
    assert (answer.token_ids, answer.finish_reason) == ([2, *tokens], reason)
    assert answer.stats.rounds == 1


@pytest.mark.parametrize("schedule", ["fixed:7", "fixed:1", "fixed:0"])
def test_a_stop_string_is_never_streamed_in_part(tmp_path, schedule):
    pieces = ["<", "", "a", "EN", "D", "x"]
    llm = perfect(tmp_path, [0, 1, 2, 3, 4, 5], 6, schedule, tokenizer=tokenizer_of(pieces))
    deltas = stream(llm, [0], greedy(stop="END", logprobs=0))
    assert [delta.text for delta in deltas if delta.text] == ["a"]
    assert [token for delta in deltas for token in delta.token_ids] == [1, 2, 3, 4]
    assert [token for delta in deltas for entry in delta.logprobs for token in entry] == [1, 2, 3, 4]
    assert deltas[-1].finish_reason == "stop"


def test_text_held_for_a_stop_string_is_released(tmp_path):
    llm = perfect(tmp_path, [0, 1, 2, 3], 4, "fixed:0", tokenizer=tokenizer_of(["<", "EN", "x", "E"]))
    assert [delta.text for delta in stream(llm, [0], greedy(3, stop="END"))] == ["", "ENx", "E"]


@pytest.mark.parametrize(
    ("stops", "text"), [(["de", "bcd"], "a"), (["bcde", "cd"], "ab"), (["de", "bcde"], "abc"), (["bcde", "de"], "a")]
)
def test_the_first_stop_string_to_end_wins_and_then_the_first_listed(tmp_path, stops, text):
    llm = perfect(tmp_path, [0, 1, 2], 3, tokenizer=tokenizer_of(["<", "ab", "cde"]))
    assert llm.generate([0], greedy(stop=stops))[0].text == text


def test_a_round_counts_only_what_it_emits(tmp_path):
    llm = perfect(tmp_path, [1, 2, 10, 11, STOP, 20, 21], schedule="fixed:5")
    stats = llm.generate([1], greedy(stop_token_ids=[STOP]))[0].stats
    assert (stats.rounds, stats.verified, stats.accepted, stats.accepted_length) == (1, 5, 3, 3)


@pytest.mark.parametrize("length", range(9, 16))
@pytest.mark.parametrize("copy", [False, True])
def test_no_position_passes_the_context_limit(tmp_path, length, copy):
    table = chain([0, 1, 2, 0], 3)
    llm = toy_llm(table, "copy" if copy else table_drafter(tmp_path, table), max_context=16)
    prompt = [index % 3 for index in range(length)]
    pipeline_of(llm).model.target.furthest = 0
    (answer,) = llm.generate(prompt, greedy(100))
    assert (answer.token_ids, answer.finish_reason) == ([index % 3 for index in range(length, 16)], "length")
    assert pipeline_of(llm).model.target.furthest <= 15


def test_a_request_outlives_the_drafters_positions(tmp_path):
    table = chain([0, 1, 2, 0], 3)
    llm = toy_llm(table, table_drafter(tmp_path, table, max_position_embeddings=20))
    (answer,) = llm.generate([0], greedy(100))
    assert answer.token_ids == [index % 3 for index in range(1, 101)]
    assert 0 < answer.stats.accepted < 20


@pytest.mark.parametrize("schedule", ["fixed:0", "fixed:1", "fixed:2", "fixed:7"])
def test_a_character_split_over_tokens_is_streamed_whole(tmp_path, schedule):
    pieces = ["<", "a", *(f"<0x{byte:02X}>" for byte in "😀".encode()), "b"]
    llm = perfect(tmp_path, list(range(7)), 7, schedule, tokenizer=tokenizer_of(pieces))
    texts = [delta.text for delta in stream(llm, [0], greedy(6))]
    assert "".join(texts) == llm.generate([0], greedy(6))[0].text == "a😀b"


@pytest.mark.parametrize("drafts", range(8))
@pytest.mark.parametrize("is_perfect", [True, False])
def test_penalties_count_the_drafts_before_each_row(tmp_path, drafts, is_perfect):
    expected = [0, 0, 1, 0, 1, 2]
    # The copy drafter is perfect here, because the prompt holds the answer.
    llm = toy_llm(
        [3, 1.5, 0.2], "copy" if is_perfect else table_drafter(tmp_path, [0, NEVER, NEVER]), f"fixed:{drafts}"
    )
    (answer,) = llm.generate([2, *expected], greedy(6, frequency_penalty=1))
    assert answer.token_ids == expected
    assert not is_perfect or answer.stats.accepted == answer.stats.verified >= min(drafts, 2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 2}, [0, 1, 0, 0]),
        ({"repetition_penalty": 4}, [0, 0, 0, 0]),  # 1 is in the prompt, so it is penalised too
        ({"repetition_penalty": 20}, [0, 2, 0, 0]),
        ({"logit_bias": {2: 5}}, [2, 2, 2, 2]),
        ({"logit_bias": {0: -np.inf}}, [1, 1, 1, 1]),
        ({"stop_token_ids": [0], "min_tokens": 2}, [1, 1, 0]),
    ],
)
@pytest.mark.parametrize("drafter", [None, "copy"])
def test_options_that_change_the_logits(drafter, options, expected):
    assert toy_llm([3, 1.5, 0.2], drafter).generate([1, 1], greedy(4, **options))[0].token_ids == expected


def test_logprobs_are_the_targets_own(tmp_path):
    logits = np.array([3, 1.5, 0.2, 1.0])
    llm = toy_llm(logits, table_drafter(tmp_path, [0, 0, 0, 5]))
    params = dspark.SamplingParams(max_tokens=40, temperature=3, seed=0, logprobs=2, logit_bias={3: 2})
    (answer,) = llm.generate([0], params)
    for token, entry in zip(answer.token_ids, answer.logprobs, strict=True):
        assert entry == pytest.approx({each: np.log(softmax(logits))[each] for each in (token, 0, 1)}, abs=1e-6)
    assert answer.stats.accepted > 0


@pytest.mark.parametrize("schedule", ["fixed:0", "fixed:7"])
def test_a_processor_sees_each_emitted_token_once_and_in_order(tmp_path, schedule):
    seen = []

    def processor(tokens, logits):
        seen.append(tokens)
        return logits

    # The drafter goes wrong after 3, and would go on past the stop.
    llm = toy_llm(
        chain([1, 2, 3, 4, 5, 6, 7], 9), table_drafter(tmp_path, chain([1, 2, 3, 8, 4, 5, 6, 7], 9)), schedule
    )
    (answer,) = llm.generate([1], greedy(stop_token_ids=[6], logits_processors=[processor]))
    assert answer.token_ids == [2, 3, 4, 5, 6]
    assert seen == [list(range(1, end)) for end in range(2, 7)]


@pytest.mark.parametrize("bad", [np.nan, -np.inf, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_an_unusable_row_fails_only_its_request_and_only_if_reached(tmp_path, bad, temperature):
    table = chain([0, 1, 2, 3, 4], 8)
    drafter = table_drafter(tmp_path, np.r_[table[:6], table[3:4], table[2:3]])
    table[3] = bad
    # After 7 the drafter proposes 3, which is rejected, so the row after it is never judged.
    params = dspark.SamplingParams(max_tokens=9, temperature=temperature)
    failed, unharmed = toy_llm(table, drafter).generate([[0], [7]], params)
    assert (failed.finish_reason, failed.token_ids) == ("error", [1, 2, 3])
    assert "position 4" in failed.error
    assert (unharmed.finish_reason, unharmed.token_ids) == ("length", [7] * 9)
    assert unharmed.stats.verified > 0


@pytest.mark.parametrize("sample_from_anchor", [True, False])
def test_a_crowd_gets_the_same_drafts_from_a_block_that_is_cut_short(tmp_path, sample_from_anchor):
    """A traced request always gets its whole block."""
    config, tensors = drafter_parts(6, copy=sample_from_anchor)
    drafter = save_drafter(tmp_path, config | {"sample_from_anchor": sample_from_anchor}, tensors)
    llm, params = (
        toy_llm(np.zeros(6), drafter, "fixed:2"),
        [dspark.SamplingParams(max_tokens=90, seed=s) for s in range(6)],
    )
    cut, whole = ([each.stats for each in llm.generate([[1, 2]] * 6, params, trace=trace)] for trace in (False, True))
    assert [each.accepted for each in cut] == [each.accepted for each in whole]
    assert all(each.accepted > 10 for each in cut)
    assert sum(each.drafted for each in cut) < 0.5 * sum(each.drafted for each in whole)
