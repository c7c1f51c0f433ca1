"""Choosing the backend that a `device` argument stands for."""

import warnings

from dspark import _core
from dspark._loading import cuda
from dspark.errors import Error


def open_backend(device: object, dtype: str, threads: int | None = None) -> _core.Device:
    """Opens "cpu", "cuda" or "cuda:N". For "auto", it opens a GPU if there is one that works."""
    name = str(device)
    if name == "auto":
        try:
            _core.Device.count_gpus()
        except Error:
            return open_backend("cpu", dtype, threads)
        return beside("cuda", dtype, threads)
    return _core.Device(f"cuda:{cuda.current_device()}" if name == "cuda" else name, dtype, threads)


def open_for_stage(device: object) -> _core.Device:
    """Opens the backend of a stage that has no KV cache. None stands for the CPU."""
    return open_backend("cpu" if device is None else device, "float32")


def beside(device: str, dtype: str, threads: int | None) -> _core.Device:
    """Opens the backend for a torch model on `device`: that GPU, or else the CPU, through host copies."""
    if device.startswith("cuda"):
        try:
            return open_backend(device, dtype, threads)
        except Error as error:
            warnings.warn(f"dspark's own kernels run on the CPU, since {error}", stacklevel=2)
    return open_backend("cpu", dtype, threads)
