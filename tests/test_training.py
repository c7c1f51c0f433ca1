"""Training in PyTorch, and its agreement with inference in Rust."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from toys import FIXTURES, greedy

import dspark
from dspark._training import answers, batches, checkpoint, fit, loss, recipe
from dspark._training.backbone import Backbone, Layout, Shape

PROMPTS = [f"tell me about number {index}" for index in range(40)]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """A tiny target with a tokenizer, whose text is predictable enough to learn."""
    folder, made = tmp_path_factory.mktemp("model"), tiny("llama", vocab_size=256, initializer_range=0.05)
    made.model.embed_tokens.weight.data *= 20
    made.lm_head.weight.data *= 25
    made.save_pretrained(folder)
    tokenizer = Tokenizer(
        models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def data(model, tmp_path_factory):
    llm, store = dspark.LLM(model, drafter=None), answers.Store(tmp_path_factory.mktemp("answers"))
    prompts = [llm._encode(prompt) for prompt in PROMPTS[:12]]
    store.write(
        llm._new_engine(None, layer_ids=recipe.layer_ids(6)), prompts, max_tokens=60, seed=0, is_enough=lambda _: False
    )
    return store.answers, *map(torch.from_numpy, llm._target.tables(llm._device).arrays(llm._device))


def build(data):
    return recipe.build(data[1], data[2], data[0], 0)


def test_the_loss_and_its_gradients_match_the_reference():
    weights = {name: tensor.float() for name, tensor in load_file(FIXTURES / "qwen3-markov/model.safetensors").items()}
    case = load_file(FIXTURES / "qwen3-markov/loss.safetensors")
    backbone = Backbone(
        Shape(48, 144, layers=2, heads=4, kv_heads=2, head_dim=16, intermediate=80, eps=1e-3, theta=1e3)
    )
    backbone.load_state_dict({name: weights[name] for name in backbone.state_dict()})

    ids, length = case["input_ids"], case["input_ids"].shape[1]
    at = case["anchor_positions"][..., None] + torch.arange(7)
    rows = torch.arange(2)[:, None, None]
    previous, label = (ids[rows, (at + shift).clamp(max=length - 1)] for shift in (0, 1))
    block = torch.cat([previous[..., :1], torch.full_like(previous[..., 1:], 157)], -1)
    layout = Layout([length] * 2, list(case["anchor_positions"]))
    hidden = backbone(case["features"].flatten(0, 1), weights["embed_tokens.weight"][block].flatten(0, 1), layout)
    hidden, embedded = hidden.unflatten(0, (2, -1)), weights["markov_head.markov_w1.weight"][previous]
    logits = hidden @ weights["lm_head.weight"].T + embedded @ weights["markov_head.markov_w2.weight"].T
    confidence = torch.cat([hidden, embedded], -1) @ weights["confidence_head.proj.weight"][0]
    p = (case["target_last_hidden"][rows, at.clamp(max=length - 1)] @ weights["lm_head.weight"].T).softmax(-1)

    labels = torch.nn.functional.one_hot(label, 160)
    terms = loss.terms(logits.log_softmax(-1), p, labels, confidence + weights["confidence_head.proj.bias"])
    decay = torch.exp(-torch.arange(7) / case["loss_decay_gamma"])
    means = {name: loss.mean(term, case["supervised"] * decay) for name, term in terms._asdict().items()}
    alphas = [case[name] for name in ("ce_loss_alpha", "l1_loss_alpha", "confidence_head_alpha")]
    total = sum(alpha * term for alpha, term in zip(alphas, means.values(), strict=True))
    total.backward()
    gradients = {f"grad.{name}.weight": getattr(backbone, name).weight.grad for name in ("norm", "hidden_norm")}
    for name, value in (means | gradients | {"total": total}).items():
        torch.testing.assert_close(value, case[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_rust_runs_what_pytorch_trained(data, model, tmp_path, monkeypatch, temperature):
    monkeypatch.setattr(recipe, "_DRAFT_VOCABULARY", 30)
    monkeypatch.setattr(recipe, "_WINDOW", 40)
    network = build(data)
    torch.manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    target = {"name": "tiny", "sample": None, "layers": 6, "layer_ids": recipe.layer_ids(6), "max_positions": 512}
    checkpoint.save(network, tmp_path, target, torch.float32)
    drafter, outside = dspark.Drafter.load(tmp_path, target=model), 0
    for slot, answer in enumerate(data[0]):
        anchor = len(answer.tokens) - 10
        drafter.extend([slot], answer.features()[:anchor], [anchor], tokens=answer.tokens[:anchor])
        draft = drafter.propose(
            [slot], answer.tokens[anchor : anchor + 1], dspark.SamplingParams(temperature=temperature, seed=0)
        )
        # PyTorch is made to follow the same drafts, and to score every token.
        tokens = torch.cat([answer.tokens[: anchor + 1], draft.tokens[0]])
        everything = torch.arange(256).expand(len(tokens) - answer.start, -1)
        batch = batches.collate(
            [(answers.Answer(tokens, everything, everything, answer.shard, answer.index), torch.tensor([anchor]))], 7
        )
        with torch.no_grad():
            expected = network(batch)
        torch.testing.assert_close(
            draft.logits.log_softmax(-1).clamp(min=-50), expected.mixture.clamp(min=-50), atol=1e-4, rtol=0
        )
        confidence = expected.sampled_confidence if temperature else expected.greedy_confidence
        torch.testing.assert_close(draft.confidence, confidence.sigmoid(), atol=1e-4, rtol=0)
        outside += int((draft.logits.isfinite().sum(-1) > 30).sum())
    assert outside > 0


def test_a_block_sees_neither_later_features_nor_other_blocks(data):
    backbone, layout = build(data).backbone, Layout([9], [torch.tensor([4, 5])])
    features, blocks = torch.randn(9, backbone.shape.features), torch.randn(2, 7, 48)
    before = backbone(features, blocks, layout)
    features[4:], blocks[1] = torch.randn_like(features[4:]), torch.randn(7, 48)
    assert torch.equal(backbone(features, blocks, layout)[0], before[0])
    features[3] += 1
    assert not torch.allclose(backbone(features, blocks, layout)[0], before[0])


def test_a_killed_run_resumes_to_the_same_weights(data, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "_CHECKPOINT_SECONDS", 0)

    def train(folder, report=lambda *_: None):
        folder.mkdir(exist_ok=True)
        network = build(data)
        return fit.fit(network, batches.Batches(data[0], 7, 0), folder, float("inf"), report), network.state_dict()

    def kill(text, _):
        if text.endswith("step 6"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "killed", kill)
    resumed, whole = train(tmp_path / "killed"), train(tmp_path / "whole")
    assert resumed[0] == whole[0] > 6
    torch.testing.assert_close(resumed[1], whole[1], atol=0, rtol=0)


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_the_command_makes_a_drafter_that_beats_copying(cli, model, tmp_path, runtime):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:20]))
    out = tmp_path / "drafter"
    command = [
        "train",
        "--model",
        model,
        "--runtime",
        runtime,
        "--out",
        out,
        "--prompts",
        tmp_path / "prompts.txt",
        "--json",
    ]
    status, stdout, _ = cli(*command)
    assert status == 0 and 1 < json.loads(stdout)["accepted_length"] <= 8
    assert {file.name for file in out.iterdir()} == {
        "config.json",
        "model.safetensors",
        "calibration.json",
        "README.md",
        "metrics.jsonl",
    }

    trained, copying = (
        dspark.LLM(model, drafter=each, schedule="fixed:7").generate("unseen", greedy(30))[0] for each in (out, "copy")
    )
    assert trained.token_ids == copying.token_ids
    assert trained.stats.accepted_length > copying.stats.accepted_length

    weights = (out / "model.safetensors").read_bytes()
    status, _, stderr = cli(*command)
    assert status == 2 and "already holds" in stderr and (out / "model.safetensors").read_bytes() == weights


def test_a_full_disk_loses_nothing_and_the_same_call_resumes(model, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(fit, "save_file", full)
        with pytest.raises(dspark.Error, match=r"No space.*resume"):
            dspark.train(model, out=tmp_path, prompts=PROMPTS[:10])
    with pytest.raises(ValueError, match="different prompts"):
        dspark.train(model, out=tmp_path, prompts=PROMPTS[1:11])
    monkeypatch.setattr(answers, "save_file", full)
    assert dspark.train(model, out=tmp_path, prompts=PROMPTS[:10])["rounds"] > 0


def test_without_prompts_the_model_writes_its_own(model, tmp_path):
    dspark.train(model, out=tmp_path, minutes=0.02, keep_run=True)
    assert len(set(json.loads((tmp_path / "run/prompts.json").read_text())["prompts"])) >= 8

    other = shutil.copytree(model, tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] * 1.1
    checkpoint.save_file(tensors, other / "model.safetensors")
    with pytest.warns(UserWarning, match="other weights"):
        dspark.LLM(other, drafter=tmp_path)
