"""vLLM's own loaders on our exports, and our plugin under vLLM's own objects. Its whole engine needs a GPU."""

import dataclasses
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.spec_decode import init_speculator
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

import dspark
from dspark._generation.engine import Request
from dspark._generation.llm import pipeline_of

CPU, SLOTS, LAYERS = torch.device("cpu"), 3, (2, 11, 20, 29)


def configure(target, **speculative):
    options = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": SLOTS, "enforce_eager": True}
    return EngineArgs(model=str(target), speculative_config=speculative, **options).create_engine_config()


@pytest.fixture(scope="module")
def one_rank(smol_folder, tmp_path_factory):
    with set_current_vllm_config(configure(smol_folder, method="dspark_rust")):
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('ranks')}/store", 0, "gloo")
        distributed.initialize_model_parallel()


@pytest.mark.parametrize("form", ["deepspec", "speculators"])
def test_vllm_loads_the_export_whole(smol_folder, exports, one_rank, form):
    config = configure(smol_folder, method="dspark", model=str(exports[form]), num_speculative_tokens=7)
    spec = config.speculative_config
    assert get_eagle3_aux_layers_from_config(spec) == LAYERS and spec.speculator_config.sample_from_anchor
    with set_current_vllm_config(config):
        model = initialize_model(config, model_config=spec.draft_model_config)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan if parameter.is_floating_point() else -1)
        # The loader raises at a tensor that it has no place for.
        model.load_weights(get_model_loader(config.load_config).get_all_weights(spec.draft_model_config, model))
    # vLLM's DSpark never reads this placeholder, which it inherits from DFlash.
    parameters = {name: value for name, value in model.named_parameters() if name != "model.mask_embedding"}
    unloaded = [name for name, value in parameters.items() if value.isnan().any() or (value == -1).all()]
    assert unloaded == [] and model.model.confidence_head is not None
    stored = load_file(exports[form] / "model.safetensors")
    sizes = [tensor.numel() for name, tensor in stored.items() if name != "t2d"]
    assert sum(parameter.numel() for parameter in parameters.values()) == sum(sizes)
    windows = [(layer.self_attn.sliding_window, layer.self_attn.causal) for layer in model.model.layers]
    assert windows == [(256 if form == "speculators" else None, False)] * 2


@dataclasses.dataclass
class Script:
    """A request as our engine decoded it, with the drafts after every token, and how far vLLM's side has come."""

    name: str
    tokens: list
    features: torch.Tensor
    rounds: dict
    known: int
    computed: int = 0
    drafts: list = dataclasses.field(default_factory=list)


@pytest.fixture(scope="module")
def record(smol):
    questions = [
        "Write a Python function that adds two numbers.",
        "Count to twenty.",
        "Why is ice cold?",
        "Say a poem.",
    ]
    prompts = [smol.tokenizer.encode_chat(question) for question in questions]
    params = dspark.SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)
    engine = pipeline_of(smol).new_engine(lambda survival, _: [0] * len(survival))
    caller = engine.caller("inline", trace=True, keep_features=True)
    finished = sorted(caller.run([Request(prompt, params) for prompt in prompts], 4), key=lambda pair: pair[0])

    def script(index, deltas):
        tokens = prompts[index] + [token for delta in deltas for token in delta.token_ids]
        features = torch.from_numpy(np.concatenate([delta._features for delta in deltas])).view(len(tokens) - 1, -1)
        rounds = dict(enumerate((each for delta in deltas for each in delta._trace), len(prompts[index]) + 1))
        return Script(f"request {index}", tokens, features, rounds, len(prompts[index]))

    return lambda: list(itertools.starmap(script, finished))


def admit(speculator, slot, script):
    fields = dict.fromkeys(field.name for field in dataclasses.fields(NewRequestData))
    speculator.add_request(slot, NewRequestData(**fields | {"req_id": script.name, "num_computed_tokens": 0}))
    script.computed, script.drafts = 0, []


def step(speculator, running, temperature=0.0):
    """One step of the model runner over (slot, script) pairs. Returns the drafts, and how many were rejected."""
    ids, positions, features, sampled, rejected = [], [], [], [], []
    last_sampled, next_prefill = torch.zeros(SLOTS, 1, dtype=torch.long), torch.zeros(1, SLOTS, dtype=torch.int32)
    for slot, script in running:
        start, end = script.computed, min(script.known, script.computed + 16)
        kept = len(
            list(
                itertools.takewhile(
                    lambda pair: pair[0] == pair[1], zip(script.drafts, script.tokens[end:], strict=False)
                )
            )
        )
        ids.append(script.tokens[start:end] + script.drafts)
        positions += range(start, start + len(ids[-1]))
        features += [
            script.features[start : end + kept],
            torch.randn(len(script.drafts) - kept, script.features.shape[1]),
        ]
        sampled.append(1 + kept if end == script.known else 0)
        rejected.append(len(script.drafts) - kept)
        script.computed, script.known = end + kept, script.known + sampled[-1]
        (last_sampled[:, 0] if sampled[-1] else next_prefill[0])[slot] = script.tokens[script.computed]
    padded = torch.nn.functional.pad(torch.cat(features), (0, 0, 0, 5))
    batch = dataclasses.replace(
        InputBatch.make_dummy(len(running), len(positions), InputBuffers(SLOTS, 256, CPU)),
        idx_mapping=torch.tensor([slot for slot, _ in running]),
        query_start_loc=torch.tensor([0, *itertools.accumulate(map(len, ids))], dtype=torch.int32),
        input_ids=torch.tensor([*itertools.chain(*ids), *[0] * 5], dtype=torch.int32),
        positions=torch.tensor(positions + [0] * 5),
    )
    counts = (torch.tensor(each, dtype=torch.int32) for each in (sampled, rejected))
    sampling = torch.full((SLOTS,), temperature), torch.tensor([-5, 6, 7])
    drafts = speculator.propose(
        batch,
        {},
        {},
        padded,
        list(padded.chunk(4, -1)),
        *counts,
        last_sampled,
        next_prefill,
        *sampling,
        num_speculative_tokens=7,
    )
    for (_, script), row, count in zip(running, drafts.tolist(), sampled, strict=True):
        script.drafts = row if count else []
    return drafts, sum(rejected)


def dummy_run(speculator):
    batch, states = InputBatch.make_dummy(SLOTS, 20, InputBuffers(SLOTS, 256, CPU)), torch.randn(20, 576)
    ones = torch.ones(SLOTS, dtype=torch.int32)
    speculator.propose(
        input_batch=batch,
        attn_metadata=None,
        slot_mappings=None,
        last_hidden_states=states,
        aux_hidden_states=[states] * 4,
        num_sampled=ones,
        num_rejected=0 * ones,
        last_sampled=ones[:, None].long(),
        next_prefill_tokens=ones[None],
        temperature=ones.float(),
        seeds=ones.long(),
        dummy_run=True,
        skip_attn_for_dummy_run=True,
        is_profile=True,
    )


def test_the_plugins_drafts_equal_our_engines(smol, smol_folder, record):
    config = configure(smol_folder, method="dspark_rust")
    assert get_eagle3_aux_layers_from_config(config.speculative_config) == LAYERS
    assert config.speculative_config.uses_aux_hidden_states and config.num_speculative_tokens == 7
    speculator, order = init_speculator(config, CPU, None), random.Random(0)
    waiting, slots, compared, rejections = record(), {}, 0, 0
    for turn in itertools.count():
        if turn in (5, 11):
            waiting.append(slots.pop(order.choice(list(slots))))
        for slot in set(range(SLOTS)) - slots.keys():
            if waiting:
                admit(speculator, slot, slots.setdefault(slot, waiting.pop(0)))
        if not slots:
            break
        if turn % 7 == 0:
            dummy_run(speculator)
        running = order.sample(list(slots.items()), max(1, len(slots) - turn % 2))
        rejections += step(speculator, running)[1]
        for row, (slot, script) in enumerate(running):
            if script.drafts:
                expected, compared = script.rounds[script.known], compared + 1
                assert script.drafts == expected.drafts
                survival = speculator.draft_token_confidence_probs[row].cumprod(0)
                np.testing.assert_allclose(
                    survival, pipeline_of(smol).calibration.survival([expected.confidence])[0], atol=1e-5
                )
            if script.known + 12 > len(script.tokens):
                speculator.on_requests_finished({slots.pop(slot).name})
    assert compared > 30 and rejections > 30 and not speculator._slots


def test_sampled_drafts_come_with_their_distribution_and_agree_between_ranks(smol_folder, record):
    config, results = configure(smol_folder, method="dspark_rust", draft_sample_method="probabilistic"), []
    for _ in range(2):
        speculator, running = init_speculator(config, CPU, None), list(zip((2, 0), record(), strict=False))
        for slot, script in running:
            admit(speculator, slot, script)
        drafts = [step(speculator, running, 1.5)[0] for _ in range(5)][-1]
        q = speculator.draft_logits.values[[2, 0]].softmax(-1)
        assert q.gather(-1, drafts[..., None]).min() > 0 and not torch.equal(q.argmax(-1), drafts)
        results.append(drafts.tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_speculative_tokens": 9}, "proposes 7 tokens"), ({"speculator_options": {"cache": 1}}, "not cache")],
)
def test_bad_options_are_named(smol_folder, options, message):
    with pytest.raises(ValueError, match=message):
        configure(smol_folder, method="dspark_rust", **options)


def test_the_drafter_is_read_at_its_revision(smol_folder, exports, local_hub):
    local_hub.publish("owner/drafter", exports["deepspec"])
    local_hub.publish("owner/drafter", exports["speculators"], "windowed")
    config = configure(smol_folder, method="dspark_rust", model="owner/drafter", revision="windowed")
    init_speculator(config, CPU, None)
    (snapshot,) = Path(constants.HF_HUB_CACHE).glob("models--owner--drafter/snapshots/*")
    assert (snapshot / "config.json").read_bytes() == (exports["speculators"] / "config.json").read_bytes()
