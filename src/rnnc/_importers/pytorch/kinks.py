"""Functions with a kink, spelled for fine-tuning so that the slope at the kink is autograd's.

A parameter may start on a kink, such as the bound of a clamp, and with another slope would never leave it.
"""

from rnnc import _trace as t
from rnnc._importers.weights import are_kept_apart
from rnnc._library import indexing
from rnnc._trace import Operand, Tensor
from rnnc._trace.tensor import apply


def clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """On a bound, `x` gets the whole gradient."""
    if not are_kept_apart():
        return t.clip(x, low, high)
    x = x if low is None else t.where(x >= low, x, t.maximum(x, low))
    return x if high is None else t.where(x <= high, x, t.minimum(x, high))


def extreme_of_two(function: str, a: Tensor, b: Tensor) -> Tensor:
    """A tie is shared, even with a constant."""
    result = apply(function, a, b)
    return (
        t.where(a == b, 0.5 * a + 0.5 * b, result) if are_kept_apart() and result.dtype.is_float else result
    )


def extreme_along(function: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    """Along an axis, the first of a tie gets the whole gradient."""
    if axis is None or not x.ndim or not are_kept_apart():
        return t.reduce(function, x, axis, keepdims)
    first = (indexing.argmax if function == "max" else indexing.argmin)(x, axis, keepdims=True)
    value = indexing.take_along_axis(x, first, axis, wrap=False)
    return value if keepdims else t.squeeze(value, axis)
