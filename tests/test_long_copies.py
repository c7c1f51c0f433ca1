"""Copies beyond a drafter's block. `test_law.py` tests the distribution of their output."""

import numpy as np
import pytest
from generating import answers
from toys import FIXTURES, FLAT_COST, greedy, is_empty, table_drafter, table_model, toy_llm

import dspark
from dspark._generation.llm import pipeline_of
from dspark._measuring.evaluate import evaluate_on

CYCLE = 30 * np.roll(np.eye(8), 1, 1)
PROMPT = list(range(8)) * 9
KINDS = {"copy": lambda *_: "copy", "trained": table_drafter, "draft model": table_model}


def rounds(llm, max_tokens=200):
    (answer,) = llm.generate(PROMPT, greedy(max_tokens), trace=True)
    assert answer.token_ids == [index % 8 for index in range(max_tokens)] and is_empty(llm)
    return answer.trace.rounds


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("schedule", "longest"),
    [("auto", 32), ("threshold:0.5", 32), ("fixed:64", 32), ("fixed:12", 12), ("block", 7), ("fixed:7", 7)],
)
def test_how_far_each_schedule_follows_a_copy(tmp_path, kind, schedule, longest):
    traced = rounds(toy_llm(CYCLE, KINDS[kind](tmp_path, CYCLE), schedule))
    assert max(len(each.drafts) for each in traced) == max(each.accepted for each in traced) == longest
    assert all(len(each.survival) == max(len(each.drafts), 7) for each in traced)


def test_a_schedule_function_sees_the_block_alone():
    shapes = set()

    def everything(survival, _):
        shapes.add(survival.shape)
        return [survival.shape[1]]

    rounds(toy_llm(CYCLE, "copy", everything))
    assert shapes == {(1, 7)}


def test_copies_are_verified_only_while_their_rows_pay():
    cost = dspark.CostTable([1, 12, 13, 64], [100, 100, 10, 1])
    assert max(each.verified for each in rounds(toy_llm(CYCLE, "copy", "auto", cost=cost))) == 11


def test_a_draft_model_rests_while_a_copy_is_sure(tmp_path):
    traced = rounds(toy_llm(CYCLE, table_model(tmp_path, CYCLE), "auto"))
    assert all(np.isnan(each.confidence[0]) for each in traced if each.drafts)


def test_a_copy_ends_with_the_answer_and_within_the_context():
    llm = toy_llm(CYCLE, "copy", "auto", max_positions=len(PROMPT) + 20)
    assert [each.accepted for each in rounds(llm, 20)] == [18]
    assert pipeline_of(llm).model.target.furthest < len(PROMPT) + 20


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_rejected_copies_leave_no_trace_in_a_real_model(tiny_folder, runtime):
    prompts = [[5, 9, 3] * 20, list(range(30)) * 2, [7]]
    plain = dspark.LLM(tiny_folder, drafter=None)
    params = greedy(80, logit_bias={5: 9, 9: 9, 3: 9})
    for drafter in ("copy", FIXTURES / "qwen3-markov"):
        llm = dspark.LLM(tiny_folder, drafter=drafter, schedule="fixed:32", runtime=runtime, cost=FLAT_COST)
        assert answers(llm, prompts, 80) == answers(plain, prompts, 80)
        got = llm.generate(prompts, params, trace=True)
        assert [each.token_ids for each in got] == [each.token_ids for each in plain.generate(prompts, params)]
        if drafter == "copy":
            assert any(each.accepted + 8 < each.verified for answer in got for each in answer.trace.rounds)


def test_an_evaluation_describes_the_block_alone(tmp_path):
    llm = toy_llm(CYCLE, table_drafter(tmp_path, CYCLE), "auto")
    assert dspark.evaluate(llm, [PROMPT], greedy(201)).figures["accepted_length"] == 8
    under_auto = evaluate_on(llm.engine, [PROMPT, [0]], greedy(201))
    assert under_auto.figures["accepted_length"] > 15 and under_auto.accepted.max() == under_auto.survival.shape[1]
