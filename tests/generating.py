"""Greedy text from transformers' `generate` and from dspark, for tests that compare the two."""

import torch
from toys import greedy

import dspark

DRAFTING = {"drafter": "copy", "schedule": "fixed:4"}
PLAIN = {"drafter": None}


def generated(model, prompt, count, **options):
    """The answer of `model.generate`. With `custom_generate` among the options, that is dspark's."""
    output = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)
    return output[0, len(prompt) :].tolist()


def custom_generated(model, prompt, count, **options):
    return generated(model, prompt, count, custom_generate=dspark.generate, **DRAFTING | options)


def answers(llm, prompts, count):
    """The answers to prompts that run together in one batch."""
    return [answer.token_ids for answer in llm.generate(prompts, greedy(count, ignore_eos=True))]
