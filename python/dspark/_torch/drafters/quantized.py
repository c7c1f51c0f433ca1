"""Expanding weights that are stored in FP8 or MXFP4, with a scale for each block."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from dspark._support.files import read_json
from dspark.errors import InvalidArgument, Unsupported

_SCALES = ("weight_scale_inv", "scale", "weight_scale")
"""What stands for `weight` in the name of its scales: in DeepSeek-V3, in DeepSeek-V4, and in compressed-tensors."""
_MXFP4_BLOCK_BYTES = 16


def fp8_block(folder: Path) -> Sequence[int]:
    """Reads the size of an FP8 block from config.json. transformers forgets it when it expands the target."""
    settings = read_json(folder / "config.json").get("quantization_config") or {}
    return settings.get("weight_block_size") or (128, 128)


def expand(tensors: Mapping[str, Tensor], block: Sequence[int], dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns the tensors with each quantised weight as `dtype`, and without its scales.

    `block` is the rows and columns of an FP8 matrix that share a scale.
    """
    expanded = dict(tensors)
    for name, tensor in tensors.items():
        if (tensor.is_floating_point() and tensor.itemsize > 1) or not name.endswith(("weight", "weight_packed")):
            continue
        candidates = (name.removesuffix("weight") + ending for ending in _SCALES)
        scale = next((expanded.pop(each) for each in candidates if each in expanded), None)
        if scale is None or not (tensor.dtype == torch.float8_e4m3fn or _is_mxfp4(tensor, scale)):
            raise Unsupported(
                f"{name} is quantised, and not as FP8 or MXFP4 with its scales; "
                "use the original model, or another drafter"
            )
        expanded[name] = _expand_matrix(name, tensor, scale, block).to(dtype)
    return expanded


def _is_mxfp4(weight: Tensor, scale: Tensor) -> bool:
    if weight.dtype != torch.int8 or weight.ndim != 2:
        return False
    return tuple(scale.shape) == (weight.shape[0], weight.shape[1] / _MXFP4_BLOCK_BYTES)


def _expand_matrix(name: str, weight: Tensor, scale: Tensor, block: Sequence[int]) -> Tensor:
    dequantizer: Any = Fp8Dequantize(None)  # type: ignore[no-untyped-call]
    rows, columns = weight.shape
    grid = tuple(-(-size // step) for size, step in zip(weight.shape, block, strict=True))
    is_blocked = weight.dtype != torch.int8 and tuple(scale.shape) == grid
    if is_blocked:
        # transformers takes all blocks to be whole. In DeepSeek-V3, a matrix of 576 rows ends with half of one.
        padding = (0, -columns % block[1], 0, -rows % block[0])
        weight = torch.nn.functional.pad(weight.view(torch.uint8), padding).view(weight.dtype)
    elif not (_is_mxfp4(weight, scale) or scale.numel() == 1 or tuple(scale.shape) == (rows, 1)):
        raise InvalidArgument(
            f"{name} has scales of shape {list(scale.shape)}, where blocks of {list(block)} need {list(grid)}; "
            "check that the weights and config.json belong together"
        )
    result: Tensor = dequantizer.convert({"weight": weight, "weight_scale_inv": scale})["weight"]
    return result[:rows, :columns].contiguous() if is_blocked else result
