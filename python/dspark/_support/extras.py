"""Optional dependencies."""

import importlib.util

from dspark.errors import Unsupported


def has(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def advice(extra: str) -> str:
    return f"pip install '.[{extra}]' in dspark's folder"


def require(extra: str, *packages: str, what: str) -> None:
    """Fails unless the packages are installed. `what` opens the message, as in "training needs"."""
    if not has(*packages):
        raise Unsupported(f"{what} the {extra} extra: {advice(extra)}")
