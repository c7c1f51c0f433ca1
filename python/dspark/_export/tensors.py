"""A drafter's tensors, as the stock formats hold them."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, pad

from dspark import _core
from dspark._loading.drafters import DrafterSpec
from dspark._support.files import read_json

W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_CONFIDENCE = "confidence_head.proj.weight"

_NEVER = -8192.0
"""A logit that leaves no probability at any usual temperature, and that float16 holds."""
_RANK_STEP = 32
"""GPUs multiply faster at a multiple of this."""


def read(folder: Path) -> dict[str, Tensor]:
    names = ["model.safetensors"]
    if not (folder / names[0]).exists():
        names = sorted(set(read_json(folder / "model.safetensors.index.json")["weight_map"].values()))
    # SpecForge's earlier checkpoints keep their heads under this prefix.
    stored = (item for name in names for item in load_file(folder / name).items())
    return {key.removeprefix("logit_head."): tensor for key, tensor in stored}


def make_stock(
    stored: dict[str, Tensor], spec: DrafterSpec, lent: _core.Tables | None, *, whole: bool
) -> dict[str, Tensor]:
    """Fills in what is borrowed or compact, and leaves out the copy gate. `whole` undoes a reduced vocabulary.

    `lent` holds the target's embedding and head on the CPU, if the drafter borrows either.
    """
    tensors = {name: tensor for name, tensor in stored.items() if not name.startswith(("copy_head.", "t2d"))}
    offsets = tensors.pop("d2t", torch.zeros(spec.vocab, dtype=torch.long))
    tokens = offsets + torch.arange(len(offsets))
    lent_head = None
    if not {"embed_tokens.weight", "lm_head.weight"} <= tensors.keys():
        assert lent is not None
        embedding, head = map(torch.from_numpy, lent.arrays(_core.Device("cpu", "auto", None)))
        tensors.setdefault("embed_tokens.weight", _narrowest(embedding))
        if "lm_head.weight" not in tensors:
            lent_head = _narrowest(head)
            tensors["lm_head.weight"] = lent_head[tokens]

    if "markov_head.draft_w1.weight" in tensors:
        parts = ("embed_proj.weight", "embed_proj.bias", "draft_w1.weight")
        weight, bias, own = (tensors.pop(f"markov_head.{name}").float() for name in parts)
        tensors[W1] = linear(tensors["embed_tokens.weight"].float(), weight, bias).index_add_(0, tokens, own)
        _widen(tensors, spec, tensors[W1].shape[1])

    if spec.rope_is_interleaved:
        _separate_rotary_pairs(tensors, spec)

    if len(tokens) < spec.vocab and whole:
        _mask_other_tokens(tensors, spec, tokens, lent_head)
    elif len(tokens) < spec.vocab:
        tensors |= {"d2t": offsets, "t2d": torch.zeros(spec.vocab, dtype=torch.bool).index_fill_(0, tokens, True)}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def _separate_rotary_pairs(tensors: dict[str, Tensor], spec: DrafterSpec) -> None:
    """Moves the even entries of each query and key head to its first half, as the stock formats pair them.

    Queries and keys move alike, so their products stay the same.
    """
    for name, tensor in tensors.items():
        if any(f".{part}." in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")):
            pairs = torch.unflatten(tensor, 0, (-1, spec.head_dim // 2, 2))
            tensors[name] = pairs.transpose(1, 2).flatten(0, 2)


def _mask_other_tokens(tensors: dict[str, Tensor], spec: DrafterSpec, tokens: Tensor, head: Tensor | None) -> None:
    """Gives every token a row. A constant column of the vanilla head rules out those that had none.

    Some engines use the target's head whatever the checkpoint holds, so it is the one written where it is known.
    """

    def spread(rows: Tensor) -> Tensor:
        return rows.new_zeros(spec.vocab, rows.shape[1]).index_copy_(0, tokens, rows)

    column = tensors[W1].shape[1]
    tensors["lm_head.weight"] = spread(tensors["lm_head.weight"]) if head is None else head
    tensors[W2] = spread(tensors[W2])
    _widen(tensors, spec, column + 1)
    tensors[W1][:, column], tensors[W2][:, column] = 1, _NEVER
    tensors[W2][tokens, column] = 0


def _widen(tensors: dict[str, Tensor], spec: DrafterSpec, rank: int) -> None:
    """Adds columns of zeros to a vanilla head, for at least this rank."""
    if spec.head == "vanilla":
        extra = -(-rank // _RANK_STEP) * _RANK_STEP - tensors[W1].shape[1]
        for name in (W1, W2, *[_CONFIDENCE] * bool(spec.confidence_reads_markov)):
            tensors[name] = pad(tensors[name], (0, extra))


def _narrowest(tensor: Tensor) -> Tensor:
    """Returns a copy in the first type that loses nothing."""
    copies = (tensor.to(dtype, copy=True) for dtype in (torch.bfloat16, torch.float16))
    return next((copy for copy in copies if torch.equal(copy.float(), tensor)), tensor.clone())
