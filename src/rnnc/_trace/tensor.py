"""The symbolic tensor, and how operands are brought to one type and shape."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from rnnc._errors import UnsupportedError
from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr, Shape
from rnnc._ir.graph import Guard, IllTypedError, Op, Value
from rnnc._ir.types import BOOL, DOUBLE, FLOAT, FLOATS, INT, Array, DType, TensorType
from rnnc._ops import FUNCTIONS, Broadcast, Concat, Constant, Elementwise, Reshape, Size, Slice
from rnnc._trace.builder import current, current_source, known_array


def _binary(function: str, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: apply(function, other, self) if swapped else apply(function, self, other)


def _reflected(method: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: method(promote(other, self)[0], self)


class Tensor:
    """Stands for an array while a model is traced. Operators follow NumPy, broadcasting included."""

    __slots__ = ("value",)
    __array_ufunc__ = None  # so that `array * tensor` comes to us

    # `methods.py` fills these in, from the functions that are built on this class.
    transpose: ClassVar[Callable[..., Tensor]]
    reshape: ClassVar[Callable[..., Tensor]]
    astype: ClassVar[Callable[[Tensor, Any], Tensor]]
    sum: ClassVar[Callable[..., Tensor]]
    mean: ClassVar[Callable[..., Tensor]]
    max: ClassVar[Callable[..., Tensor]]
    min: ClassVar[Callable[..., Tensor]]
    __getitem__: ClassVar[Callable[[Tensor, Any], Tensor]]
    __matmul__: ClassVar[Callable[[Tensor, Operand], Tensor]]
    __floordiv__: ClassVar[Callable[[Tensor, Operand], Tensor]]
    __mod__: ClassVar[Callable[[Tensor, Operand], Tensor]]
    __pow__: ClassVar[Callable[[Tensor, Operand], Tensor]]

    def __init__(self, value: Value) -> None:
        self.value = value

    @property
    def type(self) -> TensorType:
        return self.value.type

    @property
    def shape(self) -> Shape:
        return self.value.type.shape

    @property
    def dtype(self) -> DType:
        return self.value.type.dtype

    @property
    def ndim(self) -> int:
        return self.value.type.rank

    @property
    def known(self) -> Array | None:
        """The contents, if they are known while compiling."""
        return known_array(self.value)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def __repr__(self) -> str:
        return f"Tensor({self.type})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        raise UnsupportedError("NumPy cannot read a tensor while compiling; use the functions of rnnc.tensor")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise UnsupportedError("a tensor cannot be changed; make a new one with `where` or `concatenate`")

    def __bool__(self) -> bool:
        raise UnsupportedError("Python cannot branch on a tensor while compiling; use `where` or `cond`")

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape or not isinstance(self.shape[0], int):
            raise UnsupportedError(f"Python cannot loop over {self.type} while compiling; use `scan`")
        return (self[index] for index in range(self.shape[0]))

    def __truediv__(self, other: Operand) -> Tensor:
        return apply("div", *promote(self, other, among=FLOATS))

    def __rtruediv__(self, other: Operand) -> Tensor:
        return apply("div", *promote(other, self, among=FLOATS))

    def __neg__(self) -> Tensor:
        return apply("neg", self)

    def __abs__(self) -> Tensor:
        return apply("abs", self)

    def __invert__(self) -> Tensor:
        return apply("not", self)

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __rmatmul__, __rpow__ = _reflected(operator.matmul), _reflected(operator.pow)
    __rfloordiv__, __rmod__ = _reflected(operator.floordiv), _reflected(operator.mod)


Operand: TypeAlias = Tensor | Array | np.generic | Expr | float | int | bool

_WIDENING = [BOOL, INT, FLOAT, DOUBLE]
_CASTS = {INT: "to_int", FLOAT: "to_float", DOUBLE: "to_double"}


def emit_all(op: Op, *operands: Tensor) -> list[Tensor]:
    return [Tensor(value) for value in current().emit(op, *[x.value for x in operands])]


def emit(op: Op, *operands: Tensor) -> Tensor:
    (result,) = current().emit(op, *[x.value for x in operands])
    return Tensor(result)


def as_tensor(x: Operand | Sequence[Any], dtype: DType | None = None) -> Tensor:
    """A tensor from a number, a symbolic size or an array. The array must not change afterwards.

    Floats from Python or NumPy become float32, unless `dtype` asks for float64. See also `typed_constant`.
    """
    if isinstance(x, Expr):
        x = emit(Size(x))
    elif not isinstance(x, Tensor):
        array = np.asarray(x)
        if array.dtype.kind not in "biuf":
            raise UnsupportedError(f"a tensor cannot hold values of type {array.dtype}")
        own = DType.of(array.dtype)
        with np.errstate(over="ignore"):
            x = typed_constant(
                array.astype(np.float32) if own == DOUBLE and dtype in (None, FLOAT) else array
            )
    return x if dtype is None else cast(x, dtype)


def typed_constant(array: Array) -> Tensor:
    """`as_tensor` for an array whose type its model chose, so that float64 stays float64."""
    return emit(Constant(array.astype(DType.of(array.dtype).numpy, copy=False)))


def copied(x: Any, dtype: DType | None = None) -> Tensor:
    """`as_tensor` for what a user gives: an array that may change afterwards, or a PyTorch parameter."""
    if isinstance(x, Tensor | Expr):
        return as_tensor(x, dtype)
    if isinstance(x, list | tuple) and any(isinstance(item, Tensor | Expr) for item in x):
        parts = [copied(item, dtype) if isinstance(item, list | tuple) else item for item in x]
        first, *others = promote(*([copied(part, dtype) for part in parts] if dtype else parts))
        rows = [
            with_shape(row, first.shape, "the items of a list must have one shape")[None] for row in others
        ]
        return emit(Concat(0), first[None], *rows) if rows else first[None]
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        array = (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
        return as_tensor(typed_constant(array.copy()), dtype)
    return as_tensor(np.array(x), dtype)


def element_type(dtype: Any) -> DType:
    """The type that holds values of a NumPy or Python type. `float` is the usual float, float32."""
    try:
        return dtype if isinstance(dtype, DType) else FLOAT if dtype is float else DType.of(dtype)
    except (KeyError, TypeError):
        raise IllTypedError(f"a tensor holds float32, float64, int64 or bool, not {dtype!r}") from None


def cast(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype == dtype:
        return x
    return apply("ne", x, 0) if dtype == BOOL else apply(_CASTS[dtype], x)


def floating(x: Operand) -> Tensor:
    """Integers and booleans become float32; floats keep their type."""
    return promote(x, among=FLOATS)[0]


def promote(*operands: Operand, among: Sequence[DType] = _WIDENING) -> list[Tensor]:
    """The operands in the narrowest type, of those allowed, that holds them all.

    Numbers and NumPy arrays keep all their digits beside a float64 tensor, and do not make one themselves.
    """
    types = {x.value.type.dtype if isinstance(x, Tensor) else None for x in operands}
    if len(types) == 1 and types.pop() in among:
        return list(operands)  # type: ignore[arg-type]
    has_double = any(isinstance(x, Tensor) and x.dtype == DOUBLE for x in operands)
    tensors = [copied(x, DOUBLE if has_double else None) for x in operands]
    widest = max(_WIDENING.index(x.dtype) for x in tensors)
    dtype = next((dtype for dtype in _WIDENING[widest:] if dtype in among), _WIDENING[widest])
    return [cast(x, dtype) for x in tensors]


def apply(function: str, *operands: Operand) -> Tensor:
    """An entry of the elementwise table, on operands of any types and shapes that broadcast."""
    if function == "select":
        tensors = [as_tensor(operands[0], BOOL), *promote(*operands[1:])]
    else:
        tensors = promote(*operands, among=FUNCTIONS[function].accepts)
    shape = broadcast_shapes(*(x.shape for x in tensors))
    # Work at the smallest shape and stretch the result, so that constants fold and nothing is repeated.
    cores = [unstretched(broadcast_to(x, shape)) for x in tensors]
    if all(x.shape == shape for x in cores):
        return emit(Elementwise(function), *cores)
    core = tuple(size if any(x.shape[axis] != 1 for x in cores) else 1 for axis, size in enumerate(shape))
    return broadcast_to(emit(Elementwise(function), *(broadcast_to(x, core) for x in cores)), shape)


def unstretched(x: Tensor) -> Tensor:
    """What `x` was before it was broadcast."""
    node = x.value.node
    return Tensor(node.inputs[0]) if node is not None and isinstance(node.op, Broadcast) else x


def require_equal(a: Dim, b: Dim, reason: str) -> None:
    """Makes a == b hold: by uniting or fixing input axes where that settles it, otherwise by a guard."""
    current().sizes.require(Guard(a, b, True, reason), current_source())


def require_at_least(a: Dim, b: Dim, reason: str) -> None:
    current().sizes.require(Guard(a, b, False, reason), current_source())


def with_shape(x: Tensor, shape: Sequence[Dim | None], reason: str) -> Tensor:
    """`x`, required to have `shape` (None leaves an axis open) and typed so."""
    if x.ndim != len(shape):
        raise IllTypedError(f"{reason}: expected {len(shape)} axes, found {x.type}")
    for axis, (old, new) in enumerate(zip(x.shape, shape)):
        if new is not None and old != new:
            require_equal(old, new, reason)
            x = emit(Slice(axis, 0, new), x)
    return x


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Symbolic sizes are taken to be equal, unless the example has a 1 against a larger size."""
    if len(set(shapes)) == 1:
        return shapes[0]
    rank, sizes = max(map(len, shapes)), current().sizes
    result: list[Dim] = []
    for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        options = [size for size in column if size != 1] or [1]
        result.append(min(options, key=lambda size: (sizes.hint(size) == 1, isinstance(size, Expr))))
    return tuple(result)


def broadcast_to(x: Operand, shape: Sequence[Dim]) -> Tensor:
    x, shape = as_tensor(x), tuple(shape)
    if x.shape == shape:
        return x
    if x.ndim == len(shape) and all(old in (1, size) for old, size in zip(x.shape, shape)):
        return emit(Broadcast(shape), unstretched(x))
    reason = f"shape {list(x.shape)} is broadcast to {list(shape)}"
    if x.ndim > len(shape):
        raise IllTypedError(f"{reason}, which has fewer axes")
    new, hint = len(shape) - x.ndim, current().sizes.hint
    stretched = [
        old == 1 or (hint(old) == 1 and hint(size) not in (1, None)) or dims.equal(old, size) is False
        for old, size in zip(x.shape, shape[new:])
    ]
    x = unstretched(with_shape(x, [1 if one else size for one, size in zip(stretched, shape[new:])], reason))
    if new:
        x = emit(Reshape((1,) * new + x.shape), x)
    return x if x.shape == shape else emit(Broadcast(shape), x)
