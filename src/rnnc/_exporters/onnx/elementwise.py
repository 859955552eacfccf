"""Elementwise functions. ONNX broadcasts by itself, so operands go in unstretched."""

from collections.abc import Callable, Sequence

from onnx import TensorProto

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._exporters.onnx import composed
from rnnc._exporters.onnx.writer import Item, Items, Types, Writer, rule
from rnnc._ir.types import BOOL, DOUBLE, FLOAT, INT, TensorType
from rnnc._trace import Tensor
from rnnc._trace.tensor import apply

_SAME = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "pow": "Pow", "neg": "Neg", "abs": "Abs", "sqrt": "Sqrt",
    "floor": "Floor", "ceil": "Ceil", "round": "Round", "exp": "Exp", "log": "Log", "tanh": "Tanh",
    "sigmoid": "Sigmoid", "sin": "Sin", "cos": "Cos", "lt": "Less", "le": "LessOrEqual",
}  # fmt: skip


@rule(ops.Elementwise)
def _elementwise(w: Writer, op: ops.Elementwise, types: Types, xs: Items) -> str:
    cores, shape = [x.unstretched for x in xs], types[0].shape
    spans = all(any(x.type.shape[axis] == size for x in cores) for axis, size in enumerate(shape))
    if not _may_be_narrowed(op, cores):
        return FUNCTIONS[op.function](w, *(cores if spans else xs))
    if types[0].size != 1:
        return FUNCTIONS[op.function](w, *xs)
    pair = w.compute(lambda *xs: apply(op.function, *(t.concatenate([x.reshape(1)] * 2) for x in xs)), *xs)
    return w.compute(lambda y: t.reshape(y[:1], shape), pair).name


def _may_be_narrowed(op: ops.Elementwise, xs: Sequence[Item]) -> bool:
    """Whether ONNX Runtime's optimiser would read a float64 scalar constant here as float32.

    It would then drop a term that has become 0 or a factor that has become 1, or fuse the factor into a
    product. A constant of two or more elements is left alone.
    """
    doubles = (x.known for x in xs if x.type.dtype == DOUBLE)
    numbers = [x.item() for x in doubles if x is not None and x.size == 1]
    if op.function in ("add", "sub"):
        return any(0 < abs(number) < 2.0**-126 for number in numbers)
    return op.function in ("mul", "div") and bool(numbers)


def _same(kind: str) -> Callable[..., str]:
    return lambda w, *xs: w.node(kind, *(x.name for x in xs))


def _logical(kind: str) -> Callable[..., str]:
    return lambda w, *xs: _same(kind if xs[0].type.dtype == BOOL else f"Bitwise{kind}")(w, *xs)


def _composed(function: Callable[..., Tensor], in_float32: str | None = None) -> Callable[..., str]:
    """`in_float32` is a node that runtimes have for that type alone."""

    def write(w: Writer, x: Item) -> str:
        has_node = in_float32 is not None and x.type.dtype == FLOAT
        return w.node(str(in_float32), x.name) if has_node else w.compute(function, x).name

    return write


def _extreme(kind: str) -> Callable[..., str]:
    def write(w: Writer, a: Item, b: Item) -> str:
        if a.type.dtype.is_float and w.dialect.tensorrt:  # it does not promise that these keep NaN
            beats = w.node("Less", *((a.name, b.name) if kind == "Max" else (b.name, a.name)))
            if b.known is None or (b.known != b.known).any():
                beats = w.node("Or", beats, w.node("IsNaN", b.name))
            return w.node("Where", beats, b.name, a.name)
        if kind == "Max" and a.type.dtype == FLOAT and b.type.size == 1 and b.is_all(0):
            return w.node("Relu", a.name)
        return w.node(kind, a.name, b.name)

    return write


def _divide(w: Writer, a: Item, b: Item) -> str:
    """The processor traps on an integer division by 0, and on the least integer over -1."""
    if a.type.dtype.is_float or (b.known is not None and ((b.known > 0) | (b.known < -1)).all()):
        return w.node("Div", a.name, b.name)
    is_unsafe = w.compute(lambda b: (b == 0) | (b == -1), b).name
    quotient = w.node("Div", a.name, w.node("Where", is_unsafe, w.constant(1), b.name))
    return w.node("Where", is_unsafe, w.node("Mul", a.name, b.name), quotient)


def _to_int(w: Writer, x: Item) -> str:
    """ONNX leaves open what NaN and huge floats become."""
    if x.type.dtype == BOOL:
        return w.cast(x.name, INT.numpy)
    inside = w.cast(w.compute(lambda x: t.where(abs(x) < 2.0**63, x, 0), x).name, INT.numpy)

    def saturated(x: Tensor, inside: Tensor) -> Tensor:
        return t.where(x >= 2.0**63, 2**63 - 1, t.where(x <= -(2.0**63), -(2**63), inside))

    return w.compute(saturated, x, Item(inside, TensorType(INT, x.type.shape))).name


def _rounded(narrow: int) -> Callable[..., str]:
    return lambda w, x: w.cast(w.node("Cast", x.name, to=narrow), FLOAT.numpy)


def _unequal(w: Writer, a: Item, b: Item) -> str:
    is_nan_test = a.name == b.name and a.type.dtype.is_float
    return w.node("IsNaN", a.name) if is_nan_test else w.node("Not", _equal(w, a, b))


def _equal(w: Writer, a: Item, b: Item) -> str:
    if a.type.dtype == BOOL:
        return w.node("Not", w.node("Xor", a.name, b.name))
    return w.node("Equal", a.name, b.name)


def _select(w: Writer, condition: Item, a: Item, b: Item) -> str:
    if a.type.dtype != BOOL:
        return w.node("Where", condition.name, a.name, b.name)
    otherwise = w.node("And", w.node("Not", condition.name), b.name)  # runtimes lack Where on booleans
    return w.node("Or", w.node("And", condition.name, a.name), otherwise)


FUNCTIONS: dict[str, Callable[..., str]] = {
    **{function: _same(kind) for function, kind in _SAME.items()},
    **{function: _logical(function.title()) for function in ("and", "or", "xor", "not")},
    "max": _extreme("Max"),
    "min": _extreme("Min"),
    "div": _divide,
    "fmod": lambda w, a, b: w.node("Mod", a.name, b.name, fmod=1),
    "eq": _equal,
    "ne": _unequal,
    "select": _select,
    "expm1": _composed(composed.expm1),
    "log1p": _composed(composed.log1p),
    "erfc": _composed(composed.erfc),
    "erf": _composed(composed.erf, "Erf"),
    "atan": _composed(composed.atan, "Atan"),
    "round_half": _rounded(TensorProto.FLOAT16),
    "round_bfloat": _rounded(TensorProto.BFLOAT16),
    "to_float": lambda w, x: w.cast(x.name, FLOAT.numpy),
    "to_double": lambda w, x: w.cast(x.name, DOUBLE.numpy),
    "to_int": _to_int,
}
