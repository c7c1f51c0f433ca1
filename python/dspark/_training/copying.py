"""The copy gate in PyTorch (`docs/formats.md`)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, one_hot, silu

_MAX_MATCH = 12
_SCALARS = _MAX_MATCH + 10
_LOG_FLOOR = -20.0


class CopyHead(nn.Module):
    """Gives the copy gate's logit, and corrections to the confidence of greedy and of sampled requests."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        # One matrix in a checkpoint. The few scalars say the most, so they learn at a scale of their own.
        self.vector_proj = nn.Linear(inputs, width)
        self.scalar_proj = nn.Linear(_SCALARS, width, bias=False)
        self.hidden_proj = nn.Linear(width, width)
        self.output_proj = nn.Linear(width, 3)

    def forward(self, vectors: Tensor, scalars: Tensor) -> Tensor:
        first = silu(self.vector_proj(vectors) + linear(scalars, self.scalar_proj.weight))
        output: Tensor = self.output_proj(silu(self.hidden_proj(first)))
        return output.float()

    def stored(self) -> dict[str, Tensor]:
        tensors = dict(self.state_dict())
        tensors["input_proj.weight"] = torch.cat(
            [tensors.pop(f"{each}_proj.weight") for each in ("vector", "scalar")], 1
        )
        tensors["input_proj.bias"] = tensors.pop("vector_proj.bias")
        return tensors

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        tensors = dict(stored)
        first, tensors["vector_proj.bias"] = tensors.pop("input_proj.weight"), tensors.pop("input_proj.bias")
        self.load_state_dict(
            tensors | {"vector_proj.weight": first[:, :-_SCALARS], "scalar_proj.weight": first[:, -_SCALARS:]}
        )


def describe(matches: Tensor, own: Tensor, best: Tensor, outside: Tensor) -> Tensor:
    """Returns the gate's scalar inputs.

    `own` and `best` are the log-probabilities of the candidate and the likeliest token.
    """
    _, length, distance, occurrences, votes = matches.unbind(-1)
    own = own.clamp(min=_LOG_FLOOR)
    depths = (torch.arange(best.shape[1], device=best.device) / best.shape[1]).expand_as(best)
    always = torch.stack([depths, best / 2, best.exp()], -1)
    if_matched = torch.stack(
        [
            outside.float(),
            own / 5,
            own.exp(),
            (own - best).exp(),
            distance.clamp(1, 512).log() / 4,
            occurrences.clamp(1, 16).log(),
            votes / occurrences.clamp(min=1),
        ],
        -1,
    )
    return torch.cat([one_hot(length, _MAX_MATCH + 1)[..., 1:], always, if_matched * (length[..., None] > 0)], -1)
