"""`Planner`, in a serving stack whose drafter, target and clock are simulated."""

import numpy as np
import pytest
import torch
from toys import follows, table_drafter

import dspark
from dspark import Calibration, CostTable, Draft, Planner, SamplingBatch, SamplingParams, Verifier
from dspark.errors import InvalidArgument

K = 7
GREEDY, REJECTION = SamplingParams(temperature=0), SamplingParams(seed=0, rule="rejection")
# Rows are almost free up to 32, and then each costs 0.3 ms.
COST = CostTable(
    [1, 32, 1032],
    [1 / 0.010, 1 / 0.011, 1 / 0.311],
    seconds={"per_context_token": 2e-7, "draft": 0.002, "draft_per_request": 2e-5},
)
# Each row costs a fifth of a step.
DEAR = CostTable([1, 101], [1 / 0.010, 1 / 0.210], seconds={"draft": 0.001})


class Stack:
    """Each draft is accepted with one fixed chance, and rounds take the time of a table, give or take 5%."""

    def __init__(self, truth=COST, cost=None):
        self.truth, self.planner, self.random = truth, Planner(Calibration([1] * K), cost), np.random.default_rng(0)

    def run(self, rounds, requests, acceptance, confidence=None, slowdown=1, **load):
        """Returns each round's lengths, with None where it did not draft, and sets `speed` in tokens a second."""
        history, tokens, seconds = [], 0, 0
        claimed = None if confidence is None else np.full((requests, K), confidence)
        draft, terms = Draft(np.zeros((requests, K), int), confidence=claimed), self.truth.seconds
        for _ in range(rounds):
            drafts = self.planner.should_draft([200] * requests, **load)
            lengths = self.planner.plan(draft, GREEDY) if drafts else np.zeros(requests, int)
            accepted = np.minimum(lengths, (self.random.random((requests, K)) < acceptance).cumprod(1).sum(1))
            rows = requests + lengths.sum() + load.get("prompt_rows", 0)
            step = self.truth.step_seconds(rows, requests=requests, context=200)
            drafting = drafts * (terms["draft"] + requests * terms["draft_per_request"])
            noise = slowdown * self.random.uniform(0.95, 1.05)
            self.planner.observe(accepted, step_seconds=noise * step, draft_seconds=noise * drafting)
            history.append(lengths if drafts else None)
            tokens, seconds = tokens + requests + accepted.sum(), seconds + step + drafting
        self.speed = tokens / seconds
        return history

    def assert_knows_the_cost(self, requests, slowdown=1):
        for rows in (requests, 3 * requests, 6 * requests):
            learned, true = (
                table.step_seconds(rows, requests=requests, context=200) for table in (self.planner.cost, self.truth)
            )
            assert learned == pytest.approx(slowdown * true, rel=0.2), rows


def drafted(history):
    return [lengths for lengths in history if lengths is not None]


def test_it_warms_up_at_forced_lengths_and_then_has_a_cost():
    stack = Stack()
    first = stack.run(5, 2, 0.8, 0.8)
    assert stack.planner.cost is None
    lengths = [each if each is None else each.tolist() for each in first + stack.run(1, 2, 0.8, 0.8)]
    assert lengths == [[7, 7], None, [3, 3]] * 2
    stack.assert_knows_the_cost(2)


@pytest.mark.parametrize("requests", [1, 12, 300])
def test_it_learns_a_known_cost_though_the_first_rounds_stall(requests):
    stack = Stack()
    stack.run(3, requests, 0.8, 0.8, slowdown=100)
    stack.run(200, requests, 0.8, 0.8)
    stack.assert_knows_the_cost(requests)


def test_it_follows_a_change_of_speed():
    stack = Stack()
    stack.run(100, 4, 0.8, 0.8)
    stack.run(100, 4, 0.8, 0.8, slowdown=2)
    stack.assert_knows_the_cost(4, slowdown=2)


@pytest.mark.parametrize("loads", [(2, 20, 200), (200, 20, 2), (1, 100, 10), (4, 11, 4)])
def test_it_is_as_fast_as_with_the_true_cost_when_the_load_changes(loads):
    learning, told = Stack(), Stack(cost=COST)
    for requests in loads:
        for stack in (learning, told):
            stack.run(30, requests, 0.8, 0.8)
            stack.run(400, requests, 0.8, 0.8)
        assert learning.speed > 0.92 * told.speed, requests


def test_it_finds_a_bend_in_the_cost_that_lies_beyond_its_first_warm_up():
    bent = CostTable([1, 300, 600], [320, 320, 175], seconds={"draft": 5e-4})
    learning, told = Stack(bent), Stack(bent, bent)
    for stack in (learning, told):
        for rounds, requests in ((100, 30), (20, 80), (100, 80)):
            stack.run(rounds, requests, 0.75, 0.75)
    assert learning.speed > 0.92 * told.speed


def test_a_given_cost_is_kept_and_needs_no_times():
    stack = Stack(DEAR, cost=COST)
    assert len(drafted(stack.run(20, 2, 0.8, 0.8))) == 20 and stack.planner.cost == COST
    assert stack.planner.should_draft([5])
    stack.planner.plan(Draft([[0] * K]))
    stack.planner.observe([0])


@pytest.mark.parametrize("confidence", [0.8, None], ids=["a confidence head", "no confidence"])
def test_it_pauses_for_a_useless_drafter_and_resumes(confidence):
    stack = Stack()
    stack.run(200, 4, 0, confidence)
    rounds = drafted(stack.run(1000, 4, 0, confidence))
    probes = [lengths for lengths in rounds if sorted(lengths) == [0, 0, 0, K]]
    assert 0.75 * len(rounds) < len(probes) < 45
    assert {lengths.argmax() for lengths in probes} == {0, 1, 2, 3}
    assert stack.speed > 0.99 * 4 / COST.step_seconds(4, requests=4, context=200)
    stack.run(500, 4, 0.9, confidence)
    assert len(drafted(stack.run(50, 4, 0.9, confidence))) == 50


def test_it_learns_that_plain_steps_are_faster_though_it_had_no_reason_to_take_one():
    """Plain steps get cheaper, and steps with drafts do not, as when another program stops using the memory bus."""
    before, after = (CostTable([1, 8, 16, 64], [rate, rate, 80, 25], seconds={"draft": 5e-4}) for rate in (90, 200))
    stack = Stack(before)
    assert len(drafted(stack.run(100, 8, 0.5, 0.5))) > 85
    stack.truth = after
    stack.run(400, 8, 0.5, 0.5)
    assert len(drafted(stack.run(100, 8, 0.5, 0.5))) < 10


def test_a_probe_is_charged_for_the_whole_batch():
    cost = CostTable([1], [100], seconds={"draft_per_request": 1e-3})
    stack = Stack(cost, cost)
    stack.run(50, 20, 0)
    assert drafted(stack.run(2000, 20, 0)) and stack.speed > 0.99 * 20 * 100


def test_a_probe_goes_to_a_request_with_room():
    planner, plans = Planner(Calibration([1] * K), COST), []
    for _ in range(200):
        if planner.should_draft([9] * 3, prompts_waiting=True):
            plans.append(planner.plan(Draft(np.zeros((3, K), int)), limits=[0, 50, 2]).tolist())
        planner.observe([0] * 3)
    assert len(plans) > 3 and all(plan == [0, K, 0] for plan in plans)


def test_it_does_not_draft_or_warm_up_while_prompts_wait():
    stack = Stack()
    assert not drafted(stack.run(20, 4, 0.9, 0.9, prompt_rows=64, prompts_waiting=True))
    stack.run(20, 4, 0.9, 0.9)
    assert len(drafted(stack.run(100, 4, 0.9, 0.9, prompt_rows=64, prompts_waiting=True))) < 5


def test_it_corrects_an_overconfident_head():
    def mean_lengths(confidence):
        stack = Stack(DEAR, DEAR)
        return [np.mean(drafted(stack.run(rounds, 1, 0.6, confidence))) for rounds in (1, 200, 300)]

    (at_first, _, corrected), (_, _, honest) = mean_lengths(0.99), mean_lengths(0.6)
    assert at_first == K and corrected == pytest.approx(honest, abs=0.5) and honest < 3


# With this cost a full search verifies the first draft only if it is token 0, which makes the second one likely.
TRAP = CostTable([1, 2, 3], [1, 0.5, 0.45])


def trap_lengths(token, params):
    planner = Planner(Calibration([1, 1]), TRAP)
    while not planner.should_draft([1]):
        planner.observe()
    # That was a probe. Confident drafts that are accepted bring the planner out of its pause.
    for _ in range(30):
        planner.observe(planner.plan(Draft([[0, 0]], confidence=[[0.99, 0.99]]), SamplingParams(seed=1)))
        while not planner.should_draft([1]):
            planner.observe()
    return planner.plan(Draft([[token, 0]], confidence=[[0.95, 0.95 - 0.95 * token]]), params).tolist()


def test_it_searches_fully_only_where_the_rules_allow():
    assert [trap_lengths(token, GREEDY) for token in (0, 1)] == [[2], [0]]
    assert (trap_lengths(0, REJECTION)[0] > 0) == (trap_lengths(1, REJECTION)[0] > 0)


def follows_the_target(learns, planned_as):
    """The second confidence gives away the first draft, and the cost has a step that tempts a search to use that."""
    p, cost = np.array([0.9, 0.1]), CostTable([1, 2, 3], [1, 1 / 1.62, 1 / 1.63])
    logits, probs = np.log(np.tile(p, (3, 1))).astype("f"), np.full((1, 2, 2), [0.7, 0.3], "f")
    planner, verifier = Planner(Calibration([1, 1]), None if learns else cost), Verifier()
    emitted, verified = [], 0
    for tokens in (np.random.default_rng(0).random((3000, 1, 2)) > 0.7).astype(int):
        draft = Draft(tokens, probs, [[0.6, 0.01 if tokens[0, 0] else 0.99]])
        lengths = planner.plan(draft, planned_as) if planner.should_draft([10]) else [0]
        verdict = verifier.verify(draft, lengths, logits, REJECTION)
        # A planner that learns is told the outcome. The other is not, so that its confidences stay tempting.
        accepted = verdict.accepted if learns else [-1]
        planner.observe(accepted, step_seconds=cost.step_seconds(1 + lengths[0]), draft_seconds=0)
        emitted.append(verdict.tokens[0, 0])
        verified += lengths[0] > 0
    assert verified > 1000
    return follows(emitted, p)


def test_the_output_follows_the_target_under_rejection():
    assert follows_the_target(learns=True, planned_as=REJECTION)
    assert follows_the_target(learns=False, planned_as=REJECTION)
    assert not follows_the_target(learns=False, planned_as=GREEDY), "a full search should fail this test"


def test_it_plans_our_own_drafts_under_the_rule_that_they_were_drawn_with(tmp_path):
    drafter = dspark.Drafter.load(table_drafter(tmp_path, np.zeros(4), confidence=0.95))
    params = SamplingBatch(temperature=torch.tensor([0.0, 1.0]))
    draft = drafter.head.sample(torch.zeros(2, K, 8), torch.zeros(2, K, 4), [0, 0], params)
    planner = Planner(drafter.calibration, COST)
    assert planner.should_draft(torch.tensor([3, 4]))
    with pytest.raises(InvalidArgument, match="same params"):
        planner.plan(draft, GREEDY)
    assert torch.equal(planner.plan(draft, params, limits=[9, 2]), torch.tensor([K, 2]))


def test_empty_batches_failed_requests_and_cancelled_rounds():
    planner = Planner(Calibration([1]))
    for prompt_rows in (0, 50) * 4:
        assert not planner.should_draft([], prompt_rows=prompt_rows)
        planner.observe(step_seconds=0.1)
    assert planner.should_draft([1])
    planner.cancel()
    planner.cancel()
    for _ in range(12):
        if planner.should_draft([0]):
            planner.plan(Draft([[0]]))
        planner.observe([-1], step_seconds=0, draft_seconds=0)
    assert 0 < planner.cost.step_seconds(1) < 1e-6
    assert not planner.should_draft([])
    planner.observe([], step_seconds=0)


def test_mistakes_raise_and_change_nothing():
    draft = Draft(np.zeros((2, K), int), confidence=np.full((2, K), 0.7))
    times = {"step_seconds": 0.01, "draft_seconds": 0.001}
    careful, careless = Planner(Calibration([1] * K)), Planner(Calibration([1] * K))

    def refuses(message, method, *arguments, **options):
        with pytest.raises(InvalidArgument, match=message):
            getattr(careless, method)(*arguments, **options)

    for _ in range(12):
        refuses("should_draft.. before plan", "plan", draft)
        refuses("should_draft.. before observe", "observe", [0, 0], **times)
        refuses("context_lengths", "should_draft", [-1, 1])
        refuses("prompt_rows", "should_draft", [1, 1], prompt_rows=-1)
        drafts = careful.should_draft([5, 9])
        assert careless.should_draft([5, 9]) == drafts
        refuses("still open", "should_draft", [5, 9])
        if drafts:
            refuses("call plan", "observe", [0, 0], **times)
            refuses(r"shape \[1, 7\]", "plan", Draft([[0] * K]))
            refuses(r"shape \[2, 1\]", "plan", Draft([[0], [0]]))
            refuses("probabilities", "plan", Draft(draft.tokens, confidence=np.full((2, K), np.nan)))
            refuses("limits", "plan", draft, limits=[1])
            assert careless.plan(draft).tolist() == careful.plan(draft).tolist()
            refuses("planned already", "plan", draft)
            refuses("verdict.accepted", "observe", **times)
            refuses("pass draft_seconds", "observe", [0, 0], step_seconds=0.01)
        else:
            refuses("nothing to plan", "plan", draft)
        refuses("2 counts", "observe", [0], **times)
        refuses(r"accepted\[1\] is 8", "observe", [0, 8], **times)
        refuses(r"accepted\[1\] is -2", "observe", [0, -2], **times)
        refuses("pass step_seconds", "observe", [0, 0])
        for bad in (-1, np.nan, np.inf):
            refuses("step_seconds must", "observe", [0, 0], step_seconds=bad, draft_seconds=0)
            refuses("draft_seconds must", "observe", [0, 0], step_seconds=1, draft_seconds=bad)
        for planner in (careful, careless):
            planner.observe([0, 0], **times)
    assert careless.cost == careful.cost is not None
