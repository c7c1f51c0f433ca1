"""Muon for matrices and Adam for the rest, with state that is plain tensors.

`torch.optim.Muon` orthogonalises whole matrices in bf16, which on most processors costs more than the rest of
a step. This one works in f32, on strips.
"""

import torch
from torch import Tensor, nn

_PEAK_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_STRIP = 128


def learning_rate(step: int, progress: float) -> float:
    """A short warm-up, a plateau, and a straight fall to nothing."""
    return _PEAK_RATE * min((step + 1) / 20, 1.0, max(1 - progress, 0) / 0.7)


class Optimizer:
    def __init__(self, network: nn.Module) -> None:
        self._parameters = dict(network.named_parameters())
        self.state = {
            f"{name}.{moment}": torch.zeros_like(parameter)
            for name, parameter in self._parameters.items()
            for moment in (("momentum",) if _is_matrix(parameter) else ("momentum", "square"))
        }

    @torch.no_grad()
    def step(self, step: int, rate: float) -> None:
        nn.utils.clip_grad_norm_(self._parameters.values(), 2.0, error_if_nonfinite=True)
        for name, parameter in self._parameters.items():
            gradient, momentum = parameter.grad, self.state[f"{name}.momentum"]
            assert gradient is not None
            if _is_matrix(parameter):
                momentum.lerp_(gradient, 0.07)
                parameter.mul_(1 - rate * _WEIGHT_DECAY).sub_(_orthogonalize(gradient.lerp(momentum, 0.93)), alpha=rate)
            else:
                momentum.lerp_(gradient, 0.1)
                square = self.state[f"{name}.square"].lerp_(gradient.square(), 0.02)
                spread = (square / (1 - 0.98 ** (step + 1))).sqrt() + 1e-8
                parameter.addcdiv_(momentum, spread, value=-rate / (1 - 0.9 ** (step + 1)))
            parameter.grad = None


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) >= 32


def _orthogonalize(update: Tensor) -> Tensor:
    """Newton-Schulz iterations that bring singular values near 1, then Adam's usual update size of 0.2."""
    is_tall = update.shape[0] > update.shape[1]
    wide = update.T if is_tall else update
    strips = next(count for count in range(-(-len(wide) // _STRIP), len(wide) + 1) if len(wide) % count == 0)
    x: Tensor = wide.reshape(strips, -1, wide.shape[1])
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    x = x.reshape(wide.shape).mul(0.2 * wide.shape[1] ** 0.5)
    return x.mT if is_tall else x
