"""Elementwise operators. A comparison gives 0 or 1 in the type of its operands."""

import math
import operator as python
import re
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from rnnc import _trace as t
from rnnc._importers.elementwise import UNARY
from rnnc._importers.gradients import detached
from rnnc._importers.layers import selu
from rnnc._importers.mxnet.elements import wrapped_like
from rnnc._importers.mxnet.registry import as_type, number_like, operator, single
from rnnc._importers.operators import choice
from rnnc._library import activations, special
from rnnc._library.norms import per_channel
from rnnc._trace import Tensor

Binary = Callable[[Tensor, Tensor], Tensor]


def _cbrt(x: Tensor) -> Tensor:
    """Exact for cubes. A step of Newton's method makes up for the rounding of a third."""

    def root(size: Tensor) -> Tensor:
        y = t.power(size, 1 / 3)
        return t.where((size > 0) & (size < math.inf), y + (size / (y * y) - y) / 3, size)

    return special.copysign(t.in_double(root, abs(x)), x)


def _round(x: Tensor) -> Tensor:
    """Halves go away from zero."""
    return t.where(abs(x - t.trunc(x)) == 0.5, t.trunc(x) + t.sign(x), t.round(x))


def _rint(x: Tensor) -> Tensor:
    """Halves go down."""
    return t.where(x - t.floor(x) <= t.ceil(x) - x, t.floor(x), t.ceil(x))


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{re.sub("^a", "arc", name.lower()): function for name, function in UNARY.items()},
    "_copy identity make_loss": lambda x: x,
    "BlockGrad stop_gradient": detached,
    "abs": abs,
    "cbrt": _cbrt,
    "degrees": lambda x: x * (180 / math.pi),
    "exp": t.exp,
    "fix trunc": t.trunc,
    "floor": t.floor,
    "log10": special.log10,
    "log2": special.log2,
    "logical_not": lambda x: x == 0,
    "negative": python.neg,
    "ones_like": lambda x: t.full(x.shape, 1, x.dtype),
    "radians": lambda x: x * (math.pi / 180),
    "rcbrt": lambda x: 1 / _cbrt(x),
    "reciprocal": lambda x: 1 / x,
    "rint": _rint,
    "round": _round,
    "rsqrt": lambda x: 1 / t.sqrt(x),
    "sign": lambda x: t.where(x == x, t.sign(x), 0),
    "square": lambda x: x * x,
    "zeros_like": lambda x: t.zeros(x.shape, x.dtype),
    "_contrib_div_sqrt_dim": lambda x: x / t.sqrt(t.as_tensor(x.shape[-1], x.dtype)),
}

_BINARY: dict[str, Binary] = {
    "plus": python.add,
    "minus": python.sub,
    "mul": python.mul,
    "div": lambda a, b: a / b if a.dtype.is_float else t.trunc_divide(a, b),
    "mod": lambda a, b: t.where(b == 0, 0, t.remainder(a, b)),
    "power": t.power,
    "maximum": t.maximum,
    "minimum": t.minimum,
    "hypot": special.hypot,
    "equal": python.eq,
    "not_equal": python.ne,
    "greater": python.gt,
    "greater_equal": python.ge,
    "lesser": python.lt,
    "lesser_equal": python.le,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
}
_ALSO_CALLED = {"plus": "add", "minus": "sub", "mul": "mul", "div": "div"}


def _unary(function: Callable[[Tensor], Tensor], x: Tensor, /) -> Tensor:
    return wrapped_like(function(x), x)


def _broadcasting(function: Binary, a: Tensor, b: Tensor, /) -> Tensor:
    a, b = t.promote(a, b)
    return wrapped_like(function(a, b), a)


def _same_shape(function: Binary, a: Tensor, b: Tensor, /) -> Tensor:
    return _broadcasting(function, a, t.with_shape(b, a.shape, "its operands have one shape"))


def _with_scalar(function: Binary, x: Tensor, /, *, scalar: float = 1.0) -> Tensor:
    return _broadcasting(function, x, number_like(scalar, x))


def _swapped(function: Binary) -> Binary:
    return lambda a, b: function(b, a)


for _names, _one in _UNARY.items():
    operator(*_names.split())(partial(_unary, _one))

for _name, _two in _BINARY.items():
    _title, _other = _name.title(), _ALSO_CALLED.get(_name)
    _stems = dict.fromkeys([_name, _other or _name])
    _plain = [f"_{_title}", *(f"_{stem}" for stem in _stems), *([f"elemwise_{_other}"] if _other else [])]
    operator(*_plain)(partial(_same_shape, _two))
    operator(*(f"broadcast_{stem}" for stem in _stems))(partial(_broadcasting, _two))
    _title = _title.replace("_", "")
    operator(f"_{_name}_scalar", f"_{_title}Scalar", ignores="is_int")(partial(_with_scalar, _two))
    if _name in ("minus", "div", "mod", "power"):
        _reflected = partial(_with_scalar, _swapped(_two))
        operator(f"_r{_name}_scalar", f"_R{_title}Scalar", ignores="is_int")(_reflected)


@operator("add_n", "ElementWiseSum")
def add_n(*terms: Tensor) -> Tensor:
    return reduce(partial(_same_shape, python.add), terms)


@operator("Cast", "cast", "amp_cast")
def cast(x: Tensor, *, dtype: str) -> Tensor:
    return as_type(x, dtype)


@operator("amp_multicast", ignores="num_outputs cast_narrow")
def amp_multicast(*tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@operator("clip")
def clip(x: Tensor, *, a_min: float, a_max: float) -> Tensor:
    return t.clip(x, number_like(single(a_min), x), number_like(single(a_max), x))


@operator("where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    b = t.with_shape(b, a.shape, "both choices have one shape")
    shape = a.shape[:1] if condition.ndim == 1 else a.shape
    condition = t.with_shape(condition, shape, "there is a condition for each element or for each row")
    return t.where(t.expand_dims(condition, *range(condition.ndim, a.ndim)), a, b)


@operator("hard_sigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return activations.hard_sigmoid(x, single(alpha), single(beta))


@operator("smooth_l1")
def smooth_l1(x: Tensor, *, scalar: float = 1.0) -> Tensor:
    square = scalar * scalar
    return t.where(abs(x) > 1 / square, abs(x) - 0.5 / square, 0.5 * square * x * x)


@operator("Activation")
def activation(x: Tensor, *, act_type: str) -> Tensor:
    choice("act_type", act_type, "relu", "sigmoid", "softrelu", "softsign", "tanh")
    return activations.activate(("softplus" if act_type == "softrelu" else act_type,), x)


@operator("LeakyReLU")
def leaky_relu(
    x: Tensor,
    gamma: Any = None,
    *,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> Tensor:
    match choice("act_type", act_type, "leaky", "elu", "gelu", "prelu", "rrelu", "selu"):
        case "elu":
            return activations.elu(x, single(slope))
        case "gelu":
            return activations.gelu(x)
        case "selu":
            return selu(x)
        case "prelu":
            return activations.leaky_relu(x, per_channel(gamma, x) if gamma.ndim == 1 else gamma)
        case "rrelu":
            return activations.leaky_relu(x, (lower_bound + upper_bound) / 2)
    return activations.leaky_relu(x, single(slope))
