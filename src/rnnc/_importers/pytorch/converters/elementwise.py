"""Arithmetic, comparisons, logic and casts."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rnnc import _trace as t
from rnnc._importers.pytorch.dispatch import lifted, lowered
from rnnc._importers.pytorch.proxy import element_type, proxy_of
from rnnc._importers.pytorch.registry import Kind, Typed, converts
from rnnc._library import trigonometry
from rnnc._trace import Operand, Tensor


def _real(x: Operand) -> Tensor:
    return t.as_tensor(x, t.FLOAT)


def _truth(x: Operand) -> Tensor:
    return t.as_tensor(x, t.BOOL)


def _of_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(_real(x))


def _whole(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if x.dtype == t.FLOAT else x


def _keeping_bool(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyTorch adds and multiplies booleans as `or` and `and`."""

    def call(x: Operand, other: Operand, **kwargs: Any) -> Tensor:
        a, b = t.promote(x, other)
        return _truth(function(a, b, **kwargs)) if a.dtype == t.BOOL else function(a, b, **kwargs)

    return call


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, other: function(t.as_tensor(x), t.as_tensor(other))


def _scaled(x: Tensor, alpha: Any) -> Tensor:
    return x if isinstance(alpha, int | float) and alpha == 1 else x * alpha


def _divide(x: Operand, other: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _real(x) / other
    return (t.floor_divide if rounding_mode == "floor" else t.trunc_divide)(x, other)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    turn = t.where(y < 0, -math.pi, math.pi)
    angle = t.where(x < 0, t.atan(y / x) + turn, t.atan(y / abs(x)))
    return t.where((x == 0) & (y == 0), 0.0, angle)


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return t.where(a == b, a + math.log(2), t.maximum(a, b) + t.log1p(t.exp(-abs(a - b))))


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "abs absolute __abs__": abs,
    "neg negative __neg__": operator.neg,
    "positive __pos__": lambda x: x,
    "bitwise_not __invert__": operator.invert,
    "logical_not": lambda x: ~_truth(x),
    "sign sgn": t.sign,
    "square": lambda x: x * x,
    "sqrt": t.sqrt,
    "rsqrt": lambda x: 1 / t.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "exp": t.exp,
    "exp2": lambda x: t.exp(x * math.log(2)),
    "expm1": t.expm1,
    "log": t.log,
    "log2": lambda x: t.log(x) / math.log(2),
    "log10": lambda x: t.log(x) / math.log(10),
    "log1p": t.log1p,
    "sin": t.sin,
    "cos": t.cos,
    "tan": _of_floats(trigonometry.tan),
    "asin arcsin": _of_floats(trigonometry.asin),
    "acos arccos": _of_floats(trigonometry.acos),
    "atan arctan": t.atan,
    "sinh": _of_floats(trigonometry.sinh),
    "cosh": _of_floats(trigonometry.cosh),
    "tanh": t.tanh,
    "asinh arcsinh": _of_floats(trigonometry.asinh),
    "acosh arccosh": _of_floats(trigonometry.acosh),
    "atanh arctanh": _of_floats(trigonometry.atanh),
    "sigmoid expit": t.sigmoid,
    "erf": t.erf,
    "erfc": lambda x: 1 - t.erf(x),
    "floor": _whole(t.floor),
    "ceil": _whole(t.ceil),
    "trunc fix": t.trunc,
    "frac": lambda x: x - t.trunc(x),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
}
_BINARY: dict[str, Callable[..., Tensor]] = {
    "add __add__ __radd__": _keeping_bool(lambda x, other, alpha=1: x + _scaled(other, alpha)),
    "sub subtract __sub__": lambda x, other, alpha=1: x - _scaled(t.as_tensor(other), alpha),
    "rsub __rsub__": lambda x, other, alpha=1: other - _scaled(x, alpha),
    "mul multiply __mul__ __rmul__": _keeping_bool(operator.mul),
    "div divide true_divide __div__ __truediv__": _divide,
    "__rdiv__ __rtruediv__": lambda x, other: other / x,
    "floor_divide __floordiv__": _binary(t.floor_divide),
    "__rfloordiv__": lambda x, other: t.floor_divide(other, x),
    "remainder __mod__": _binary(t.remainder),
    "__rmod__": lambda x, other: t.remainder(other, x),
    "fmod": _binary(t.fmod),
    "pow __pow__": lambda x, exponent: t.power(x, exponent),
    "__rpow__": lambda x, other: t.power(other, x),
    "maximum": _keeping_bool(t.maximum),
    "minimum": _keeping_bool(t.minimum),
    "fmax": _binary(lambda a, b: t.where((a > b) | (b != b), a, b)),
    "fmin": _binary(lambda a, b: t.where((a < b) | (b != b), a, b)),
    "atan2 arctan2": _binary(_atan2),
    "hypot": _binary(lambda a, b: t.sqrt(a * a + b * b)),
    "logaddexp": _binary(_logaddexp),
    "xlogy": _binary(lambda a, b: t.where((a == 0) & (b == b), 0.0, a * t.log(b))),
    "copysign": _binary(lambda a, b: t.where((b < 0) | (1 / b < 0), -abs(_real(a)), abs(_real(a)))),
    "eq __eq__": _binary(operator.eq),
    "ne not_equal __ne__": _binary(operator.ne),
    "lt less __lt__": _binary(operator.lt),
    "le less_equal __le__": _binary(operator.le),
    "gt greater __gt__": _binary(operator.gt),
    "ge greater_equal __ge__": _binary(operator.ge),
    "bitwise_and __and__ __rand__": _binary(operator.and_),
    "bitwise_or __or__ __ror__": _binary(operator.or_),
    "bitwise_xor __xor__ __rxor__": _binary(operator.xor),
    "bitwise_left_shift __lshift__": lambda x, other: x * t.power(2, other),
    "bitwise_right_shift __rshift__": lambda x, other: t.floor_divide(x, t.power(2, other)),
    "logical_and": _binary(lambda a, b: _truth(a) & _truth(b)),
    "logical_or": _binary(lambda a, b: _truth(a) | _truth(b)),
    "logical_xor": _binary(lambda a, b: _truth(a) ^ _truth(b)),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "addcmul": lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1 * tensor2, value),
    "addcdiv": lambda x, tensor1, tensor2, *, value=1: x + _scaled(tensor1 / tensor2, value),
    "clamp clip": lambda x, min=None, max=None: t.clip(x, min, max),
    "clamp_min": lambda x, min: t.maximum(x, min),
    "clamp_max": lambda x, max: t.minimum(x, max),
}
for _names, _function in (_UNARY | _BINARY).items():
    converts(*_names.split(), kind=Kind.ARITHMETIC)(_function)


@converts("round")
def round_(x: Tensor, decimals: int = 0) -> Tensor:
    return t.round(x * 10.0**decimals) / 10.0**decimals if decimals else _whole(t.round)(x)


@converts("logit")
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else t.clip(x, eps, 1 - eps)
    return t.log(x / (1 - x))


@converts("nan_to_num")
def nan_to_num(x: Tensor, nan: float | None = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    if x.dtype != t.FLOAT:
        return x
    largest = float(np.finfo(np.float32).max)
    finite = t.where(x == math.inf, largest if posinf is None else posinf, x)
    finite = t.where(x == -math.inf, -largest if neginf is None else neginf, finite)
    return t.where(x != x, nan or 0.0, finite)


@converts(torch.where)
def where(condition: Tensor, input: Any = None, other: Any = None) -> Tensor:
    if input is None:
        raise TypeError("the number of true elements depends on the data; use the form with three arguments")
    return t.where(condition, input, other)


@converts(torch.Tensor.where)
def where_method(x: Tensor, condition: Tensor, other: Operand) -> Tensor:
    return t.where(condition, x, other)


@converts("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return t.where(mask, t.as_tensor(value, x.dtype), x)


@converts("fill")
def fill(x: Tensor, value: Operand) -> Tensor:
    return t.full(x.shape, value, x.dtype)


@converts("zero_", "copy_", kind=Kind.RAW)
def overwrite(x: torch.Tensor, source: Any = 0, non_blocking: bool = False) -> torch.Tensor:
    proxy_of(x).write(lowered(source))
    return x


@converts("clone")
def clone(x: Tensor) -> Tensor:
    return x


@converts("cpu", "cuda", "pin_memory", "requires_grad_", "real", kind=Kind.RAW)
def alias(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return proxy_of(x).viewed()


def cast(x: torch.Tensor, dtype: Any) -> torch.Tensor:
    """Every float is float32, so a cast between floats changes nothing."""
    proxy, wanted = proxy_of(x), element_type(dtype)
    dtype = dtype if isinstance(dtype, torch.dtype) else torch.int64
    if wanted == proxy.form.dtype and (wanted != t.INT or dtype == proxy.width):
        return proxy if wanted != t.FLOAT or dtype == torch.float32 else lifted(proxy.read())
    return lifted(Typed(t.cast(proxy.read(), wanted), dtype))


@converts("to", "type_as", kind=Kind.RAW)
def to(x: torch.Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor:
    result: torch.Tensor = lifted(lowered(x), proxy_of(x).width) if copy else proxy_of(x)
    for given in (*args, *kwargs.values()):
        if isinstance(given, torch.Tensor | torch.dtype | type):
            return cast(result, proxy_of(given).width if isinstance(given, torch.Tensor) else given)
    return result


_CASTS = {
    "float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16,
    "long": torch.int64, "int": torch.int32, "short": torch.int16, "char": torch.int8, "byte": torch.uint8,
    "bool": torch.bool,
}  # fmt: skip
for _name, _dtype in _CASTS.items():
    converts(getattr(torch.Tensor, _name), kind=Kind.RAW)(lambda x, dtype=_dtype: cast(x, dtype))


@converts(torch.Tensor.type, kind=Kind.RAW)
def type_(x: torch.Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        return torch.empty(0, dtype=proxy_of(x).width).type()
    if isinstance(dtype, str):
        return cast(x, _CASTS[dtype.rpartition(".")[2].removesuffix("Tensor").lower()])
    return cast(x, dtype.dtype if hasattr(dtype, "is_cuda") else dtype)  # such as torch.FloatTensor


converts("is_floating_point", kind=Kind.RAW, takes_packed=True)(lambda x: proxy_of(x).form.dtype == t.FLOAT)
converts("is_complex", kind=Kind.RAW, takes_packed=True)(lambda x: False)
converts("is_contiguous", kind=Kind.RAW, takes_packed=True)(lambda x: True)
converts("get_device", kind=Kind.RAW, takes_packed=True)(lambda x: -1)
