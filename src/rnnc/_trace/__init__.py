"""The tensor API that builds graphs. Importers, library layers and passes are all written with it."""

from rnnc._ir.types import BOOL, DOUBLE, FLOAT, INT
from rnnc._trace import methods  # noqa: F401 (it completes `Tensor`)
from rnnc._trace.builder import layer
from rnnc._trace.control import composite, cond, in_double, measure, scan
from rnnc._trace.indexing import check_range, checked_positions, scatter, slice_bounds, take
from rnnc._trace.maths import (
    atan,
    ceil,
    clip,
    cos,
    erf,
    erfc,
    exp,
    expm1,
    floor,
    floor_divide,
    fmod,
    log,
    log1p,
    maximum,
    minimum,
    power,
    relu,
    remainder,
    round,
    rounded_to,
    sigmoid,
    sign,
    sin,
    sqrt,
    tanh,
    trunc,
    trunc_divide,
    where,
)  # fmt: skip
from rnnc._trace.reductions import axes_of, contract, matmul, max, mean, min, reduce, sum
from rnnc._trace.shaping import (
    arange,
    axis_of,
    concatenate,
    expand_dims,
    flip,
    full,
    moveaxis,
    narrow,
    pad,
    reshape,
    split,
    squeeze,
    stack,
    transpose,
    windows,
    zeros,
)  # fmt: skip
from rnnc._trace.tensor import (
    Operand,
    Tensor,
    as_tensor,
    broadcast_shapes,
    broadcast_to,
    cast,
    floating,
    promote,
    require_at_least,
    require_equal,
    typed_constant,
    with_shape,
)  # fmt: skip
from rnnc._trace.tracing import decide, fix, hint, trace

__all__ = [
    "BOOL", "DOUBLE", "FLOAT", "INT", "Operand", "Tensor", "arange", "as_tensor", "atan", "axes_of",
    "axis_of", "broadcast_shapes", "broadcast_to", "cast", "ceil", "check_range", "checked_positions", "clip",
    "composite", "concatenate", "cond", "contract", "cos", "decide", "erf", "erfc", "exp", "expand_dims",
    "expm1", "fix", "flip", "floating", "floor", "floor_divide", "fmod", "full", "hint", "in_double", "layer",
    "log", "log1p", "matmul", "max", "maximum", "mean", "measure", "min", "minimum", "moveaxis", "narrow",
    "pad", "power", "promote", "reduce", "relu", "remainder", "require_at_least", "require_equal", "reshape",
    "round", "rounded_to", "scan", "scatter", "sigmoid", "sign", "sin", "slice_bounds", "split", "sqrt",
    "squeeze", "stack", "sum", "take", "tanh", "trace", "transpose", "trunc", "trunc_divide",
    "typed_constant", "where", "windows", "with_shape", "zeros",
]  # fmt: skip
