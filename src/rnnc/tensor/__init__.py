"""The NumPy-like functions in which models, cells and converters are written.

They compute nothing: each adds to the graph that is being compiled. An operand is a `Tensor`, a number, a
size from a tensor's shape, a NumPy array or a PyTorch parameter. Arrays are copied.
"""

from rnnc import _trace
from rnnc._trace import Tensor
from rnnc.tensor._control import cond, scan
from rnnc.tensor._layers import avg_pool, batch_norm, conv, group_norm, layer_norm, max_pool, rms_norm
from rnnc.tensor._maths import (
    abs,
    all,
    any,
    argmax,
    argmin,
    ceil,
    clip,
    cos,
    cumsum,
    einsum,
    elu,
    erf,
    exp,
    expm1,
    floor,
    gelu,
    hard_sigmoid,
    leaky_relu,
    log,
    log1p,
    log_softmax,
    logsumexp,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    prod,
    relu,
    round,
    sigmoid,
    sign,
    silu,
    sin,
    softmax,
    softplus,
    softsign,
    sqrt,
    stop_gradient,
    sum,
    tanh,
    var,
    where,
)
from rnnc.tensor._shapes import (
    arange,
    asarray,
    broadcast_to,
    concatenate,
    expand_dims,
    fixed_size,
    flip,
    full,
    moveaxis,
    ones,
    ones_like,
    pad,
    reshape,
    split,
    squeeze,
    stack,
    take,
    take_along_axis,
    tile,
    transpose,
    zeros,
    zeros_like,
)

float32, float64, int64, bool_ = _trace.FLOAT, _trace.DOUBLE, _trace.INT, _trace.BOOL

__all__ = [
    "Tensor", "abs", "all", "any", "arange", "argmax", "argmin", "asarray", "avg_pool", "batch_norm",
    "bool_", "broadcast_to", "ceil", "clip", "concatenate", "cond", "conv", "cos", "cumsum", "einsum",
    "elu", "erf", "exp", "expand_dims", "expm1", "fixed_size", "flip", "float32", "float64", "floor", "full",
    "gelu",
    "group_norm", "hard_sigmoid", "int64", "layer_norm", "leaky_relu", "log", "log1p", "log_softmax",
    "logsumexp", "matmul", "max", "max_pool", "maximum", "mean", "min", "minimum", "moveaxis", "ones",
    "ones_like", "pad", "prod", "relu", "reshape", "rms_norm", "round", "scan", "sigmoid", "sign", "silu",
    "sin", "softmax", "softplus", "softsign", "split", "sqrt", "squeeze", "stack", "stop_gradient", "sum",
    "take", "take_along_axis", "tanh", "tile", "transpose", "var", "where", "zeros", "zeros_like",
]  # fmt: skip
