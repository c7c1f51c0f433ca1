"""What the CUDA backend needs from the Python side: NVIDIA's libraries, and PyTorch's stream and allocator."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_LIBRARIES = ("nvrtc-builtins", "nvrtc", "cublasLt", "cublas")
"""Each comes after what it needs."""


@functools.cache
def prepare() -> Path | None:
    """Loads the libraries that pip installed, where the system's loader would not look. Returns the kernels' cache."""
    for name in _LIBRARIES:
        # CUDA 13's wheels share a folder, 12's have one each, and on Windows PyTorch carries its own.
        patterns = [f"nvidia/{folder}/lib/lib{name}.so.*" for folder in ("cu13", "cuda_nvrtc", "cublas")]
        patterns += [f"{folder}/{name}64_*.dll" for folder in ("torch/lib", "nvidia/cu13/bin/x86_64", "nvidia/*/bin")]
        # One is loaded for each version of CUDA, and the backend takes the newest that the driver can run.
        for pattern in patterns:
            for file in (file for root in sys.path for file in sorted(Path(root).glob(pattern))):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(str(file))
                    break
    if folder := os.environ.get("DSPARK_CACHE"):
        return Path(folder)
    with contextlib.suppress(RuntimeError):
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dspark")
    return None


def _torch_on_gpu() -> Any:
    """torch, if it is in use on a GPU. This never imports it."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def current_device() -> int:
    torch = _torch_on_gpu()
    return int(torch.cuda.current_device()) if torch else 0


def current_stream(ordinal: int) -> int:
    # `torch.cuda.current_stream` builds an object, which takes longer than a launch.
    torch = _torch_on_gpu()
    return int(torch._C._cuda_getCurrentRawStream(ordinal)) if torch else 0


def empty(shape: Sequence[int], is_integer: bool, ordinal: int) -> Any:
    """A result for a caller that passed torch tensors."""
    torch = sys.modules["torch"]
    return torch.empty(shape, dtype=torch.int64 if is_integer else torch.float32, device=torch.device("cuda", ordinal))
