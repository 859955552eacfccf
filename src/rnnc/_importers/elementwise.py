"""The functions of one tensor that ONNX, TensorFlow and MXNet define alike, by the first two's name."""

from collections.abc import Callable

from rnnc import _trace as t
from rnnc._library import activations, trigonometry
from rnnc._trace import Tensor

UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Acos": trigonometry.acos,
    "Acosh": trigonometry.acosh,
    "Asin": trigonometry.asin,
    "Asinh": trigonometry.asinh,
    "Atan": t.atan,
    "Atanh": trigonometry.atanh,
    "Ceil": t.ceil,
    "Cos": t.cos,
    "Cosh": trigonometry.cosh,
    "Erf": t.erf,
    "Expm1": t.expm1,
    "Log": t.log,
    "Log1p": t.log1p,
    "Relu": t.relu,
    "Sigmoid": t.sigmoid,
    "Sin": t.sin,
    "Sinh": trigonometry.sinh,
    "Softsign": activations.softsign,
    "Sqrt": t.sqrt,
    "Tan": trigonometry.tan,
    "Tanh": t.tanh,
}
