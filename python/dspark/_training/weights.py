"""A network's weights: where they start, the units that they learn in, and the checkpoint that they end in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from dspark import _core
from dspark._loading.drafters import DrafterSpec
from dspark._support.outputs import write_json
from dspark._training.markov import FrozenTables, SharedMarkov
from dspark._training.network import Network
from dspark._training.optimizer import Scales
from dspark._training.recipe import AnswerStatistics, Plan

_UNTRAINED = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d")


def build(
    plan: Plan,
    tables: Sequence[Tensor],
    init: Mapping[str, Tensor],
    *,
    paper: bool,
    seed: int,
    device: torch.device,
    resumes: bool = False,
) -> tuple[Network, Scales]:
    """Makes the network with its first weights, and returns it with the units that they learn in.

    `tables` are the target's embedding and head. `init` holds a drafter's tensors, or nothing.
    If the run `resumes`, its checkpoint will give the weights, and `init` need hold only what is not trained.
    """
    spec, mass = DrafterSpec.of(plan.config), plan.statistics.mass
    if "d2t" in init or spec.draft_vocab == spec.vocab:
        vocabulary = init.get("d2t", 0) + torch.arange(spec.draft_vocab)
    else:
        vocabulary = mass.topk(spec.draft_vocab).indices.sort().values
    target_embedding, target_head = tables
    embedding = init.get("embed_tokens.weight", target_embedding)
    head = init["lm_head.weight"] if "lm_head.weight" in init else target_head[vocabulary]
    head = head.to(device).float() * spec.output_multiplier
    frozen = FrozenTables(embedding.to(device).float(), head, vocabulary.to(device), spec.softcap)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        network = Network(spec, frozen, confidence_trains_all=paper)
        scales = {} if paper else _scales(network, plan.statistics)
        if init and not resumes:
            network.restore(init)
        else:
            _initialize(network, scales, mass[vocabulary], paper)
    return network.to(device), scales


def _scales(network: Network, statistics: AnswerStatistics) -> Scales:
    """Returns units in which every input and output is about 1. The stock format has no place to standardise them."""
    spec, frozen = network.spec, network.frozen
    logit = 2 / float(frozen.head.norm(dim=1).mean())
    scales: dict[str, Tensor | float] = {
        "backbone.fc.weight": (statistics.feature_power + 1e-12).rsqrt(),
        "backbone.norm.weight": logit,
        "markov_head.out_proj.weight": logit,
        "copy_head.scalar_proj.weight": 3.0,
    }
    # With a tied head, a row's own embedding predicts its own token, so the layers must outweigh it.
    spread = float(frozen.embedding[frozen.vocabulary].std(0).mean())
    for layer, factor in enumerate(np.geomspace(16, 4, len(spec.sliding))[::-1]):
        for branch in ("self_attn.o_proj", "mlp.down_proj"):
            scales[f"backbone.layers.{layer}.{branch}.weight"] = float(factor) * spread
    parameters = dict(network.named_parameters())
    reading_hidden = {
        "confidence_head.proj.weight": (0, 1.0),
        "markov_head.gate_proj.weight": (0, 1.0),
        "markov_head.joint_proj.weight": (2 * spec.rank, 1.0),
        "copy_head.vector_proj.weight": (0, 0.25),
    }
    for name, (first, unit) in reading_hidden.items():
        if name in parameters:
            scales[name] = columns = torch.full(parameters[name].shape[1:], unit)
            columns[first : first + spec.hidden] /= logit
    return {name: scale for name, scale in scales.items() if name in parameters}


def _initialize(network: Network, scales: Scales, mass: Tensor, paper: bool) -> None:
    for name, parameter in network.named_parameters():
        if name.endswith("bias") and (paper or name.startswith("copy_head.vector")):
            parameter.zero_()
        elif paper and parameter.ndim == 2:
            nn.init.normal_(parameter, std=0.02)
        parameter.mul_(0.0 if name == "confidence_head.proj.weight" and not paper else scales.get(name, 1.0))
    if isinstance(network.markov_head, SharedMarkov):
        network.markov_head.unigram.copy_(mass.log1p() - mass.log1p().mean())


def save(
    network: Network,
    folder: Path,
    config: Mapping[str, Any],
    init: Mapping[str, Tensor],
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """Writes a drafter's checkpoint (`docs/formats.md`)."""
    vocabulary = network.frozen.vocabulary.cpu()
    tensors = {name: tensor.to("cpu", dtype).contiguous() for name, tensor in network.stored().items()}
    if len(vocabulary) < network.spec.vocab:
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
    tensors |= {name: init[name] for name in _UNTRAINED if name in init}
    folder.mkdir(parents=True, exist_ok=True)
    with _core.Replacement(folder / "model.safetensors") as temporary:
        save_file(tensors, temporary, {"format": "pt"})
    write_json(folder / "config.json", {**config, "dtype": str(dtype).removeprefix("torch.")})
