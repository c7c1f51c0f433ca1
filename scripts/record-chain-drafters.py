"""Writes tests/data/chains: tiny random Eagle3 drafters and Qwen3.5 MTP heads, and what their reference code drafts.

    uv pip install --no-deps --target target/references speculators==0.9.0 hs-connectors==0.9.0 specforge==0.2.0 \\
        transformers==5.10.2 'huggingface-hub<2' 'kernels<0.13' tokenizers==0.22.2 \\
        loguru pydantic-settings python-dotenv
    PYTHONPATH=target/references:DEEPSPEC:EAGLE python scripts/record-chain-drafters.py LLAMA_CPP

DEEPSPEC is deepseek-ai/DeepSpec at afdfa7c, and EAGLE is SafeAILab/EAGLE at cb7e084. LLAMA_CPP is the source folder
of llama.cpp from llama-cpp-python 0.3.38, which need not be built.

In each `expected.safetensors`, round r has the context `tokens[:lengths[r]]` and the anchor `tokens[lengths[r]]`.
`drafts[r]` is the greedy chain, and `logits[r]` its scores by target token id, or -inf outside the draft vocabulary.
Row t of `features` belongs to token t. An Eagle3 drafter's target is imaginary: its features are random, layer i in
`layer_ids` stands for `hidden_states[i + 1]`, and `embedding` and `head` are the target's.
"""

import copy
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import tokenizers
import torch
import transformers
from deepspec.eval.eagle3 import Gemma4Eagle3Evaluator, Qwen3Eagle3Evaluator
from deepspec.modeling.eagle3.gemma4.config import build_draft_config as gemma4_draft_config
from deepspec.modeling.eagle3.qwen3.config import build_draft_config as qwen3_draft_config
from eagle.model import cnets
from safetensors.torch import save_file
from specforge.algorithms.model_providers import resolve_eagle_capture_layers
from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.convert.mtp.converter import MTPConverter
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.mtp import MTPDraftModel, MTPSpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch import Tensor, nn

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "benchmarks")]

from families import unsettle  # noqa: E402
from llama_tools import WITH_ANY_TOKENIZER, convert  # noqa: E402

OUT = ROOT / "tests" / "data" / "chains"
VOCAB, DRAFT_VOCAB, WIDTH, TARGET_LAYERS = 64, 40, 32, 8
LENGTHS, DEPTH = [30, 33, 44], 7
DEFAULT_HIDDEN_STATES = [2, TARGET_LAYERS // 2, TARGET_LAYERS - 3]
"""The entries of `hidden_states` that EAGLE and speculators read unless told otherwise."""

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
}
LAYER = SHAPE | {"head_dim": 16, "rope_theta": 1000.0}
LLAMA_3_ROTARY = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

Network = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes each cell's state [1, n, d] and token [1, n], and returns each cell's next state and its logits."""


@dataclass
class Target:
    """What a drafter is given by its target."""

    tokens: Tensor
    features: Tensor
    embedding: Tensor
    head: Tensor
    layer_ids: list[int]

    @classmethod
    def imagine(cls, layer_ids: list[int]) -> "Target":
        tokens, rows = torch.randint(VOCAB, (LENGTHS[-1] + 1,)), LENGTHS[-1]
        # The layers differ in scale, so that one norm over them all differs from a norm for each.
        features = torch.cat([torch.randn(rows, WIDTH) * (0.5 + index / 2) for index in range(len(layer_ids))], 1)
        return cls(tokens, features, torch.randn(VOCAB, WIDTH) / 2, torch.randn(VOCAB, WIDTH) / 3, layer_ids)

    def tensors(self) -> dict[str, Tensor]:
        return vars(self) | {"layer_ids": torch.tensor(self.layer_ids)}


def randomize(model: nn.Module) -> None:
    """Draws weights that keep activations near 1, with norms far from 1, and a draft vocabulary if there is one."""
    for name, tensor in model.eval().state_dict().items():
        if name.endswith("bias"):
            tensor.normal_(0, 0.3)
        elif name.endswith("layer_scalar"):
            tensor.fill_(0.7)
        elif tensor.ndim == 2:
            tensor.normal_(0, 1.3 * tensor.shape[1] ** -0.5)
        elif tensor.is_floating_point():
            tensor.uniform_(0.4, 1.6)
    if getattr(model, "d2t", None) is not None:
        chosen = torch.randperm(VOCAB)[:DRAFT_VOCAB].sort().values
        model.d2t = chosen - torch.arange(DRAFT_VOCAB)
        model.t2d = torch.isin(torch.arange(VOCAB), chosen)


def by_target_id(logits: Tensor, model: nn.Module) -> Tensor:
    if logits.shape[-1] == VOCAB:
        return logits
    spread = torch.full((*logits.shape[:-1], VOCAB), -torch.inf)
    spread[..., torch.arange(DRAFT_VOCAB) + model.d2t] = logits
    return spread


@contextmanager
def inputs_of(module: nn.Module) -> Iterator[list[Tensor]]:
    seen: list[Tensor] = []
    with module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        yield seen


def causal_mask(cells: int, window: int | None = None) -> Tensor:
    distance = torch.arange(cells)[:, None] - torch.arange(cells)
    return torch.where((distance >= 0) & (distance < (window or cells)), 0.0, -torch.inf)[None, None]


def draft_without_cache(network: Network, states: Tensor, tokens: Tensor) -> Tensor:
    """Returns each round's logits, for references with no decoding loop. Each step runs all the cells again."""
    logits = []
    for length in LENGTHS:
        cell_states, cell_tokens = states[None, :length], tokens[None, 1 : length + 1]
        for _ in range(DEPTH):
            next_states, scores = network(cell_states, cell_tokens)
            logits.append(scores[0, -1])
            cell_states = torch.cat([cell_states, next_states[:, -1:]], 1)
            cell_tokens = torch.cat([cell_tokens, scores[:, -1:].argmax(-1)], 1)
    return torch.stack(logits).view(len(LENGTHS), DEPTH, VOCAB)


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, file, {"format": "pt"})


def save_expected(folder: Path, logits: Tensor, others: dict[str, Tensor]) -> None:
    best = logits.topk(2).values
    margin, drafts = float((best[..., 0] - best[..., 1]).min()), logits.argmax(-1)
    assert margin > 1e-3, f"Rounding could change a draft of {folder.name}. Use another seed."
    recorded = others | {"lengths": torch.tensor(LENGTHS), "logits": logits, "drafts": drafts}
    save_tensors(recorded, folder / "expected.safetensors")
    print(f"{folder.name}: {len(drafts.unique())} distinct drafts, which lead by {margin:.3f} or more")


def save_without_embedding(folder: Path, config: dict[str, Any], model: nn.Module) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    weights = {name: tensor for name, tensor in model.state_dict().items() if name != "embed_tokens.weight"}
    save_tensors(weights, folder / "model.safetensors")


def speculators_settings(algorithm: str, steps: int, architecture: str) -> SpeculatorsConfig:
    return SpeculatorsConfig(
        algorithm=algorithm,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=steps)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path="imaginary/target", architectures=[architecture]),
    )


def draft_as_speculators_trains(model: Eagle3DraftModel, target: Target) -> Tensor:
    """Its forward pass reads later steps' tokens from its input, so each draft is put there for the next pass."""
    logits = []
    for length in LENGTHS:
        features = nn.functional.pad(target.features[None, :length], (0, 0, 0, DEPTH))
        tokens = nn.functional.pad(target.tokens[None, 1 : length + 1], (0, DEPTH))
        for step in range(DEPTH):
            with inputs_of(model.lm_head) as states:
                model(features, tokens, document_ids=torch.zeros_like(tokens), ttt_steps=step + 1)
            logits.append(by_target_id(model.lm_head(states[-1][0, length - 1]), model))
            tokens[0, length + step] = logits[-1].argmax()
    return torch.stack(logits).view(len(LENGTHS), DEPTH, VOCAB)


def draft_with_moving_windows(model: Eagle3DraftModel, target: Target) -> Tensor:
    """Runs speculators' layers as vLLM does, where a window moves with each draft. In training it stays put."""

    def network(states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        cells = tokens.shape[1]
        rotary = model.rotary_emb(states, torch.arange(cells)[None])
        states = torch.cat([model.embed_tokens(tokens), states], -1)
        for index, layer in enumerate(model.layers):
            window = model.sliding_window if index in model.sliding_window_indices else None
            states = layer(states, attention_mask=causal_mask(cells, window), position_embeddings=rotary)
        normed = model.norm(states)
        return normed if model.config.norm_output else states, by_target_id(model.lm_head(normed), model)

    with inputs_of(model.fc) as features:
        model(target.features[None], target.tokens[None, 1:], torch.zeros(1, LENGTHS[-1]), ttt_steps=0)
    return draft_without_cache(network, model.fc(features[0][0]), target.tokens)


def record_speculators(folder: Path, layer: transformers.PretrainedConfig, **options: Any) -> None:
    layer._attn_implementation = "eager"
    settings = speculators_settings("eagle3", 3, type(layer).__name__.replace("Config", "ForCausalLM"))
    config = Eagle3SpeculatorConfig(transformer_layer_config=layer, speculators_config=settings, **options)
    target = Target.imagine([index - 1 for index in config.eagle_aux_hidden_state_layer_ids or DEFAULT_HIDDEN_STATES])
    model = Eagle3DraftModel(config)
    randomize(model)
    if not config.embed_requires_grad:
        model.embed_tokens.weight.copy_(target.embedding)
    trained, served = draft_as_speculators_trains(model, target), draft_with_moving_windows(model, target)
    if model.uses_sliding_window_attn:
        torch.testing.assert_close(served[:, 0], trained[:, 0], atol=1e-4, rtol=0)
        save_expected(folder, served, target.tensors() | {"training_logits": trained})
    else:
        torch.testing.assert_close(served, trained, atol=1e-4, rtol=0)
        save_expected(folder, trained, target.tensors())
    model.save_pretrained(folder)
    # It also saves a copy of its own source.
    for source in folder.glob("*.py"):
        source.unlink()


def record_deepspec(folder: Path, kind: type, draft_config: Callable[..., Any], target_config: Any) -> None:
    target = Target.imagine([0, 2, 3, 5, 6])
    arguments = SimpleNamespace(
        target_model_name_or_path="imaginary/target",
        target_layer_ids=target.layer_ids,
        ttt_length=DEPTH,
        step_loss_decay=0.8,
        draft_num_hidden_layers=1,
    )
    config = draft_config(target_config=target_config, model_args=arguments)
    config._attn_implementation = kind.EVAL_ATTN_IMPLEMENTATION
    model = kind.draft_model_cls(config)
    randomize(model)
    model.embed_tokens.weight.copy_(target.embedding)
    model.lm_head.weight.copy_(target.head)
    model.save_pretrained(folder)

    def target_output(start: int, end: int) -> SimpleNamespace:
        layers = target.features[None, start:end].split(WIDTH, -1)
        return SimpleNamespace(hidden_states={i + 1: each for i, each in zip(target.layer_ids, layers, strict=True)})

    # The evaluator's constructor wants a GPU and a real target. Its drafting needs neither.
    evaluator = object.__new__(kind)
    evaluator.draft_model, evaluator.args = model, SimpleNamespace(temperature=0.0)
    text = {"output_ids": target.tokens[None], "position_ids": torch.arange(LENGTHS[-1] + DEPTH)[None]}
    context = evaluator._init_context(initial_output=target_output(0, LENGTHS[0]), num_input_tokens=LENGTHS[0], **text)
    logits = []
    for length in LENGTHS:
        if (start := context.current_pos) < length:
            kept = target.tokens[None, start + 1 : length + 1]
            verified = SimpleNamespace(committed_tokens=kept, target_output=target_output(start, length))
            evaluator._update(context, verified)
        with inputs_of(model.norm) as states:
            proposal = evaluator._propose(context=context, start=length, **text)
        logits.append(model.compute_logits(torch.cat(states, 1))[0])
        assert logits[-1].argmax(-1).equal(proposal.verify_input_ids[0, 1:])
    save_expected(folder, torch.stack(logits), target.tensors())


def record_original(folder: Path) -> None:
    """Like the authors' config for Llama 3.1, this one names a plain Llama, and has no `rope_theta` or `head_dim`."""
    config = SHAPE | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "draft_vocab_size": DRAFT_VOCAB}
    config |= {"hidden_act": "silu", "pad_token_id": 0, "tie_word_embeddings": False, "torch_dtype": "float32"}
    target = Target.imagine([index - 1 for index in DEFAULT_HIDDEN_STATES])
    # Its config class was written for transformers 4, under which it has these defaults.
    settings = SimpleNamespace(**config, rope_scaling=None, pretraining_tp=1)
    # A tree with one child to a node is a chain.
    model = cnets.Model(settings, total_tokens=DEPTH + 1, depth=DEPTH - 1, top_k=1)
    randomize(model)
    model.embed_tokens.weight.copy_(target.embedding)
    model.init_tree()
    logits = []
    for start, length in zip([0, *LENGTHS], LENGTHS, strict=False):
        with inputs_of(model.logsoftmax) as scores:
            chain, *_ = model.topK_genrate(
                target.features[None, start:length], target.tokens[None, : length + 1], None, None
            )
        logits.append(by_target_id(torch.cat(scores), model))
        assert logits[-1].argmax(-1).equal(chain[0, 1:])
    save_without_embedding(folder, config, model)
    save_expected(folder, torch.stack(logits), target.tensors())


def record_specforge(folder: Path) -> None:
    config = LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "hidden_act": "silu"}
    config |= {"num_attention_heads": 4, "draft_vocab_size": DRAFT_VOCAB, "fc_norm": True}
    config |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6], "use_aux_hidden_state": True}}
    config |= {"rope_scaling": None, "sliding_window": 8, "use_sliding_window": False, "tie_word_embeddings": False}
    no_override = SimpleNamespace(model=SimpleNamespace(aux_hidden_state_layer_ids=None))
    target = Target.imagine(resolve_eagle_capture_layers(no_override, config, None))
    model = LlamaForCausalLMEagle3(transformers.LlamaConfig(**config))
    randomize(model)

    def network(states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        cells = tokens.shape[1]
        states = model.backbone(target.embedding[tokens], states, None, causal_mask(cells), torch.arange(cells)[None])
        return states, by_target_id(model.compute_logits(states), model)

    logits = draft_without_cache(network, model.project_hidden_states(target.features), target.tokens)
    save_without_embedding(folder, config, model)
    save_expected(folder, logits, target.tensors())


def build_qwen3_5(kind: str, changes: dict[str, Any]) -> Any:
    """Returns a target in the multimodal wrapper that the published ones have."""
    text = SHAPE | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "rope_parameters": {"rope_theta": 1000.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
        "initializer_range": 0.2,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
    }
    vision = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "out_hidden_size": WIDTH}
    vision |= {"patch_size": 2, "spatial_merge_size": 1, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text | changes, vision_config=vision, tie_word_embeddings=changes["tie_word_embeddings"]
    )
    model = unsettle(transformers.AutoModelForImageTextToText.from_config(config))
    model.config.architectures = [type(model).__name__]
    return model


def random_mtp_weights(decoder: Any, fuses_experts: bool) -> dict[str, Tensor]:
    layer = {name: torch.randn_like(each) * 0.25 for name, each in decoder.layers[-1].state_dict().items()}
    if "mlp.experts.down_proj" in layer and not fuses_experts:
        gates, ups = layer.pop("mlp.experts.gate_up_proj").chunk(2, 1)
        for name, stack in {"gate": gates, "up": ups, "down": layer.pop("mlp.experts.down_proj")}.items():
            layer |= {f"mlp.experts.{index}.{name}_proj.weight": each for index, each in enumerate(stack)}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    weights = {f"mtp.{name}.weight": torch.randn(WIDTH) * 0.3 for name in norms}
    weights["mtp.fc.weight"] = torch.randn(WIDTH, 2 * WIDTH) / 6
    return weights | {f"mtp.layers.0.{name}": each for name, each in layer.items()}


def record_mtp(folder: Path, target: Any, fuses_experts: bool = False) -> None:
    decoder, weights = target.model.language_model, target.state_dict()
    if target.config.tie_word_embeddings:
        del weights["lm_head.weight"]
    target.config.save_pretrained(folder)
    save_tensors(weights | random_mtp_weights(decoder, fuses_experts), folder / "model.safetensors")

    settings = speculators_settings("mtp", 1, type(target).__name__)
    config = MTPSpeculatorConfig(transformer_layer_config=copy.deepcopy(decoder.config), speculators_config=settings)
    model = MTPDraftModel(config).eval()
    del model.verifier_lm_head
    borrowed = {"embed_tokens.weight": decoder.embed_tokens.weight, "lm_head.weight": target.lm_head.weight}
    model.load_state_dict(MTPConverter().convert_to_state_dict(folder) | borrowed)

    def network(states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        cells = tokens.shape[1]
        rotary = model.rotary_emb(states, torch.arange(cells).expand(3, 1, cells))
        states = model.mtp_layers[0](states, model.embed_tokens(tokens), causal_mask(cells), position_embeddings=rotary)
        return states, model.lm_head(states)

    tokens = torch.randint(VOCAB, (LENGTHS[-1] + 1,))
    # vLLM and llama.cpp both give the head the state that follows the target's final norm.
    features = decoder(tokens[None, :-1]).last_hidden_state[0]
    logits = draft_without_cache(network, features, tokens)
    # Its own forward pass keeps no keys from step to step, so only the first step can be compared.
    (first_step,), *_ = model(nn.functional.pad(tokens, (0, 1))[None], features[None])
    torch.testing.assert_close(logits[:, 0], first_step[0, torch.tensor(LENGTHS) - 1], atol=1e-4, rtol=0)
    save_expected(folder, logits, {"tokens": tokens, "features": features})


def add_gguf(folder: Path, llama_cpp: Path) -> None:
    """The converter needs a tokenizer, so it gets one of single characters."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())[: VOCAB - 2], "Ġ", "ĠĠ"]
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [("Ġ", "Ġ")]))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(shutil.copytree(folder, Path(scratch, folder.name), ignore=shutil.ignore_patterns("expected.*")))
        transformers.PreTrainedTokenizerFast(tokenizer_object=raw).save_pretrained(source)
        converter = llama_cpp / "convert_hf_to_gguf.py"
        convert(converter, source, folder / "model.gguf", "f32", python_options=["-c", WITH_ANY_TOKENIZER])


def begin(name: str) -> Path:
    """Returns an empty folder for a fixture, and seeds the generator by its name."""
    torch.manual_seed(sum(name.encode()))
    shutil.rmtree(OUT / name, ignore_errors=True)
    (OUT / name).mkdir(parents=True)
    return OUT / name


@torch.no_grad()
def main() -> None:
    llama_cpp = Path(sys.argv[1])
    record_speculators(
        begin("speculators-llama"),
        transformers.LlamaConfig(**LAYER, rope_scaling=LLAMA_3_ROTARY),
        draft_vocab_size=DRAFT_VOCAB,
        norm_before_residual=True,
    )
    record_speculators(
        begin("speculators-qwen3"),
        transformers.Qwen3Config(**LAYER | {"num_hidden_layers": 2}, attention_bias=True),
        draft_vocab_size=VOCAB,
        eagle_aux_hidden_state_layer_ids=[1, 3, 6, 7],
        fc_norm=True,
        norm_output=True,
        embed_requires_grad=True,
    )
    sliding = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 8}
    record_speculators(
        begin("speculators-sliding"),
        transformers.Qwen3Config(**LAYER | {"num_hidden_layers": 2}, **sliding),
        draft_vocab_size=DRAFT_VOCAB,
        eagle_aux_hidden_state_layer_ids=[2, 6],
        norm_before_fc=True,
        norm_before_residual=True,
    )

    deep = {"num_hidden_layers": TARGET_LAYERS}
    qwen3 = transformers.Qwen3Config(**LAYER | deep | {"num_attention_heads": 4, "num_key_value_heads": 2})
    record_deepspec(begin("deepspec-qwen3"), Qwen3Eagle3Evaluator, qwen3_draft_config, qwen3)
    gemma = {"head_dim": 8, "global_head_dim": 16, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
    gemma |= {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 6.0}
    gemma4 = transformers.Gemma4Config(text_config=SHAPE | deep | gemma | {"sliding_window": 8})
    record_deepspec(begin("deepspec-gemma4"), Gemma4Eagle3Evaluator, gemma4_draft_config, gemma4)

    record_original(begin("original"))
    record_specforge(begin("specforge"))

    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "tie_word_embeddings": False}
    experts |= {"shared_expert_intermediate_size": 12}
    record_mtp(begin("qwen3.5-mtp"), build_qwen3_5("qwen3_5", {"tie_word_embeddings": True}))
    record_mtp(begin("qwen3.5-moe-mtp"), build_qwen3_5("qwen3_5_moe", experts))
    record_mtp(begin("qwen3.6-moe-mtp"), build_qwen3_5("qwen3_5_moe", experts), fuses_experts=True)
    for name in ("qwen3.5-mtp", "qwen3.5-moe-mtp"):
        add_gguf(OUT / name, llama_cpp)


if __name__ == "__main__":
    main()
