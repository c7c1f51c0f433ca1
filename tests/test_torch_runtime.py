"""transformers models as the target."""

import copy

import numpy as np
import pytest
import torch
import transformers
from generating import generated
from toys import FIXTURES, greedy

import dspark
from dspark._generation.llm import pipeline_of
from dspark._support.targets import Segment

DRAFTER = FIXTURES / "qwen3-markov"
PROMPTS = [[5, 9, 5, 9, 5, 9], list(range(20, 32)), [7]]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "mistral": ({"sliding_window": 8}, True),
    "gemma3_text": ({"sliding_window": 8, "head_dim": 12}, True),
    "mixtral": (EXPERTS, True),
    "qwen3_moe": ({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, True),
    "gpt_neox": ({}, True),
    "opt": ({"ffn_dim": 64, "word_embed_proj_dim": 48}, True),
    "gemma2": ({"sliding_window": 8, "head_dim": 12, "attn_implementation": "eager"}, False),
    "gpt_oss": ({"sliding_window": 8, "head_dim": 12, **EXPERTS}, False),
    "bloom": ({}, False),
}


@pytest.mark.parametrize("kind", MODELS)
def test_greedy_output_equals_generate(tiny, kind):
    changes, packs = MODELS[kind]
    model = tiny(kind, **changes)
    reference = [generated(model, prompt, 20) for prompt in PROMPTS]
    for drafter in ("copy", DRAFTER):
        llm = dspark.LLM(model, drafter=drafter, schedule="fixed:4")
        assert [answer.token_ids for answer in llm.generate(PROMPTS, greedy(20))] == reference
        assert pipeline_of(llm).model.target.is_packed == packs


def test_gpt2_is_run_by_name():
    with pytest.warns(UserWarning, match="dspark train"):
        llm = dspark.LLM("openai-community/gpt2")
    assert (llm.runtime, llm.drafter, pipeline_of(llm).model.target.is_packed) == ("torch", "copy", True)
    prompts = ["one two three one two three one", "The café's naïve owner said"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    for prompt, answer in zip(prompts, llm.generate(prompts, greedy(16)), strict=True):
        assert answer.token_ids == generated(pipeline_of(llm).model.target.model, tokenizer.encode(prompt), 16)
        assert answer.text == tokenizer.decode(answer.token_ids)


def test_smollm2_as_a_loaded_model(smol_torch):
    model, tokenizer = smol_torch
    llm = dspark.LLM(model, tokenizer=tokenizer, schedule="fixed:7")
    question = "Write a Python function that adds two numbers."
    (answer,) = llm.chat(question, greedy(32))
    assert answer.token_ids == generated(model, llm.tokenizer.encode_chat(question), 32)
    assert llm.drafter == "bundled" and answer.stats.accepted_length > 2


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("length", [6, 12])
@pytest.mark.parametrize("accepted", range(5))
def test_a_sliding_window_is_rolled_back_exactly(tiny, packed, length, accepted):
    model = tiny("mistral", sliding_window=8)
    target = pipeline_of(dspark.LLM(model, drafter=None)).model.target
    target._packed = target._packed if packed else None
    text = list(range(40, 40 + length))
    target.forward([Segment(1, 0, text, 0)], [])
    for anchor in range(3):
        rows = [anchor, 100, 101, 102, 103]
        logits, _ = target.forward([Segment(1, len(text), rows, 5)], [])
        with torch.no_grad():
            torch.testing.assert_close(logits, model(torch.tensor([text + rows])).logits[0, -5:], atol=1e-4, rtol=0)
        text += rows[: 1 + accepted]


def test_the_model_is_used_uncopied_and_left_as_it_was(tiny):
    model, rows = tiny("llama"), []
    model.model.layers[2].register_forward_hook(lambda _, __, output: rows.append(output.shape[:2]) or output * 0.5)

    def state():
        hooks = [(len(module._forward_hooks), len(module._forward_pre_hooks)) for module in model.modules()]
        return hooks, copy.deepcopy(vars(model.config)), model.training, set(vars(model))

    reference, before = [generated(model, prompt, 8) for prompt in PROMPTS], state()
    llm = dspark.LLM(model, drafter=DRAFTER, schedule="fixed:2")
    rows.clear()
    assert [answer.token_ids for answer in llm.generate(PROMPTS, greedy(8))] == reference
    assert rows[:2] == [(1, 6 + 12 + 1), (1, 3 * 3)]
    failing = model.model.layers[4].register_forward_hook(lambda *_: 1 / 0)
    assert all("ZeroDivisionError" in answer.error for answer in llm.generate(PROMPTS))
    failing.remove()
    assert state() == before
    assert llm.generate(PROMPTS[0], greedy(8))[0].token_ids == reference[0]


def test_a_bf16_model_is_read_without_conversion(tiny):
    model = tiny("llama").bfloat16()
    llm = dspark.LLM(model, drafter=DRAFTER, schedule="fixed:3")
    (answer,) = llm.generate(PROMPTS[1], greedy(4, logprobs=0))
    reference = model(torch.tensor([PROMPTS[1]])).logits[0, -1].float().log_softmax(-1).max().item()
    assert llm.dtype == "bfloat16" and np.isclose(*answer.logprobs[0].values(), reference, atol=0.1)
    with pytest.raises(ValueError, match=r"model\.to"):
        dspark.LLM(model, dtype="float32")


def test_misaligned_weights_can_be_lent_to_a_drafter(tiny):
    model = tiny("qwen3", head_dim=16)
    weight = model.get_input_embeddings().weight
    weight.data = torch.frombuffer(bytearray(b"\0" + weight.data.numpy().tobytes()), dtype=weight.dtype, offset=1).view(
        weight.shape
    )
    llm = dspark.LLM(model, drafter=None)
    assert (pipeline_of(llm).model.tables().arrays(pipeline_of(llm).model.backend)[0] == weight.data.numpy()).all()


def test_cudnn_attention_is_off_only_during_a_pass(tiny):
    model, during = tiny("llama"), set()
    llm = dspark.LLM(model, drafter=None)
    model.register_forward_hook(lambda *_: during.add(torch.backends.cuda.cudnn_sdp_enabled()))
    llm.generate([1, 2], greedy(2))
    assert during == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("packed", [True, False])
def test_a_rejected_draft_whose_embedding_is_nan_has_no_effect(tiny, packed):
    model, prompt = tiny("llama"), [5, 9, 17, 3]
    answer = generated(model, prompt, 3)
    with torch.no_grad():
        model.get_input_embeddings().weight[100] = torch.nan
        reference = model(torch.tensor([prompt + answer])).logits[0, len(prompt) :]
    target = pipeline_of(dspark.LLM(model, drafter=None)).model.target
    target._packed = target._packed if packed else None
    target.forward([Segment(1, 0, prompt, 1), Segment(2, 0, prompt, 1)], [])
    logits, features = target.forward([Segment(1, 4, [*answer[:2], 100, 7], 4), Segment(2, 4, answer[:1], 1)], [2])
    torch.testing.assert_close(logits[[0, 1, 4]], reference[[0, 1, 0]], atol=1e-4, rtol=0)
    assert features[[0, 1, 4]].isfinite().all()
    torch.testing.assert_close(target.forward([Segment(1, 6, answer[2:], 1)], [])[0], reference[2:], atol=1e-4, rtol=0)
