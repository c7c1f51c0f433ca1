"""Drafters that a torch target carries in its own checkpoint: MTP heads, and DeepSeek-V4's DSpark drafter."""

import functools
import json
import shutil
import warnings

import own_heads
import pytest
import torch
import transformers
from own_heads import HEAD_SHARD, MTP_FAMILIES
from safetensors.torch import load_file, save_file
from toys import FIXTURES, edit_json, greedy
from transformers.cache_utils import MtpCache
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.modeling_layers import MtpModel
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import dspark
from dspark._generation.llm import pipeline_of
from dspark._support.targets import Segment
from dspark._torch import drafters
from dspark._torch.drafters import deepseek_v4, quantized
from dspark._torch.drafters.checkpoint import Checkpoint
from dspark._torch.target import TorchTarget
from dspark.errors import InvalidArgument

V4 = "deepseek_v4"
TEXT = [token * token * 37 % 61 for token in range(1, 65)]
ROUNDS = [{4: 3, 0: 36}, {4: 1, 0: 4}, {0: 1, 4: 4}, {4: 2}, {4: 6, 0: 2}, {4: 1, 0: 1}]
"""How many rows each slot keeps in each round. Slot 4 grows past a window of 8, and slot 0 starts beyond it."""

assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(kind, **options):
        folder = tmp_path_factory.mktemp(kind)
        return own_heads.save_deepseek_v4(folder) if kind == V4 else own_heads.save_mtp(folder, kind, **options)

    return save


@pytest.fixture
def copied(saved, tmp_path):
    return lambda kind: shutil.copytree(saved(kind), tmp_path / "model")


def target_of(folder, **options):
    return TorchTarget(own_heads.load(folder, **options))


def edit_head(folder, edit):
    """Replaces the drafter's tensors by what `edit` makes of them."""
    tensors = edit({name: tensor.clone() for name, tensor in load_file(folder / HEAD_SHARD).items()})
    save_file(tensors, folder / HEAD_SHARD)
    index = folder / "model.safetensors.index.json"
    others = {name: file for name, file in json.loads(index.read_text())["weight_map"].items() if file != HEAD_SHARD}
    edit_json(index, weight_map=others | dict.fromkeys(tensors, HEAD_SHARD))


def drafts_of_rounds(target, drafter, text):
    """Yields a context's length with its greedy draft's tokens, logits and confidence, over several rounds.

    The text goes on whatever was drafted, so nearly every draft is rejected.
    """
    features = target.forward([Segment(0, 0, text, 0)], drafter.layer_ids)[1]
    tokens, lengths = torch.tensor(text), dict.fromkeys(ROUNDS[0], 0)
    for kept in ROUNDS:
        slots, positions = list(kept), [lengths[slot] for slot in kept]
        rows = [row for slot in kept for row in range(lengths[slot], lengths[slot] + kept[slot])]
        drafter.extend(slots, features[rows], list(kept.values()), tokens=tokens[rows], positions=positions)
        lengths |= {slot: lengths[slot] + count for slot, count in kept.items()}
        anchors = tokens[[lengths[slot] for slot in slots]]
        drafter.propose(slots, anchors + 1 & 31, greedy())  # A draft from other anchors must leave no trace.
        draft = drafter.propose(slots, anchors, greedy())
        for index, slot in enumerate(slots):
            yield lengths[slot], draft.tokens[index].tolist(), draft.logits[index], draft.confidence[index]
    drafter.release(list(lengths))


class MtpReference:
    """transformers' `MtpModel`, which reads the whole text afresh for each chain."""

    def __init__(self, folder):
        self.model = model = own_heads.load(folder)
        config = model.config.get_text_config()
        # transformers looks for the head only at the published models' depths, and some configs do not describe it.
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}.*", "mtp"]
        config.num_mtp_layers = 1
        for key in ("layer_types", "mlp_layer_types"):
            if getattr(config, key, None) and not getattr(config, f"mtp_{key}", None):
                setattr(config, f"mtp_{key}", getattr(config, key)[-1:])
        self.head = MtpModel.from_pretrained(model).eval()
        # transformers serves no head with indexed attention. `MtpCache` shifts the positions that it indexes.
        self.cache_class = transformers.DynamicCache if hasattr(config, "index_topk") else MtpCache
        if config.model_type == "glm_moe_dsa":  # Its layers also return the tokens that they attended to.
            self.head.layers[0].mtp_block.register_forward_hook(lambda _, __, output: output[0])

    @torch.no_grad()
    def chain(self, text, count):
        """Returns the greedy drafts after the text, whose last token is the anchor, and their logits."""
        states = self.model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states[-1]
        tokens, positions = torch.tensor([text[1:]]), torch.arange(1, len(text))[None]
        cache, logits = self.cache_class(config=self.head.config), []
        for _ in range(count):
            states = self.head.forward_layer(0, states, positions, cache, input_ids=tokens)[:, -1:]
            logits.append(self.head.shared_head(states)[0, 0])
            tokens, positions = logits[-1].argmax().view(1, 1), positions[:, -1:] + 1
        return [int(row.argmax()) for row in logits], torch.stack(logits)


def check_mtp(folder, reference):
    target = target_of(folder)
    assert drafters.find(target) == "mtp"
    for length, tokens, logits, _ in drafts_of_rounds(target, drafters.load(target), TEXT):
        expected_tokens, expected_logits = reference.chain(TEXT[: length + 1], 3)
        assert tokens == expected_tokens
        assert_close(logits, expected_logits)


@pytest.mark.parametrize("kind", MTP_FAMILIES)
def test_an_mtp_head_matches_transformers(saved, kind):
    check_mtp(saved(kind), MtpReference(saved(kind)))


@pytest.mark.parametrize("name", ["qwen3.5-mtp", "qwen3.5-moe-mtp", "qwen3.6-moe-mtp"])
def test_qwens_head_matches_speculators(name):
    """The last of these stores its experts stacked."""
    folder = FIXTURES.parent / "chains" / name
    target, expected = target_of(folder), load_file(folder / "expected.safetensors")
    drafter, tokens, start = drafters.load(target, num_drafts=7), expected["tokens"], 0
    features = target.forward([Segment(0, 0, tokens.tolist(), 0)], drafter.layer_ids)[1]
    for end, logits in zip(expected["lengths"].tolist(), expected["logits"], strict=True):
        drafter.extend([0], features[start:end], [end - start], tokens=tokens[start:end], positions=[start])
        assert_close(drafter.propose([0], tokens[end, None], greedy()).logits[0], logits)
        start = end


def test_fp8_blocks_give_the_drafts_of_the_numbers_that_they_stand_for(saved):
    check_mtp(saved("deepseek_v3", fp8=True), MtpReference(saved("deepseek_v3")))


def test_a_scale_for_each_row_is_read():
    weight, scale = torch.randn(3, 5).to(torch.float8_e4m3fn), torch.rand(3, 1)
    expanded = quantized.expand({"a.weight": weight, "a.weight_scale": scale}, (128, 128), torch.float32)
    assert_close(expanded, {"a.weight": weight.float() * scale})


def test_mtp_1_takes_one_pass_a_round_over_only_the_new_rows(saved):
    target = target_of(saved("deepseek_v3"))
    drafter, passes = drafters.load(target, num_drafts=1), []
    drafter._head._layer.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape[1]))
    for position, count in ((0, 40), (40, 2), (42, 1)):
        tokens = torch.tensor(TEXT[:count])
        drafter.extend([0], torch.randn(count, 48), [count], tokens=tokens, positions=[position])
        assert drafter.propose([0], torch.tensor([5]), greedy()).tokens.shape == (1, 1)
    assert passes == [39, 1, 3, 2]


@pytest.mark.parametrize(
    ("kind", "numbers"), [("deepseek_v3", 32 + 8), ("glm4_moe", 2 * 2 * 16), ("glm_moe_dsa", 32 + 8 + 16)]
)
def test_token_bytes_is_what_the_heads_cache_holds(saved, kind, numbers):
    assert drafters.load(target_of(saved(kind))).token_bytes == 4 * numbers


@pytest.mark.parametrize("num_drafts", [None, 2])
def test_deepseek_v4s_drafter_matches_mlx_vlm(saved, num_drafts):
    target, recorded = target_of(saved(V4)), load_file(own_heads.V4_RECORDING)
    assert drafters.find(target) == "dspark"
    drafter = drafters.load(target, num_drafts)
    for length, tokens, logits, confidence in drafts_of_rounds(target, drafter, recorded["text"].tolist()):
        place = (length - 1, slice(num_drafts))
        assert tokens == recorded["tokens"][place].tolist()
        assert_close(logits, recorded["logits"][place])
        assert_close(confidence, recorded["confidence"][place])


def test_the_published_config_of_deepseek_v4_is_understood(shared):
    path = shared / "configs" / "DeepSeek-V4-Flash-0731.json"
    config = transformers.AutoConfig.from_pretrained(path)
    shapes = own_heads.v4_drafter_shapes(json.loads(path.read_text()))
    settings = deepseek_v4.Settings.read(config, Checkpoint(path.parent, dict.fromkeys(shapes, HEAD_SHARD)))
    assert settings == deepseek_v4.Settings(stages=3, block_size=5, noise_token=128799, layer_ids=[40, 41, 42])
    with torch.device("meta"):
        backbone = transformers.AutoModel.from_config(deepseek_v4.backbone_config(config, settings.stages))
        tensors, _ = deepseek_v4.sort_tensors({name: torch.empty(shape) for name, shape in shapes.items()})
    held = sum(tensor.numel() for name, tensor in backbone.state_dict().items() if name != "embed_tokens.weight")
    assert held == sum(tensor.numel() for tensor in tensors.values())
    assert backbone.rotary_emb.rope_type["main"] == "default" and len(backbone.rotary_emb.main_inv_freq) == 32


@pytest.mark.parametrize("kind", ["deepseek_v3", V4])
def test_experts_stay_quantised_if_the_targets_are(saved, kind, monkeypatch):
    """transformers' quantised experts need a GPU to run, so this only loads them."""
    folder = saved(V4) if kind == V4 else saved(kind, fp8=True, hidden_size=64, moe_intermediate_size=32)
    target, stored = target_of(folder), load_file(folder / HEAD_SHARD)
    target.model.model.unused = FP8Experts(target.config, block_size=(32, 32))
    quantization = transformers.AutoConfig.from_pretrained(folder).quantization_config
    target.model.config.quantization_config = transformers.FineGrainedFP8Config.from_dict(quantization)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(drafters.MtpDrafter, "_measure_token_bytes", lambda *_: 0)
    drafter = drafters.load(target)
    if kind == V4:
        layer, names = drafter._backbone.layers[1], ["mtp.1.ffn.experts.3.w2.weight", "mtp.1.ffn.experts.3.w2.scale"]
    else:
        weight = "model.layers.2.mlp.experts.3.down_proj.weight"
        layer, names = drafter._head._layer, [weight, f"{weight}_scale_inv"]
    for held, name in zip((layer.mlp.experts.down_proj, layer.mlp.experts.down_proj_scale_inv), names, strict=True):
        assert held.dtype == stored[name].dtype and held[3].view(torch.uint8).equal(stored[name].view(torch.uint8))
    assert type(layer.mlp.shared_experts.up_proj) is torch.nn.Linear


def llms(folder, **options):
    """Returns an LLM with no drafter, and one with the model's own."""
    plain = dspark.LLM(folder, runtime="torch", drafter=None, threads=1, **options)
    target = pipeline_of(plain).model.target
    drafter = drafters.load(target)
    schedule = f"fixed:{drafter.num_drafts}"
    return plain, dspark.LLM(target.model, drafter=drafter, schedule=schedule, prefix_cache=True, threads=1)


@pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe", "qwen3_5", V4])
def test_greedy_and_seeded_text_equal_plain_decoding(saved, kind):
    plain, drafting = llms(saved(kind))
    batches = [[TEXT[:40]], [[*TEXT[:38], 9, 4], [7], TEXT[:40]]]
    seeded = dspark.SamplingParams(temperature=3, seed=5, max_tokens=12)
    accepted = 0
    for params in (greedy(12), seeded):
        for prompts in batches:
            answers = drafting.generate(prompts, params, trace=True)
            assert [each.token_ids for each in answers] == [each.token_ids for each in plain.generate(prompts, params)]
            accepted += sum(each.accepted for answer in answers for each in answer.trace.rounds)
    assert accepted and drafting.engine.usage()["drafter_failures"] == 0


@pytest.mark.parametrize("kind", ["deepseek_v3", V4])
def test_the_drafts_in_a_trace_are_the_references(saved, kind):
    recorded = load_file(own_heads.V4_RECORDING)
    prompt, (_, llm) = recorded["text"][:40].tolist(), llms(saved(kind))
    reference = None if kind == V4 else MtpReference(saved(kind))
    for _ in range(2):  # The second request shares its whole prompt with the first.
        (answer,) = llm.generate(prompt, greedy(12), trace=True)
        assert len(answer.trace.rounds) > 4
        for each in answer.trace.rounds:
            text = prompt + answer.token_ids[: each.position]
            expected = reference.chain(text, 3)[0] if reference else recorded["tokens"][len(text) - 2].tolist()
            assert each.drafts == expected


@pytest.mark.parametrize("kind", ["deepseek_v3", V4])
def test_a_model_at_16_bits_drafts_and_outlives_its_files(copied, kind):
    folder = copied(kind)
    _, llm = llms(folder, dtype="bfloat16")
    (before,) = llm.generate(TEXT[:9], greedy(6), trace=True)
    with open(folder / HEAD_SHARD, "r+b") as file:
        file.write(bytes((folder / HEAD_SHARD).stat().st_size))
    (after,) = llm.generate(TEXT[:9], greedy(6), trace=True)
    assert before.trace.rounds and [each.drafts for each in after.trace.rounds] == [
        each.drafts for each in before.trace.rounds
    ]
    assert llm.engine.usage()["drafter_failures"] == 0


def test_the_head_comes_with_a_model_that_is_given_by_id(saved, local_hub):
    local_hub.publish("owner/model", saved("deepseek_v3"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # The head's tensors are not "tensors that config.json does not account for".
        llm = dspark.LLM("owner/model", runtime="torch", drafter=None)
    assert drafters.load(pipeline_of(llm).model.target).num_drafts == 3
    model = transformers.AutoModelForCausalLM.from_pretrained("owner/model", local_files_only=True)
    assert drafters.load(TorchTarget(model)).num_drafts == 3


def check_refused(target, message):
    assert drafters.find(target) is None
    with pytest.raises(InvalidArgument, match=message):
        drafters.load(target)


@pytest.mark.parametrize("kind", ["deepseek_v3", V4])
def test_a_copy_without_the_tensors_has_no_drafter(copied, kind):
    folder = copied(kind)
    target = target_of(folder)
    (folder / HEAD_SHARD).unlink()
    check_refused(target, "holds no .* fine-tunes")
    target.model.name_or_path = ""
    check_refused(target, "none were found for this model")


def test_other_families_are_refused_by_name(tiny, copied):
    check_refused(TorchTarget(tiny("llama")), "no MTP head for llama models, only for deepseek_v3")
    folder = copied(V4)
    target = target_of(folder)
    target.config.dspark_target_layer_ids = [1, 3]
    check_refused(target, r"dspark_target_layer_ids in .*config\.json must be an integer from 0 to 2")
    edit_head(folder, lambda _: {"mtp.0.e_proj.weight": torch.zeros(1)})
    check_refused(target, "V4's earlier MTP head")
    target.config.model_type = "deepseek_v41"
    check_refused(target, r"V4\.1")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("self_attn.o_proj.weight", None, "lacks layers.0.self_attn.o_proj.weight"),
        ("mlp.experts.3.up_proj.weight", None, "cannot be loaded"),
        ("hnorm.weight", None, "lacks model.layers.2.hnorm.weight"),
        ("self_attn.o_proj.weight", torch.zeros(2, 2), r"of shape \[2, 2\], and not \[48, 48\]"),
        ("eh_proj.weight", torch.zeros(48, 48), r"of shape \[48, 48\], and not \[48, 96\]"),
        ("self_attn.extra.weight", torch.zeros(2), "has no use for"),
        ("self_attn.o_proj.weight", torch.zeros(48, 48, dtype=torch.int8), "not as FP8 or MXFP4"),
        ("self_attn.o_proj.qweight", torch.zeros(48, 6, dtype=torch.int32), "not as FP8 or MXFP4"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(copied, name, tensor, message):
    folder, changed = copied("deepseek_v3"), {f"model.layers.2.{name}": tensor}
    edit_head(folder, lambda old: {key: each for key, each in (old | changed).items() if each is not None})
    with pytest.raises(InvalidArgument, match=message):
        drafters.load(target_of(folder))


@pytest.mark.parametrize(("kind", "most"), [("deepseek_v3", 64), (V4, 5)])
def test_bad_arguments_are_refused(saved, kind, most):
    target = target_of(saved(kind))
    with pytest.raises(InvalidArgument, match=f"num_drafts must be an integer from 1 to {most}"):
        drafters.load(target, most + 1)
    drafter = drafters.load(target)
    features = torch.zeros(1, len(drafter.layer_ids) * target.hidden_size)
    with pytest.raises(InvalidArgument, match="slot 2 holds 0 tokens"):
        drafter.extend([2], features, [1], tokens=torch.tensor([1]), positions=[32])
