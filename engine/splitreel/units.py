"""Formats sizes for people to read."""

import math
from collections.abc import Callable


def in_units(size: float, rounded: Callable[[float], int] = round) -> str:
    """Formats bytes in binary units, as `--memory-budget` reads them."""
    name, unit = ("GiB", 2**30) if size >= 2**30 else ("MiB", 2**20) if size >= 2**20 else ("KiB", 2**10)
    return f"{rounded(100 * size / unit) / 100:g}{name}"


def rounded_up(size: int) -> str:
    return in_units(size, math.ceil)


def in_decimal_units(size: float) -> str:
    """Formats bytes in the decimal units that the hub shows."""
    name, unit = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / unit:.1f} {name}"
