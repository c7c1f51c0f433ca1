"""A smaller model as the drafter."""

import shutil

import numpy as np
import pytest
import tokenizers
from generating import answers, custom_generated, generated
from gguf_models import WIDE, Type, write
from toys import (
    FLAT_COST,
    edit_json,
    greedy,
    is_empty,
    table_drafter,
    table_model,
    tokenizer_of,
    toy_llm,
    with_guesser,
)

import dspark
from dspark import SamplingParams
from dspark._generation.llm import pipeline_of
from dspark._generation.results import total
from dspark.errors import InvalidArgument, Unsupported

PROMPTS = [list(range(20, 120)), list(range(20, 90)), [7], [5, 9, 5, 9]]


def drafts_itself(folder, schedule="block", **options):
    """A model that is its own draft model has every draft accepted, unless the draft model's cache is wrong."""
    return dspark.LLM(folder, drafter=folder, schedule=schedule, **{"cost": FLAT_COST} | options)


@pytest.mark.parametrize("options", [{}, {"prefix_cache": False}, {"max_batch": 2}, {"kv_cache_bytes": 800_000}])
@pytest.mark.parametrize(
    "params", [greedy(70), SamplingParams(max_tokens=70, seed=3, top_k=20)], ids=["greedy", "seed"]
)
def test_its_cache_is_right_in_batches_over_shared_pages_and_after_preemption(narrow_folder, params, options):
    llm, plain = drafts_itself(narrow_folder, **options), dspark.LLM(narrow_folder, drafter=None)
    for prompts in (PROMPTS, PROMPTS[::-1], [[*prompt[:40], 3, *prompt[40:]] for prompt in PROMPTS]):
        got = llm.generate(prompts, params)
        assert [each.token_ids for each in got] == [each.token_ids for each in plain.generate(prompts, params)]
        stats = total(each.stats for each in got)
        assert stats.accepted == stats.verified > 150
    assert is_empty(llm) and llm.engine.usage()["drafter_failures"] == 0
    assert (llm.engine.usage()["preemptions"] > 0) == ("kv_cache_bytes" in options)


def test_it_fills_shared_pages_that_only_the_target_wrote(narrow_folder):
    llm = drafts_itself(narrow_folder)
    llm.generate(PROMPTS[0], greedy(1))
    stats = total(each.stats for each in llm.generate([PROMPTS[0]] * 3, greedy(33)))
    assert llm.engine.usage()["reused_tokens"] == 3 * 96 and stats.accepted == stats.verified == 3 * 28


def test_it_reads_no_prompt_before_the_first_token_and_then_catches_up_in_slices(tiny, tmp_path):
    tiny("llama", max_position_embeddings=1024).save_pretrained(tmp_path)
    prompt = np.random.default_rng(0).integers(160, size=600).tolist()
    (answer,) = drafts_itself(tmp_path, "auto").generate(prompt, greedy(30), trace=True)
    own = [np.count_nonzero(np.array(each.confidence) > 0) for each in answer.trace.rounds]
    assert own[:3] == [0, 0, 7]


def test_it_catches_up_after_a_pause(narrow_folder):
    # Drafts pay for one request, and not for four.
    cost = dspark.CostTable([1, 3, 4, 100], [100, 100, 10, 0.1], seconds={"draft": 1e-4})
    llm = drafts_itself(narrow_folder, "auto", cost=cost)
    long, *short = llm.generate([[1], [2], [3], [4]], [greedy(150), *[greedy(50)] * 3], trace=True)
    assert all(each.stats.verified <= 2 for each in short)
    later = [each for each in long.trace.rounds if each.position > 50 and each.confidence[0] > 0]
    assert len(later) > 10 and all(each.accepted >= min(each.verified, 1) for each in later)
    assert sum(each.accepted for each in later) > 10


@pytest.mark.parametrize("schedule", ["fixed:3", "threshold:0.9"])
def test_it_drafts_no_further_than_the_schedule_can_use(tmp_path, schedule):
    """The target counts up. The draft model is sure of that, except after 3."""
    p, q = (30 * np.roll(np.diag(sureness), 1, 1) for sureness in ([1] * 7, [1, 1, 1, 0, 1, 1, 1]))
    llm = toy_llm(p, table_model(tmp_path, q), schedule)
    (answer,) = llm.generate([0], greedy(12), trace=True)
    assert answer.trace.rounds[0].drafts == [2, 3, 0]


def test_guesses_change_no_draft(tmp_path):
    random = np.random.default_rng(0)
    p, q, guessed = (random.normal(0, 0.7, (6, 6)) + 2 * np.roll(np.eye(6), 1, 1) for _ in range(3))
    model = table_model(tmp_path / "model", q)
    for params in (greedy(60), SamplingParams(max_tokens=200, seed=1)):
        plain, sped_up = (
            toy_llm(p, drafter, "block").generate([0], params, trace=True)[0].trace.rounds
            for drafter in (model, with_guesser(model, table_drafter(tmp_path / "guesser", guessed)))
        )
        assert [each.drafts for each in plain] == [each.drafts for each in sped_up]


def test_confidence_is_corrected_as_it_runs(tmp_path):
    """The draft model is sure of token 0, which the target takes half of the time."""
    llm = toy_llm(np.log([0.5, 0.5]), table_model(tmp_path, [9, 0]), "fixed:1")
    (answer,) = llm.generate([0], SamplingParams(max_tokens=500, seed=0), trace=True)
    survival = [each.survival[0] for each in answer.trace.rounds if each.drafts]
    assert survival[0] > 0.9 and np.mean(survival[-100:]) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("kind", [Type.F32, Type.Q4_0])
def test_a_gguf_file_drafts(tiny, tmp_path, kind):
    model = tiny("llama", **WIDE)
    file = write(model, tmp_path / f"small-{kind.name}.gguf", kind)
    model.save_pretrained(tmp_path / "model")
    for name in (file, f"{tmp_path}:{kind.name}"):
        llm = dspark.LLM(tmp_path / "model", drafter=name, schedule="block")
        (answer,) = llm.generate([1, 2, 3], greedy(40))
        assert answer.token_ids == generated(model, [1, 2, 3], 40) and answer.stats.accepted_length > 3
        assert llm.drafter == str(name)


def test_it_drafts_for_the_torch_runtime_and_inside_generate(tiny, narrow_folder):
    model = tiny("llama")
    llm = dspark.LLM(model, drafter=narrow_folder, schedule="block")
    assert llm.generate([1, 2], greedy(33))[0].stats.accepted_length == 8
    assert custom_generated(model, [1, 2], 33, drafter=narrow_folder) == generated(model, [1, 2], 33)


@pytest.mark.parametrize(("own", "targets"), [(160, 192), (192, 160)])
def test_vocabularies_may_be_padded_differently_and_contexts_may_be_shorter(tiny, tmp_path, own, targets):
    for name, sizes in {"small": (own, 64), "large": (targets, 512)}.items():
        tiny("llama", vocab_size=sizes[0], max_position_embeddings=sizes[1]).save_pretrained(tmp_path / name)
        tokenizer_of([chr(0x100 + index) for index in range(150)]).save(str(tmp_path / name / "tokenizer.json"))
    llm, plain = (dspark.LLM(tmp_path / "large", drafter=each, schedule="block") for each in (tmp_path / "small", None))
    prompts = [[targets - 1] * 3, list(range(40))]
    assert answers(llm, prompts, 50) == answers(plain, prompts, 50)
    (answer,) = llm.generate(prompts[0], SamplingParams(max_tokens=100), trace=True)
    assert max(token for each in answer.trace.rounds for token in each.drafts) < 150
    assert llm.engine.usage()["drafter_failures"] == 0


def test_another_tokenizer_is_refused_and_other_special_tokens_are_not(tmp_path):
    def load(pieces, special):
        tokenizer = tokenizer_of(pieces)
        tokenizer.add_special_tokens([tokenizers.AddedToken(special)])
        tokenizer.save(str(table_model(tmp_path, np.zeros(5)) / "tokenizer.json"))
        return toy_llm(np.zeros(5), tmp_path, tokenizer=own)

    own = tokenizer_of("abcd")
    own.add_special_tokens(["<end>"])
    assert load("abcd", "<stop>").drafter == str(tmp_path)
    with pytest.raises(InvalidArgument, match=r"another tokenizer .* token 1 is 'c' in one and 'b'"):
        load("acbd", "<end>")
    with pytest.raises(InvalidArgument, match=r"another tokenizer .* token 3 is"):
        load("abc", "<end>")


def test_what_cannot_be_a_draft_model_is_refused(tiny, narrow_folder, tmp_path):
    tiny("llama", vocab_size=100).save_pretrained(tmp_path / "small")
    with pytest.raises(InvalidArgument, match="vocabulary of 100 tokens"):
        dspark.LLM(narrow_folder, drafter=tmp_path / "small")
    edit_json(shutil.copytree(narrow_folder, tmp_path / "other") / "config.json", model_type="phi3")
    with pytest.raises(Unsupported, match="must run on the native runtime"):
        dspark.LLM(narrow_folder, drafter=tmp_path / "other")


def test_a_draft_model_that_is_larger_than_the_model_gets_a_warning(tiny, narrow_folder, tmp_path):
    tiny("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="swap the two") as caught:
        dspark.LLM(tmp_path, drafter=narrow_folder)
    assert caught[0].filename == __file__


def test_the_default_model_drafts_with_its_own_drafter_to_guess(smol_gguf):
    llm = dspark.LLM(smol_gguf, drafter="HuggingFaceTB/SmolLM2-135M-Instruct", schedule="block")
    assert pipeline_of(llm).drafter.proposer.guesser is not None
    prompt = "Write a Python function that checks whether a number is prime."
    (answer,), (plain,) = (each.chat(prompt, greedy(48)) for each in (llm, dspark.LLM(smol_gguf, drafter=None)))
    assert answer.token_ids == plain.token_ids and answer.stats.accepted_length > 3


def test_it_is_evaluated_calibrated_and_simulated(cli, smol_gguf, smol_folder, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Why is ice cold?\nName three rivers.\n")
    options = ["--model", smol_gguf, "--drafter", smol_folder, "--prompts", prompts, "--max-tokens", 24]
    status, _, stderr = cli("calibrate", *options)
    assert status == 2 and "give --out" in stderr
    assert cli("calibrate", *options, "--out", tmp_path / "calibration.json")[0] == 0
    status, stdout, _ = cli("eval", *options, "--calibration", tmp_path / "calibration.json")
    assert status == 0 and "n/a" not in stdout.partition("auc")[2]
    dspark.CostTable([1, 8, 64], [100, 90, 10], seconds={"draft": 0.001}).save(tmp_path / "cost.json")
    assert cli("bench", *options, "--simulate", tmp_path / "cost.json", "--users", "1,4")[0] == 0
