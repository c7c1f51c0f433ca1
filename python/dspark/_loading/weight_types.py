"""What a user should know of the types that a native model's weights are held in."""

import warnings
from dataclasses import dataclass

from dspark import _core
from dspark.errors import Unsupported

_FAST_FILES = "Q4_K_M, Q6_K or Q8_0"


@dataclass(frozen=True)
class WeightType:
    """One of the types that a model's matrices were read in."""

    name: str
    """This is as llama.cpp spells it, such as "Q4_K" or "BF16"."""
    count: int
    """This many weights have the type."""
    is_quantized: bool
    has_cpu_kernel: bool


def review(model: _core.NativeModel, name: str, asked_for: str | None) -> str | None:
    """Warns where the weights are held otherwise than the user would expect, and returns their main quantised type.

    Args:
        model: The loaded weights.
        name: The model's name.
        asked_for: The `quantization` argument of `LLM`.
    """
    types = [WeightType(**fields) for fields in model.weight_types]
    quantized = [each for each in types if each.is_quantized]

    def share(chosen: list[WeightType]) -> str:
        fraction = sum(each.count for each in chosen) / sum(each.count for each in types)
        return f"{fraction:.0%}" if fraction >= 0.01 else "under 1%"

    def warn(message: str) -> None:
        warnings.warn(message, stacklevel=6)

    if asked_for and not quantized:
        raise Unsupported(f"{name} cannot be quantised, as its widths are no multiples of 32; leave out quantization")
    if asked_for and (floats := [each for each in types if not each.is_quantized]):
        warn(f"{share(floats)} of the weights of {name} are not quantised, since their width is no multiple of 32")
    if model.device.name != "cpu":
        if asked_for:
            warn(
                f"on a GPU, quantised weights are expanded to {model.device.dtype}, so quantization={asked_for!r} "
                "rounds them and saves neither memory nor time; leave it out, or pass device='cpu'"
            )
    elif slow := [each for each in types if not each.has_cpu_kernel]:
        warn(
            f"{share(slow)} of the weights of {name} are of type {' or '.join(each.name for each in slow)}, for which "
            f"dspark has no fast kernel. They are expanded to 16 bits, which is slower and takes more memory; "
            f"a file of type {_FAST_FILES} avoids that"
        )
    return max(quantized, key=lambda each: each.count).name.lower() if quantized else None
