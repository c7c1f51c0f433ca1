"""Checks on arguments, with one wording."""

import math
from numbers import Integral, Real

from dspark.errors import InvalidArgument

INT_MAX = 2**31 - 1


def integer(name: str, value: object, least: int, most: int = INT_MAX) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or not least <= int(value) <= most:
        raise InvalidArgument(f"{name} must be an integer from {least} to {most}, got {value!r}")
    return int(value)


def optional_integer(name: str, value: object, least: int, most: int = INT_MAX) -> int | None:
    return None if value is None else integer(name, value, least, most)


def number(name: str, value: object, least: float, most: float = math.inf, *, above: bool = False) -> float:
    """Checks for a finite number in a range, whose lower end is left out if `above`."""
    x = float(value) if isinstance(value, Real) and value < 1e30 and not value < -1e30 else math.nan
    if not (least < x <= most or (x == least and not above)):
        low = f"above {least:g}" if above else f"at least {least:g}"
        high = f" and at most {most:g}" if most < math.inf else ""
        raise InvalidArgument(f"{name} must be a number {low}{high}, got {value!r}")
    return x


def choice(name: str, value: object, *allowed: str) -> None:
    if value not in allowed:
        raise InvalidArgument(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")


def boolean(name: str, value: object) -> bool:
    """Refuses strings, since "false" would count as true."""
    if isinstance(value, str | bytes):
        raise InvalidArgument(f"{name} must be True or False, got {value!r}")
    return bool(value)
