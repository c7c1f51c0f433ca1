"""The torch runtime's features at the last layer, in each of its ways of running."""

import peft
import pytest
import stateful_models
import torch

from dspark._support.targets import Segment
from dspark._torch.target import TorchTarget

TEXT = [token * 37 % 160 for token in range(1, 13)]


def features_of_passes(target, layer_ids):
    """Runs a prompt beside another request, then a round with two rejected drafts, and then the rest."""
    prompt = target.forward([Segment(1, 0, [7, 8], 1), Segment(2, 0, TEXT[:6], 1)], layer_ids)[1][2:]
    kept = target.forward([Segment(2, 6, [*TEXT[6:8], 100, 101], 4)], layer_ids)[1][:2]
    return torch.cat([prompt, kept, target.forward([Segment(2, 8, TEXT[8:], 4)], layer_ids)[1]])


@torch.no_grad()
def check(model):
    target = TorchTarget(model)
    states = model(torch.tensor([TEXT]), output_hidden_states=True).hidden_states
    last = target.num_layers - 1
    first = states[0 if model.config.model_type == "mamba" else 1]  # Mamba's list does not begin with the embeddings.
    expected = torch.cat([states[last + 1][0], first[0]], -1)[-len(TEXT) :]
    torch.testing.assert_close(features_of_passes(target, [last, 0]), expected, atol=1e-4, rtol=0)
    return target


def test_packed_rows(tiny):
    assert check(tiny("llama")).is_packed


@pytest.mark.parametrize("kind", ["bloom", "gpt_oss"])
def test_a_pass_for_each_request(tiny, kind):
    options = {"head_dim": 12, "num_local_experts": 4, "num_experts_per_tok": 2} if kind == "gpt_oss" else {}
    assert not check(tiny(kind, **options)).is_packed


@pytest.mark.parametrize("kind", ["qwen3_5", "mamba"])
def test_recurrent_state(kind):
    check(stateful_models.stateful(kind))


def test_virtual_tokens(tiny):
    check(peft.get_peft_model(tiny("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)))


@torch.no_grad()
def test_replayed_passes(tiny):
    model = tiny("llama", sliding_window=4)
    target, cache, expected = TorchTarget(model), None, []
    for tokens in (TEXT[:6], *([token] for token in TEXT[6:])):
        output = model(torch.tensor([tokens]), cache=cache, use_cache=True, output_hidden_states=True)
        cache = output.cache
        expected.append(output.hidden_states[-1][0])
    assert target.findings.rule.token_by_token
    torch.testing.assert_close(features_of_passes(target, [5]), torch.cat(expected), atol=1e-4, rtol=0)


@torch.no_grad()
def test_several_streams_are_averaged_as_they_leave_the_last_layer():
    model = stateful_models.stateful("deepseek_v4")
    states = model(torch.tensor([TEXT]), output_hidden_states=True, tie_last_hidden_states=False).hidden_states
    expected = torch.cat([states[2][0].mean(1), states[3][0].mean(1)], -1)
    torch.testing.assert_close(features_of_passes(TorchTarget(model), [1, 2]), expected, atol=1e-4, rtol=0)
