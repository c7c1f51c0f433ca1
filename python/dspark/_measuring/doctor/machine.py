"""Versions, the processor, and CUDA."""

import platform
from collections.abc import Iterator
from importlib import metadata

from dspark import _core
from dspark._loading import machine
from dspark._measuring.doctor import Finding
from dspark._support import extras
from dspark.errors import Error

_NEEDED = ("numpy", "tokenizers", "huggingface_hub")
_OPTIONAL = {"torch": "torch", "transformers": "torch", "datasets": "train", "matplotlib": "notebooks"}
"""Each optional package maps to the extra that brings it."""


def examine() -> Iterator[Finding]:
    yield Finding("ok", "dspark", f"{_core.__version__}, on Python {platform.python_version()}, {platform.platform()}")
    versions = {name: _version(name) for name in (*_NEEDED, *_OPTIONAL)}
    yield Finding("ok", "packages", ", ".join(f"{name} {version}" for name, version in versions.items() if version))
    if missing := [name for name in _OPTIONAL if not versions[name]]:
        wanted = ",".join(dict.fromkeys(_OPTIONAL[name] for name in missing))
        yield Finding("note", "extras", f"no {', '.join(missing)}; if needed: {extras.advice(wanted)}")
    yield _processor()
    yield from _gpus()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _processor() -> Finding:
    try:
        described = machine.describe(_core.Device("cpu", "auto", None))
    except Error as error:
        return Finding("problem", "processor", str(error))
    features = " ".join(machine.features())
    described += f"; it has {features}" if features else ""
    if "portable" in described:
        return Finding("note", "processor", f"{described}. Without AVX2 or NEON, or under DSPARK_SIMD, it is slow")
    return Finding("ok", "processor", described)


def _gpus() -> Iterator[Finding]:
    """Yields a finding for each GPU.

    Each error says what to install. Having no GPU is no problem, but having one that cannot be used is.
    """
    try:
        count = _core.Device.count_gpus()
    except Error as error:
        yield Finding("note", "CUDA", str(error))
        return
    for name in (f"cuda:{index}" for index in range(count)):
        try:
            device = _core.Device(name, "auto", None)
            yield Finding("ok", name, f"{device.details}, {(device.free_bytes() or 0) / 1e9:.1f} GB free")
        except Error as error:
            yield Finding("problem", name, str(error))
