"""`Verifier` on drafts made elsewhere."""

import numpy as np
import pytest
import torch
from toys import follows, softmax, table_drafter

import dspark
from dspark import Draft, SamplingParams, Verifier

N = 20_000
REJECTION = {"seed": 0, "rule": "rejection"}


def logs(p, rows):
    with np.errstate(divide="ignore"):
        return np.log(np.tile(np.float32(p), (rows, 1)))


def first_tokens(p, q, params=None, drawn_from=None):
    tokens = np.random.default_rng(0).choice(len(q), (N, 1), p=drawn_from or q)
    draft = Draft(tokens, np.tile(np.float32(q), (N, 1, 1)))
    return Verifier().verify(draft, [1] * N, logs(p, 2 * N), params or SamplingParams(**REJECTION)).tokens[:, 0]


def drafted(folder, logits, params, count=N):
    """Drafts from our own head, whose base logits are `logits`."""
    head = dspark.Drafter.load(table_drafter(folder, np.zeros(len(logits)), block=1)).head
    return head.sample(
        torch.zeros(count, 1, 8), logits.expand(count, 1, -1), [0] * count, params, positions=range(count)
    )


def test_the_residual_gets_noise_of_its_own(tmp_path):
    p, q, params = [0.1, 0.6, 0.3], [0.6, 0.39, 0.01], SamplingParams(**REJECTION)
    assert follows(first_tokens(p, q), np.array(p))
    verdict = Verifier().verify(drafted(tmp_path, torch.tensor(q).log(), params), [1] * N, logs(p, 2 * N), params)
    assert follows(verdict.tokens[:, 0], np.array(p))
    assert verdict.accepted.mean() == pytest.approx(0.5, abs=0.012)


def test_the_law_holds_with_a_new_verifier_for_each_round():
    p, params = [0.7, 0.3], SamplingParams(**REJECTION)
    drafts = [
        Draft([[token]], np.full((1, 1, 2), 0.5, "f")) for token in np.random.default_rng(0).integers(2, size=3000)
    ]
    assert follows([Verifier().verify(draft, [1], logs(p, 2), params).tokens[0, 0] for draft in drafts], np.array(p))


@pytest.mark.parametrize("whole", [False, True], ids=["the head", "the whole drafter"])
def test_drafts_follow_q_with_a_new_drafter_for_each_round(tmp_path, whole):
    q, params = np.array([0.7, 0.3]), SamplingParams(**REJECTION)
    folder = table_drafter(tmp_path, np.log(q), block=1)

    def first_draft():
        drafter = dspark.Drafter.load(folder, max_requests=1)
        if not whole:
            return drafter.head.sample(np.zeros((1, 1, 8), "f"), np.zeros((1, 1, 2), "f"), [0], params).tokens[0, 0]
        drafter.extend([0], np.ones((1, 16), "f"), [1])
        return drafter.propose([0], [0], params).tokens[0, 0]

    assert follows([first_draft() for _ in range(300)], q)


@pytest.mark.parametrize("rule", ["rejection", "coupled"])
def test_bf16_logits_are_drawn_and_judged_in_one_precision(tmp_path, rule):
    logits, params = (
        torch.tensor([20, 19.875], dtype=torch.bfloat16),
        SamplingParams(temperature=0.7, seed=0, rule=rule),
    )
    count = 50_000
    verdict = Verifier().verify(
        drafted(tmp_path, logits, params, count), [1] * count, logits.expand(2 * count, 2), params
    )
    assert follows(verdict.tokens[:, 0].numpy(), np.array([0.5445, 0.4555]))
    assert verdict.accepted.all()


def test_a_filtered_draft_is_judged_by_the_filtered_q(tmp_path):
    p, q, params = [0.5, 0.5, 0, 0], [0.4, 0.3, 0.2, 0.1], SamplingParams(top_k=2, **REJECTION)
    draft = drafted(tmp_path, torch.tensor(q).log(), params)
    assert draft.logits[0, 0].softmax(-1).tolist() == pytest.approx([4 / 7, 3 / 7, 0, 0])
    assert follows(Verifier().verify(draft, [1] * N, logs(p, 2 * N), params).tokens[:, 0], np.array(p))
    assert not follows(first_tokens(p, q, params, drawn_from=[4 / 7, 3 / 7, 0, 0]), np.array(p))


def test_a_draft_that_could_not_be_drawn_shows_as_a_certain_one(tmp_path):
    draft = drafted(tmp_path, torch.full((3,), torch.nan), SamplingParams(), 1)
    assert (draft.tokens.tolist(), draft.logits.softmax(-1).tolist()) == ([[0]], [[[1, 0, 0]]])


def test_each_request_has_its_own_filter_and_length():
    p, pairs = [0.6, 0.3, 0.1], 5000
    draft = Draft(np.random.default_rng(0).integers(3, size=(2 * pairs, 3)), np.full((2 * pairs, 3, 3), 1 / 3, "f"))
    params = [SamplingParams(top_p=0.5, **REJECTION), SamplingParams(**REJECTION)] * pairs
    tokens = Verifier().verify(draft, [1, 3] * pairs, logs(p, 6 * pairs), params).tokens
    assert set(tokens[0::2, :2].ravel()) == {0, -1}
    assert follows(tokens[1::2][tokens[1::2] >= 0], np.array(p))


def test_a_draft_without_probabilities_counts_as_certain():
    p = [0.25, 0.75]
    verdict = Verifier().verify(Draft(np.zeros((N, 1), int)), [1] * N, logs(p, 2 * N), SamplingParams(**REJECTION))
    assert follows(verdict.tokens[:, 0], np.array(p))
    assert (verdict.accepted == (verdict.tokens[:, 0] == 0)).all()


@pytest.mark.parametrize("q", [[np.nan] * 3, [0, 0, 0]])
def test_a_row_that_is_no_distribution_leaves_the_law_alone(q):
    assert follows(first_tokens([0.2, 0.5, 0.3], q, drawn_from=[1, 0, 0]), np.array([0.2, 0.5, 0.3]))


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_an_unusable_target_row_marks_its_request(bad):
    logits = logs([0, 1], 6)
    logits[[1, 3]] = bad
    verdict = Verifier().verify(Draft([[1], [0], [1]]), [1, 1, 1], logits)
    assert verdict.accepted.tolist() == [-1, 0, 1]
    assert verdict.tokens.tolist() == [[-1, -1], [1, -1], [1, 1]]


@pytest.mark.parametrize("rule", ["rejection", "coupled"])
def test_extreme_options(rule):
    logits = np.random.default_rng(0).normal(size=(1, 700)).astype("f")

    def draw(**options):
        params = SamplingParams(seed=0, rule=rule, **options)
        rows = np.broadcast_to(logits, (N, 700))
        dspark._core.restart_noise()
        return Verifier().verify(Draft(np.zeros((N, 0), int)), [0] * N, rows, params, positions=range(N)).tokens[:, 0]

    assert set(draw(temperature=1e-8)) == set(draw(top_p=1e-9)) == set(draw(min_p=1)) == {logits.argmax()}
    assert (draw(top_k=10**12) == draw()).all()
    assert follows(draw(), softmax(logits.astype(float)))


def test_ragged_lengths_and_spare_rows():
    tokens = np.arange(28).reshape(4, 7)
    wanted = [30, *range(7, 14), 31, 14, 29, 16, 0, 28, 0, 0]
    verdict = Verifier().verify(
        Draft(tokens), [0, 7, 3, 0], np.eye(32, dtype="f")[wanted], SamplingParams(temperature=0)
    )
    assert verdict.accepted.tolist() == [0, 7, 1, 0]
    assert [row[row >= 0].tolist() for row in verdict.tokens] == [[30], [*range(7, 14), 31], [14, 29], [28]]


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.1},
        {"presence_penalty": 1},
        {"frequency_penalty": 1},
        {"min_tokens": 1},
        {"logit_bias": {0: 1}},
        {"logits_processors": [print]},
    ],
)
def test_options_that_need_history_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Verifier().verify(Draft([[0]]), [1], logs([0.5, 0.5], 2), SamplingParams(**options))


def test_what_would_bias_the_output_is_refused(tmp_path):
    logits = logs([0.5, 0.5], 2)
    with pytest.raises(ValueError, match="positions="):
        Verifier().verify(Draft([[0]]), [1], logits, SamplingParams(seed=1))
    with pytest.raises(ValueError, match="not logits"):
        Draft([[0]], logits[None, :1])
    draft = drafted(tmp_path, torch.zeros(2), SamplingParams(seed=1), 1)
    with pytest.raises(ValueError, match="same params"):
        Verifier().verify(draft, [1], logits, SamplingParams())
    draft.tokens[0, 0] = 1 - draft.tokens[0, 0]
    with pytest.raises(ValueError, match="changed after"):
        Verifier().verify(draft, [1], logits, SamplingParams(seed=1))
