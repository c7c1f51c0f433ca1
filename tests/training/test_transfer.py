"""`dspark train --init` from the drafter of another size."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from toys import edit_json, greedy, tokenizer_of

import dspark
from dspark._training import fit, transfer
from dspark.errors import InvalidArgument, Unsupported

FOREVER = {"minutes": 1e9, "max_tokens": 40}
PROMPTS = [f"tell me about number {index}" for index in range(20)]


@pytest.fixture(scope="module")
def small_drafter(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("small") / "drafter"
    dspark.train(model, out=out, prompts=PROMPTS, **FOREVER)
    return out


@pytest.fixture(scope="module")
def large(model, tmp_path_factory):
    """The same function as `model`, at twice the width and depth, and with its channels mixed."""
    small = transformers.AutoModelForCausalLM.from_pretrained(model)
    hidden, layers = small.config.hidden_size, small.config.num_hidden_layers
    sizes = {"hidden_size": 2 * hidden, "num_hidden_layers": 2 * layers, "head_dim": small.config.head_dim}
    made = transformers.AutoModelForCausalLM.from_config(type(small.config)(**small.config.to_dict() | sizes))
    torch.manual_seed(0)
    # This keeps each row's mean square.
    widen = 2**0.5 * torch.linalg.qr(torch.randn(2 * hidden, hidden))[0]

    def reading(linear, norm):
        return (linear.weight * norm.weight) @ widen.T / 2

    for layer in made.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    for old, new in zip(small.model.layers, made.model.layers[1::2], strict=True):
        for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
            norm = old.input_layernorm if "attn" in name else old.post_attention_layernorm
            new.get_submodule(name).weight.data = reading(old.get_submodule(name), norm)
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            new.get_submodule(name).weight.data = widen @ old.get_submodule(name).weight
    made.model.embed_tokens.weight.data = small.model.embed_tokens.weight @ widen.T
    made.lm_head.weight.data = reading(small.lm_head, small.model.norm)
    folder = tmp_path_factory.mktemp("large")
    made.save_pretrained(folder)
    shutil.copy(model / "tokenizer.json", folder)
    return folder


def accepted_length(model, drafter):
    network = dspark.Drafter.load(drafter, target=model, without=["copying"])
    llm = dspark.LLM(model, drafter=network)
    return dspark.evaluate(llm, [f"unseen {index}" for index in range(8)], greedy(40)).figures["accepted_length"]


def test_the_map_alone_carries_the_drafter_over(model, large, small_drafter, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_PENALTY", 1e-4)
    dspark.train(large, out=tmp_path, init=small_drafter, prompts=PROMPTS, learning_rate=1e-9, **FOREVER)
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (small_drafter, tmp_path))
    assert (after["hidden_size"], after["target_hidden_size"], after["num_target_layers"]) == (48, 96, 12)
    assert after["target_layer_ids"] == [2 * layer + 1 for layer in before["target_layer_ids"]]
    own, moved = (load_file(folder / "model.safetensors")["fc.weight"].float() for folder in (small_drafter, tmp_path))
    assert moved.shape == (48, 2 * own.shape[1])
    at_home = accepted_length(model, small_drafter)
    assert at_home > 1.3 and accepted_length(large, tmp_path) == pytest.approx(at_home, rel=0.03)

    with pytest.raises(InvalidArgument, match="target_hidden_size is 96"):
        dspark.LLM(model, drafter=tmp_path)
    with pytest.raises(Unsupported, match="another width"):
        dspark.export(tmp_path, format="speculators", out=tmp_path / "exported")


def test_training_goes_on_and_ends_in_a_comparison(cli, large, small_drafter, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    options = ["--model", large, "--prompts", prompts, "--max-tokens", 40]
    status, stdout, _ = cli("train", *options, "--init", small_drafter, "--out", tmp_path / "moved")
    heading, *rows = stdout.splitlines()[-4:]
    assert status == 0 and heading.split() == ["Accepted", "length", "Greedy", "Temperature", "1"]
    assert [row[:24].strip() for row in rows] == ["new drafter", "starting point", "copying"]
    assert f"| starting point | {' | '.join(rows[1].split()[2:])} |" in (tmp_path / "moved/README.md").read_text()
    # A drafter that has moved is an ordinary one to go on from.
    status, stdout, stderr = cli("train", *options, "--init", tmp_path / "moved", "--out", tmp_path / "on", "--json")
    assert status == 0 and "moving" not in stderr
    assert json.loads(stdout)["comparison"]["starting point"]["greedy"] == pytest.approx(
        float(rows[0].split()[2]), abs=0.01
    )


def test_a_moved_drafter_may_change_its_length_and_still_resume(large, small_drafter, tmp_path, train_until):
    options = {"prompts": PROMPTS, "init": small_drafter, "num_drafts": 3, "minutes": 1e9, "max_tokens": 12}
    train_until(2, large, out=tmp_path, **options)
    assert len(dspark.train(large, out=tmp_path, **options)["acceptance_by_position"]) == 3


def test_a_killed_run_resumes_without_the_other_model(model, large, small_drafter, tmp_path, monkeypatch, train_until):
    monkeypatch.setattr(fit, "_CHECKPOINT_SECONDS", 0)
    other = shutil.copytree(model, tmp_path / "other")
    options = {"prompts": PROMPTS, "init": small_drafter, "init_model": other, **FOREVER}
    whole = dspark.train(large, out=tmp_path / "whole", **options)
    train_until(3, large, out=tmp_path / "killed", **options)
    shutil.rmtree(other)
    assert dspark.train(large, out=tmp_path / "killed", **options)["comparison"] == whole["comparison"]
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "killed")]
    assert weights[0] == weights[1]


def test_mistakes_are_refused_before_any_work(model, large, small_drafter, tmp_path):
    def refused(target, message, **options):
        with pytest.raises(InvalidArgument, match=message):
            dspark.train(target, out=tmp_path / "out", prompts=PROMPTS, **options)
        assert not (tmp_path / "out" / "run").exists()

    refused(large, "give init too", init_model=model)
    refused(model, "leave out init_model", init=small_drafter, init_model=model)
    refused(large, "not trained for .*hidden_size is 48.*--init-model", init=small_drafter, init_model=large)
    lost = shutil.copytree(small_drafter, tmp_path / "lost")
    ours = json.loads((lost / "config.json").read_text())["dspark"]
    for target in (None, str(tmp_path / "gone")):
        edit_json(lost / "config.json", dspark=ours | {"target": target})
        refused(large, "--init-model", init=lost)
    foreign = shutil.copytree(large, tmp_path / "foreign")
    tokenizer_of([chr(32 + index) for index in range(256)]).save(str(foreign / "tokenizer.json"))
    refused(foreign, "another tokenizer", init=small_drafter)
