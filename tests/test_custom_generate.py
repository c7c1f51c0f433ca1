"""`model.generate(custom_generate=dspark.generate)`."""

import contextlib
import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from toys import FIXTURES, follows

import dspark

pytestmark = pytest.mark.filterwarnings("error:transformers decodes")

OURS = {"custom_generate": dspark.generate, "drafter": FIXTURES / "qwen3-markov", "schedule": "fixed:3"}
IDS = torch.tensor([[0, 0, 0, 5, 9, 5], [3, 4, 5, 6, 7, 8]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "pad_token_id": 0, "max_new_tokens": 14}
ONE_ROW = {"input_ids": IDS[1:], "max_new_tokens": 14}
WITH_SCORES = {"return_dict_in_generate": True, "output_scores": True}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama")


class EndsEven(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return (input_ids[:, -1] % 2 == 0) & (input_ids.shape[1] > 8)


class EndsAtItsOwnStep(transformers.StoppingCriteria):
    """Holds data for each row, and counts its calls."""

    def __init__(self):
        self.calls = 0

    def __call__(self, input_ids, scores, **_):
        self.calls += 1
        return torch.tensor([7, 3]) <= self.calls


class Unsure(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return (scores[-1].softmax(-1).max(-1).values < 0.2) & (len(scores) > 2)


class Counting(transformers.LogitsProcessor):
    """Forces the tokens 1, 2, 3 and so on, a step for each call."""

    def __init__(self):
        self.calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        return scores + 1e4 * (torch.arange(scores.shape[1]) == self.calls)


class Collector:
    def __init__(self):
        self.items = []

    def put(self, value):
        self.items.append(value.tolist())

    def end(self):
        self.items.append("end")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eos_token_id": list(range(1, 40))},
        {"eos_token_id": list(range(1, 80)), "min_new_tokens": 5},
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "suppress_tokens": list(range(30))},
        {"encoder_repetition_penalty": 3.0},
        {"prefix_allowed_tokens_fn": lambda row, _: list(range(10 + 50 * row, 20 + 50 * row))},
        {"stopping_criteria": [EndsEven()], "eos_token_id": 159},
        {"stopping_criteria": [EndsEven()]},
        {"forced_eos_token_id": 7},
        {"bad_words_ids": [[9, 5]], "sequence_bias": [[[4], 3.0]], "begin_suppress_tokens": list(range(80))},
        {"eos_token_id": 3, "exponential_decay_length_penalty": (2, 1.5), "renormalize_logits": True},
        {"watermarking_config": transformers.WatermarkingConfig(bias=4.0)},
        {"cache_implementation": "static"},
        {"max_time": 1e-9},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_padded_batch_equals_generate(model, options):
    assert torch.equal(model.generate(**INPUTS, **options, **OURS), model.generate(**INPUTS, **options))


def test_scores_and_logits_can_be_returned(model):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "repetition_penalty": 2.0}
    ours, theirs = model.generate(**INPUTS, **options, **OURS), model.generate(**INPUTS, **options)
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=0)


def test_the_sequences_of_one_prompt_share_its_data(model):
    options = INPUTS | {"do_sample": True, "top_k": 1, "num_return_sequences": 3, "encoder_repetition_penalty": 3.0}
    options["prefix_allowed_tokens_fn"] = lambda prompt, _: [range(3, 30), range(4, 90, 2)][prompt]
    assert torch.equal(model.generate(**options, **OURS), model.generate(**options))


@pytest.mark.parametrize("inputs", [INPUTS, ONE_ROW], ids=["batch", "row"])
def test_a_criterion_gets_the_scores_so_far(model, inputs):
    options = inputs | WITH_SCORES | {"stopping_criteria": [Unsure()], "eos_token_id": 159}
    expected = model.generate(**options).sequences
    assert torch.equal(model.generate(**options, **OURS).sequences, expected) and expected.shape[1] < 6 + 14


def test_a_criterion_sees_each_step_of_the_whole_batch_once(model):
    ours, theirs = (
        model.generate(**INPUTS, stopping_criteria=[EndsAtItsOwnStep()], eos_token_id=159, **options)
        for options in (OURS, {})
    )
    assert torch.equal(ours, theirs) and ours.shape == (2, 6 + 7)


def test_a_processor_of_one_row_is_called_once_for_each_token(model):
    assert model.generate(**ONE_ROW, logits_processor=[Counting()], **OURS)[0, 6:].tolist() == list(range(1, 15))


@pytest.mark.parametrize(
    "make_options",
    [
        lambda: {"logits_processor": [lambda _, scores: scores + 1e4 * torch.eye(160)[[11, 22]]]},
        lambda: {"logits_processor": [Counting()]},
        lambda: {"encoder_no_repeat_ngram_size": 1},
        lambda: {"input_ids": IDS.flip(1), "attention_mask": (IDS.flip(1) > 0).long()},
    ],
    ids=["a mask for each row", "state", "n-grams for each row", "padding on the right"],
)
def test_rows_that_may_not_be_independent_get_transformers_result(model, make_options):
    ours, theirs = Collector(), Collector()
    with pytest.warns(UserWarning, match="transformers decodes"):
        output = model.generate(**INPUTS | make_options(), streamer=ours, **OURS)
    assert torch.equal(output, model.generate(**INPUTS | make_options(), streamer=theirs))
    assert ours.items == theirs.items


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 1.5}}), ("xglm", {"ffn_dim": 72})],
)
def test_it_goes_on_past_max_position_embeddings_where_generate_does(tiny, kind, changes):
    model = tiny(kind, max_position_embeddings=8, **changes)
    with pytest.warns(UserWarning, match="8 positions") if kind == "xglm" else contextlib.nullcontext():
        ours = model.generate(**ONE_ROW, **OURS)
    assert torch.equal(ours, model.generate(**ONE_ROW)) and ours.shape == (1, 6 + 14)


def test_the_default_limit_on_the_cache_does_not_cut_the_answer(tiny, monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr("dspark._loading.machine.kv_cache_bytes", lambda _: 1)
    assert torch.equal(model.generate(**INPUTS, **OURS), model.generate(**INPUTS))


@pytest.mark.parametrize("name", ["streamer", "token_streamer"])
def test_the_stream_is_what_a_streamer_would_get(model, name):
    ours, theirs = Collector(), Collector()
    model.generate(**INPUTS, eos_token_id=list(range(1, 40)), **{name: ours}, **OURS)
    model.generate(**INPUTS, eos_token_id=list(range(1, 40)), streamer=theirs)
    assert ours.items == theirs.items


def test_the_streamer_is_found_through_a_wrapper(model):
    ours, theirs = Collector(), Collector()
    model.generate(**INPUTS, streamer=ours, custom_generate=functools.partial(dspark.generate, drafter="copy"))
    model.generate(**INPUTS, streamer=theirs)
    assert ours.items == theirs.items


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"drafter": 7},
        {"stop_strings": "."},
        {"token_healing": True},
        {"logits_processor": [lambda _, scores: scores * torch.nan]},
        {"stopping_criteria": [lambda *_: 1 / 0]},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_stream_ends_once_after_an_error(model, options):
    streamer = Collector()
    with pytest.raises((dspark.Error, ZeroDivisionError)):
        model.generate(**ONE_ROW, streamer=streamer, **OURS | options)
    assert streamer.items[1:] == ["end"]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 9, "top_p": 0.8},
        {"top_p": 0.7, "min_p": 0.3},
        {"temperature": 1.5, "typical_p": 0.4},
    ],
)
def test_sampling_follows_the_generation_config(model, options):
    options = {"input_ids": IDS[1:], "do_sample": True, "max_new_tokens": 1, **options}
    law = model.generate(**options, return_dict_in_generate=True, output_scores=True).scores[0].double().softmax(-1)
    torch.manual_seed(0)
    samples = model.generate(**options, num_return_sequences=600, **OURS)[:, -1]
    assert follows(samples.numpy(), np.asarray(law))


def test_torchs_seed_fixes_the_text(model):
    def sample(seed):
        torch.manual_seed(seed)
        return model.generate(**INPUTS, do_sample=True, **OURS).tolist()

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"output_attentions": True, "return_dict_in_generate": True}, "output_attentions"),
        ({"inputs_embeds": torch.zeros(2, 6, 48)}, "inputs_embeds"),
        ({"position_ids": IDS + 3}, "position_ids"),
        ({"force_words_ids": [[5]]}, "force_words_ids"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"assistant_early_exit": 2}, "assistant_early_exit"),
        ({"use_mtp": True}, "use_mtp"),
        ({"synced_gpus": True}, "synced_gpus"),
        ({"token_healing": True}, "token_healing"),
        ({"stop_strings": "."}, "tokenizer="),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(model, options, name):
    with pytest.raises(dspark.Error, match=name):
        model.generate(**INPUTS, **options, **OURS)


def test_an_assistant_model_is_refused_by_name(model):
    with pytest.raises(dspark.Error, match="assistant_model"):
        model.generate(**ONE_ROW, assistant_model=model, **OURS)


def test_a_processors_exception_reaches_the_caller(model):
    with pytest.raises(ZeroDivisionError):
        model.generate(**ONE_ROW, logits_processor=[lambda *_: 1 / 0], **OURS)


def test_the_kept_engine_does_not_keep_the_model_alive(tiny):
    model = tiny("llama")
    model.generate(**INPUTS, **OURS)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_smollm2_with_the_default_drafter_and_stop_strings(smol_torch):
    model, tokenizer = smol_torch
    inputs = tokenizer(["The capital of France is", "def add(a, b):\n    total ="], return_tensors="pt", padding=True)
    options = {"max_new_tokens": 16, "stop_strings": ["."], "tokenizer": tokenizer}
    assert torch.equal(
        model.generate(**inputs, **options, custom_generate=dspark.generate), model.generate(**inputs, **options)
    )


def test_a_text_stream_is_read_on_another_thread(smol_torch):
    model, tokenizer = smol_torch
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=120)
    with ThreadPoolExecutor() as threads:
        call = threads.submit(
            model.generate, **inputs, max_new_tokens=2, streamer=streamer, custom_generate=dspark.generate
        )
        assert "".join(streamer) == tokenizer.decode(call.result()[0, -2:]) == " Paris."
