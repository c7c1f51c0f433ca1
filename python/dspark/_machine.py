"""What the machine is, for sizing caches and for labelling measurements."""

import os
import platform
from pathlib import Path

from dspark import _core


def memory_bytes() -> int:
    """Physical memory, or a container's limit if that is lower."""
    try:
        physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):
        return 16 << 30
    limit = _read("/sys/fs/cgroup/memory.max").strip()
    return min(physical, int(limit)) if limit.isdigit() else physical


def describe(device: _core.Device) -> str:
    names = (
        line.partition(":")[2].strip() for line in _read("/proc/cpuinfo").splitlines() if line.startswith("model name")
    )
    return f"{next(names, platform.machine())}, {device.simd}, {device.threads} threads"


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
