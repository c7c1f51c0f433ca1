"""The drafter in PyTorch, and its agreement with the reference and with Rust."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from toys import DFLASH_VARIANTS, FIXTURES, dflash_variant

import dspark
from dspark import _core
from dspark._loading.drafters import DrafterSpec, WeightSample
from dspark._training import backbone, logprobs, loss, recipe, weights
from dspark._training.answers import Record
from dspark._training.batches import Batch, Batches
from dspark._training.fit import Trainer
from dspark._training.optimizer import Optimizer
from dspark._training.options import Design
from dspark._training.process_group import ProcessGroup
from dspark._training.run import RunState

NO_SAMPLE = WeightSample([], 0)
CPU = torch.device("cpu")
DESIGNS = {
    **{f"quick {head}": Design(head=head, layers=2, draft_vocab=30) for head in ("vanilla", "gated", "rnn", "none")},
    **{f"paper {head}": Design("paper", head=head, layers=2) for head in ("vanilla", "gated", "rnn", "none")},
    "paper with copying": Design("paper", layers=1, rank=8, draft_vocab=30, copying=True),
}
PUBLISHED = sorted(folder.name for folder in FIXTURES.iterdir() if "dflash2" not in folder.name)


def tables_of(folder):
    device = _core.Device("cpu", "auto", 1)
    return list(map(torch.from_numpy, _core.Tables.read(device, folder).arrays(device)))


def made(model, design, num_drafts=7):
    """A network of that design with no weight left at 0 or 1, and its plan."""
    torch.manual_seed(0)
    statistics = recipe.AnswerStatistics(torch.rand(256), 0.5 + torch.rand(48 * len(recipe.layer_ids(design, 6))))
    target = recipe.TargetInfo("tiny", NO_SAMPLE, 256, 48, 6, 512, json.loads((model / "config.json").read_text()))
    plan = recipe.Plan(recipe.with_num_drafts(recipe.config(design, target, statistics, 1e6), num_drafts), statistics)
    if "context_window" in plan.config["dspark"]:
        plan.config["dspark"]["context_window"] = 20
    net, scales = weights.build(plan, tables_of(model), {}, paper=design.preset == "paper", seed=0, device=CPU)
    for name, parameter in net.named_parameters():
        parameter.data += 0.05 * scales.get(name, 1) * torch.randn_like(parameter)
    return net, plan


def published(name):
    folder = FIXTURES / name
    target, init = folder / "target" if (folder / "target").exists() else None, load_file(folder / "model.safetensors")
    plan = recipe.Plan(json.loads((folder / "config.json").read_text()), recipe.AnswerStatistics(None, None))
    net, _ = weights.build(plan, tables_of(target) if target else [None] * 2, init, paper=True, seed=0, device=CPU)
    return net, plan, init, target


def batch_of(spec, tokens, features, anchors):
    """One in which every token is scored."""
    ids = torch.arange(spec.vocab).expand(len(tokens) - 1, -1)
    record = Record(tokens, features, ids, torch.full(ids.shape, -5.0))
    return Batches([], spec, [0], CPU).collate([(record, torch.tensor(anchors))])


def check_against_rust(net, drafter, temperature):
    """PyTorch follows Rust's drafts. Returns the drafts' logits."""
    spec, generator, seen = net.spec, torch.Generator().manual_seed(0), []
    for slot, anchor in enumerate([3, 19, 45, 70]):
        tokens = torch.randint(6, (anchor + 1,), generator=generator) * 17
        features = torch.randn(anchor, len(spec.layer_ids) * spec.hidden, generator=generator)
        drafter.extend([slot], features, [anchor], tokens=tokens[:-1])
        draft = drafter.propose([slot], tokens[-1:], dspark.SamplingParams(temperature=temperature, seed=0))
        with torch.no_grad():
            expected = net(batch_of(spec, torch.cat([tokens, draft.tokens[0]]), features, [anchor]))
        if temperature and not spec.always_greedy:
            actual = draft.logits.log_softmax(-1)
            torch.testing.assert_close(actual.clamp(min=-50), expected.mixture.clamp(min=-50), atol=1e-4, rtol=0)
        else:
            assert torch.equal(draft.tokens, expected.best_token)
        confidence = expected.sampled_confidence
        if not temperature and spec.copy_head:
            confidence = expected.greedy_confidence
        if draft.confidence is not None or confidence is not None:
            torch.testing.assert_close(draft.confidence, confidence.sigmoid(), atol=1e-4, rtol=0)
        seen.append(draft.logits)
    return torch.cat(seen)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
def test_rust_runs_what_pytorch_trained(model, tmp_path, design, temperature):
    net, plan = made(model, design)
    weights.save(net, tmp_path, plan.config, {}, torch.float32)
    logits = check_against_rust(net, dspark.Drafter.load(tmp_path, target=model), temperature)
    assert (logits.isfinite().sum(-1).max() > net.spec.draft_vocab) == bool(net.spec.copy_head)


@pytest.mark.parametrize("num_drafts", [1, 3, 12, 64])
@pytest.mark.parametrize("design", ["quick vanilla", "quick rnn", "paper with copying"])
def test_rust_agrees_at_other_lengths_of_block(model, tmp_path, design, num_drafts):
    """The copy gate reads a draft's depth as a share of the block."""
    net, plan = made(model, DESIGNS[design], num_drafts)
    weights.save(net, tmp_path, plan.config, {}, torch.float32)
    assert check_against_rust(net, dspark.Drafter.load(tmp_path, target=model), 1).shape[1] == num_drafts


@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
def test_a_drafter_of_ours_is_taken_up_where_it_stopped(model, tmp_path, design):
    first, plan = made(model, design)
    weights.save(first, tmp_path, plan.config, {}, torch.float32)
    init, paper = load_file(tmp_path / "model.safetensors"), not first.spec.compact_markov
    second, _ = weights.build(plan, tables_of(model), init, paper=paper, seed=1, device=CPU)
    check_against_rust(second, dspark.Drafter.load(tmp_path, target=model), 1)
    torch.testing.assert_close(second.stored(), first.stored(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_published_layout_can_be_trained_on(name, tmp_path):
    net, plan, init, target = published(name)
    weights.save(net, tmp_path, plan.config, init)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), init, atol=0, rtol=0)
    check_against_rust(net, dspark.Drafter.load(FIXTURES / name, target=target), 1)


def test_a_window_that_moves_with_the_slot(tmp_path):
    _, plan, init, target = published("zlab-dflash")
    layers = plan.config["num_hidden_layers"]
    plan.config |= {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention"] * layers}
    net, _ = weights.build(plan, tables_of(target), init, paper=True, seed=0, device=CPU)
    weights.save(net, tmp_path, plan.config, init)
    check_against_rust(net, dspark.Drafter.load(tmp_path, target=target), 0)


@pytest.mark.parametrize("most_logits", [1 << 24, 3000])
def test_the_papers_loss_and_its_gradients_match_the_reference(monkeypatch, most_logits):
    monkeypatch.setitem(logprobs._CHUNK_LOGITS, "cpu", most_logits)
    (net, _, init, _), case = published("qwen3-markov"), load_file(FIXTURES / "qwen3-markov/loss.safetensors")
    ids, length = case["input_ids"], case["input_ids"].shape[1]
    rows, at = torch.arange(2)[:, None, None], case["anchor_positions"][..., None] + torch.arange(7)
    previous, label = (ids[rows, (at + shift).clamp(max=length - 1)].flatten(0, 1) for shift in (0, 1))
    last_hidden = case["target_last_hidden"][rows, at.clamp(max=length - 1)].flatten(0, 1)
    p = (last_hidden @ init["lm_head.weight"].float().T).softmax(-1)
    batch = Batch(
        backbone.Packing([length] * 2, list(case["anchor_positions"])),
        case["features"].flatten(0, 1),
        previous,
        label,
        case["supervised"].flatten(0, 1).bool(),
        torch.zeros(*label.shape, 5, dtype=torch.long),
        torch.arange(160).expand_as(p),
        p,
    )
    total, _ = loss.objective(net(batch), batch, 0.5, paper=True)
    total.backward()
    gradients = {f"grad.{name}.weight": getattr(net.backbone, name).weight.grad for name in ("norm", "hidden_norm")}
    for name, value in (gradients | {"total": total}).items():
        torch.testing.assert_close(value, case[name], atol=1e-4, rtol=0)


def test_a_block_sees_neither_later_features_nor_other_blocks(model):
    net, _ = made(model, DESIGNS["quick vanilla"])
    tokens, features = torch.arange(14), torch.randn(13, 4 * 48)
    both = batch_of(net.spec, tokens, features, [4, 5])
    before = net(both).mixture[0]
    both.features[4:] = torch.randn_like(both.features[4:])
    assert torch.equal(net(replace(both, previous=both.previous * torch.tensor([[1], [2]]))).mixture[0], before)
    both.features[3] += 1
    assert not torch.allclose(net(both).mixture[0], before)


@pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
def test_nothing_is_made_on_the_default_device(model, design):
    """Such a tensor would be on the wrong one when training on a GPU."""
    net, _ = made(model, design)
    batch = batch_of(net.spec, torch.arange(14), torch.randn(13, 48 * len(net.spec.layer_ids)), [4, 5])
    expected, _ = loss.objective(net(batch), batch, 0.5, paper=design.preset == "paper")
    with torch.device("meta"):
        assert loss.objective(net(batch), batch, 0.5, paper=design.preset == "paper")[0] == expected


@pytest.mark.parametrize("design", ["quick vanilla", "paper rnn"])
def test_padded_attention_gives_the_same_loss_and_gradients(model, design):
    net, _ = made(model, DESIGNS[design])
    groups = []
    for length, anchors in [(60, [50, 31, 58]), (9, [2]), (30, [1, 28])]:
        features, ids = (
            torch.randn(length - 1, 48 * len(net.spec.layer_ids)),
            torch.arange(256).expand(length - 1, -1),
        )
        groups.append((Record(torch.arange(length), features, ids, torch.full(ids.shape, -5.5)), torch.tensor(anchors)))
    batch, results = Batches([], net.spec, [0], CPU).collate(groups), []
    for batch.packing.padded in (False, True):
        value, _ = loss.objective(net(batch), batch, 0.5, paper=False)
        results.append([value, *torch.autograd.grad(value, list(net.backbone.parameters()))])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_log_probabilities_by_rows_have_autograds_gradient(monkeypatch, dtype):
    monkeypatch.setattr(logprobs, "_CACHED_LOGITS", 200)
    logits = (4 * torch.randn(23, 50)).to(dtype).requires_grad_()
    # Twelve of four columns, so that each is picked several times.
    columns, weights, results = torch.randint(4, (23, 12)), torch.randn(23, 12), []
    for pick in (logprobs._PickInCache.apply, logprobs._pick):
        picked, best, column = pick(logits, columns)
        results.append([picked, best, column, *torch.autograd.grad(picked, logits, weights)])
    torch.testing.assert_close(*results)


def test_a_step_in_bfloat16_goes_the_same_way_as_in_float32(model, tmp_path):
    moves = []
    for bfloat16 in (False, True):
        torch.manual_seed(0)
        net, _ = made(model, DESIGNS["quick vanilla"])
        batch = batch_of(net.spec, torch.arange(60) % 9, torch.randn(59, 4 * 48), list(range(2, 50)))
        before, optimizer = (
            net.backbone.fc.weight.detach().clone(),
            Optimizer(net, {}, 1, paper=False, bfloat16=bfloat16),
        )
        Trainer(net, optimizer, False, ProcessGroup(), tmp_path / "metrics", bfloat16=bfloat16)._accumulate(
            [batch], 0.5
        )
        optimizer.step(0, 1e-3)
        moves.append((net.backbone.fc.weight.detach() - before).flatten())
    assert not torch.equal(*moves)
    assert torch.cosine_similarity(*moves, dim=0) > 0.95
    assert 0.95 < moves[0].norm() / moves[1].norm() < 1.05


def test_small_updates_add_up_under_bfloat16(model, tmp_path):
    net, _ = made(model, DESIGNS["paper rnn"])
    weight, optimizer = net.backbone.norm.weight, Optimizer(net, {}, 6e-4, paper=True)
    weight.data.fill_(1)
    for parameter in net.parameters():
        parameter.register_hook(lambda gradient: torch.full_like(gradient, 1e-3))
    optimizer.rate = lambda *_: 6e-4
    batch = batch_of(net.spec, torch.arange(14), torch.randn(13, 48 * len(net.spec.layer_ids)), [4])
    batches = Batches([], net.spec, [0], CPU)
    batches.steps_per_epoch, batches.step = 25, lambda _: [batch]
    products = set()
    net.backbone.fc.register_forward_hook(lambda *call: products.add(call[2].dtype))
    trainer = Trainer(net, optimizer, True, ProcessGroup(), tmp_path / "metrics", bfloat16=True)
    trainer.fit(batches, RunState([0], end=1), float("inf"), lambda: None, lambda: None)
    assert products == {torch.bfloat16}
    torch.testing.assert_close(weight.data, torch.full_like(weight, 0.94), atol=0.002, rtol=0)

    exact = backbone.rotation(net.spec, torch.tensor([4001]))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(backbone.rotation(net.bfloat16().spec, torch.tensor([4001])), exact, atol=0, rtol=0)


@pytest.mark.parametrize("name", DFLASH_VARIANTS)
def test_training_from_dflash_and_specforge_keeps_their_options(tmp_path, name):
    dflash_variant(tmp_path, name)
    target, init = FIXTURES / "zlab-dflash" / "target", load_file(tmp_path / "model.safetensors")
    config = recipe.for_target(
        json.loads((tmp_path / "config.json").read_text()), recipe.TargetInfo("", NO_SAMPLE, *[0] * 4, {})
    )
    net, _ = weights.build(
        recipe.Plan(config, recipe.AnswerStatistics(None, None)),
        tables_of(target),
        init,
        paper=True,
        seed=0,
        device=CPU,
    )
    assert net.spec == replace(DrafterSpec.read(tmp_path), target_name="")
    check_against_rust(net, dspark.Drafter.load(tmp_path, target=target), 1)
