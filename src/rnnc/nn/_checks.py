"""Checks on the settings of layers."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from rnnc._errors import InputError
from rnnc._importers.options import is_count


def count(name: str, value: Any, least: int = 1) -> int:
    if not is_count(value, least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r:.80}")
    return int(value)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.80}")
    return float(value)


def limit(name: str, value: Any) -> float | None:
    if value is not None and number(name, value, 0) == 0:
        raise InputError(f"{name} must be above 0; None turns it off")
    return None if value is None else float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise InputError(f"{name} must be True or False, not {value!r:.80}")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {list(choices)}, not {value!r:.80}")
    return value


def time_axis(layout: Any) -> int:
    return choice("layout", layout, ("NTC", "TNC")).index("T")
