"""`model.generate(custom_generate=dspark.generate)`."""

import gc
import weakref

import numpy as np
import pytest
import torch
import transformers
from toys import FIXTURES, follows

import dspark

OURS = {"custom_generate": dspark.generate, "drafter": FIXTURES / "qwen3-markov", "schedule": "fixed:3"}
IDS = torch.tensor([[0, 0, 0, 5, 9, 5], [3, 4, 5, 6, 7, 8]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "pad_token_id": 0, "max_new_tokens": 14}


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llama")


class EndsEven(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return (input_ids[:, -1] % 2 == 0) & (input_ids.shape[1] > 8)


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
        {"forced_eos_token_id": 7},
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


def test_the_stream_is_what_a_streamer_would_get(model):
    ours, theirs = Collector(), Collector()
    model.generate(**INPUTS, eos_token_id=list(range(1, 40)), token_streamer=ours, **OURS)
    model.generate(**INPUTS, eos_token_id=list(range(1, 40)), streamer=theirs)
    assert ours.items == theirs.items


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
    ],
)
def test_what_it_cannot_do_is_refused_by_name(model, options, name):
    with pytest.raises(dspark.Error, match=name):
        model.generate(**INPUTS, **options, **OURS)


def test_a_processors_exception_reaches_the_caller(model):
    with pytest.raises(ZeroDivisionError):
        model.generate(**INPUTS, logits_processor=[lambda *_: 1 / 0], **OURS)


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
    options = {"max_new_tokens": 16, "stopping_criteria": [transformers.StopStringCriteria(tokenizer, ["."])]}
    assert torch.equal(
        model.generate(**inputs, **options, custom_generate=dspark.generate), model.generate(**inputs, **options)
    )
