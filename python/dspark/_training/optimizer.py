"""The paper's AdamW, or Muon for matrices and Adam for the rest. The state is plain float32 tensors.

`torch.optim.Muon` orthogonalises whole matrices in bf16, which on most processors costs more than the rest of
a step. This one works on strips, and in bf16 only where that is fast.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dspark.errors import Error

Scales = Mapping[str, Tensor | float]
"""This gives some parameters the unit that they learn in: one number, or one for each column."""

_MUON_WEIGHT_DECAY = 0.1
_STRIP = 128
_PAPER_WARM_UP = 0.04


class Optimizer:
    def __init__(
        self, network: nn.Module, scales: Scales, peak_rate: float, *, paper: bool, bfloat16: bool = False
    ) -> None:
        self._products = torch.bfloat16 if bfloat16 else torch.float32
        self._parameters, self._peak_rate, self._paper = dict(network.named_parameters()), peak_rate, paper
        self._scales = {name: torch.as_tensor(scale).to(self._parameters[name]) for name, scale in scales.items()}
        self.state = {
            f"{name}.{moment}": torch.zeros_like(parameter)
            for name, parameter in self._parameters.items()
            for moment in (("momentum",) if _is_matrix(parameter) and not paper else ("momentum", "square"))
        }

    def rate(self, step: int, progress: float) -> float:
        """Returns the learning rate.

        The paper's warms up and follows a cosine. Ours has a plateau, and then a straight fall to nothing.
        """
        if not self._paper:
            return self._peak_rate * min((step + 1) / 20, 1.0, (1 - progress) / 0.7)
        fallen = max(progress - _PAPER_WARM_UP, 0) / (1 - _PAPER_WARM_UP)
        return self._peak_rate * min(progress / _PAPER_WARM_UP, (1 + math.cos(math.pi * fallen)) / 2)

    @torch.no_grad()
    def step(self, step: int, rate: float) -> None:
        gradients = {name: each.grad for name, each in self._parameters.items() if each.grad is not None}
        for name, scale in self._scales.items():
            gradients[name] *= scale
        if not nn.utils.clip_grad_norm_(self._parameters.values(), 1.0 if self._paper else 2.0).isfinite():
            raise Error(f"training diverged at step {step}; run it again with a lower learning_rate")
        decay = 0.999 if self._paper else 0.98
        for name, gradient in gradients.items():
            parameter, momentum = self._parameters[name], self.state[f"{name}.momentum"]
            if (square := self.state.get(f"{name}.square")) is None:
                update = _orthogonalize(gradient.lerp(momentum.lerp_(gradient, 0.07), 0.93), self._products)
                parameter.mul_(1 - rate * _MUON_WEIGHT_DECAY)
            else:
                spread = (square.lerp_(gradient.square(), 1 - decay) / (1 - decay ** (step + 1))).sqrt_().add_(1e-8)
                update = momentum.lerp_(gradient, 0.1) / spread.mul_(1 - 0.9 ** (step + 1))
            parameter.sub_(update * self._scales[name] if name in self._scales else update, alpha=rate)
            parameter.grad = None


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) >= 32


def _orthogonalize(update: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings singular values near 1 by Newton-Schulz iterations, and scales to Adam's usual update size of 0.2."""
    is_tall = update.shape[0] > update.shape[1]
    wide = update.T if is_tall else update
    strips = next(count for count in range(-(-len(wide) // _STRIP), len(wide) + 1) if len(wide) % count == 0)
    x: Tensor = wide.reshape(strips, -1, wide.shape[1])
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype, memory_format=torch.contiguous_format)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    x = x.reshape(wide.shape).float().mul_(0.2 * wide.shape[1] ** 0.5)
    return x.mT if is_tall else x
