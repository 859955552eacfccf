"""The table of elementwise functions. Operands have one shape: broadcasting is a node of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rnnc._ir.graph import AxisMap, Evaluator, Op
from rnnc._ir.types import BOOL, DOUBLE, FLOAT, FLOATS, INT, Array, DType, TensorType
from rnnc._ops.rules import expect


@dataclass(frozen=True)
class Function:
    arity: int
    accepts: tuple[DType, ...]
    reference: Callable[..., Array]
    result: DType | None = None  # None: the operands' type


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, and give 0 when divided by 0."""
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, 0, (a - np.fmod(a, b)) // b)


def _to_int(x: Array) -> Array:
    """Rounds towards zero and saturates; NaN gives 0."""
    if x.dtype.kind != "f":
        return x.astype(np.int64)
    inside = np.where(np.abs(x) < 2.0**63, x, 0).astype(np.int64)
    return np.where(x >= 2.0**63, 2**63 - 1, np.where(x <= -(2.0**63), -(2**63), inside))


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.vectorize(function, otypes=[x.dtype])(x)


def _round_half(x: Array) -> Array:
    return x.astype(np.float32).astype(np.float16).astype(x.dtype)


def _round_bfloat(x: Array) -> Array:
    """A bfloat16 is the upper half of a float32."""
    bits = x.astype(np.float32).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)
    return np.where(x == x, rounded.view(np.float32), x)


_NUMBERS, _BITS, _ANY = (INT, *FLOATS), (BOOL, INT), (BOOL, INT, *FLOATS)

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, _NUMBERS, np.add),
    "sub": Function(2, _NUMBERS, np.subtract),
    "mul": Function(2, _NUMBERS, np.multiply),
    "div": Function(2, _NUMBERS, _divide),
    "fmod": Function(2, FLOATS, np.fmod),  # exact, with the sign of the first operand
    "pow": Function(2, FLOATS, np.power),
    "max": Function(2, _NUMBERS, np.maximum),  # max and min pass NaN on
    "min": Function(2, _NUMBERS, np.minimum),
    "neg": Function(1, _NUMBERS, np.negative),
    "abs": Function(1, _NUMBERS, np.abs),
    "sqrt": Function(1, FLOATS, np.sqrt),
    "floor": Function(1, FLOATS, np.floor),
    "ceil": Function(1, FLOATS, np.ceil),
    "round": Function(1, FLOATS, np.rint),  # halves go to the even neighbour
    "round_half": Function(1, (FLOAT,), _round_half),  # to the nearest float16
    "round_bfloat": Function(1, (FLOAT,), _round_bfloat),
    "exp": Function(1, FLOATS, np.exp),
    "expm1": Function(1, FLOATS, np.expm1),
    "log": Function(1, FLOATS, np.log),
    "log1p": Function(1, FLOATS, np.log1p),
    "tanh": Function(1, FLOATS, np.tanh),
    "sigmoid": Function(1, FLOATS, lambda x: 1 / (1 + np.exp(-x))),
    "erf": Function(1, FLOATS, _each(math.erf)),
    "erfc": Function(1, FLOATS, _each(math.erfc)),
    "sin": Function(1, FLOATS, np.sin),
    "cos": Function(1, FLOATS, np.cos),
    "atan": Function(1, FLOATS, np.arctan),
    "eq": Function(2, _ANY, np.equal, BOOL),
    "ne": Function(2, _ANY, np.not_equal, BOOL),
    "lt": Function(2, _NUMBERS, np.less, BOOL),
    "le": Function(2, _NUMBERS, np.less_equal, BOOL),
    "and": Function(2, _BITS, np.bitwise_and),
    "or": Function(2, _BITS, np.bitwise_or),
    "xor": Function(2, _BITS, np.bitwise_xor),
    "not": Function(1, _BITS, np.invert),
    "select": Function(3, _ANY, np.where),  # its first operand is the condition
    "to_float": Function(1, (*_BITS, DOUBLE), lambda x: x.astype(np.float32), FLOAT),
    "to_double": Function(1, (*_BITS, FLOAT), lambda x: x.astype(np.float64), DOUBLE),
    "to_int": Function(1, (BOOL, *FLOATS), _to_int, INT),
}


@dataclass(frozen=True)
class Elementwise(Op):
    function: str

    def infer(self, *operands: TensorType) -> tuple[TensorType]:
        function = FUNCTIONS.get(self.function)
        expect(function is not None and len(operands) == function.arity, self, *operands)
        assert function is not None
        last = operands[-1]
        wanted = [last] * function.arity
        if self.function == "select":
            wanted[0] = TensorType(BOOL, last.shape)
        expect(list(operands) == wanted and last.dtype in function.accepts, self, *operands)
        return (TensorType(function.result or last.dtype, last.shape),)

    def evaluate(self, evaluator: Evaluator, *operands: Array) -> list[Array]:
        with np.errstate(all="ignore"):
            return [np.asarray(FUNCTIONS[self.function].reference(*operands))]

    def axis_map(self, *operands: TensorType) -> AxisMap:
        return tuple((axis,) * len(operands) for axis in range(operands[0].rank))
