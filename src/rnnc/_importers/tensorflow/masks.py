"""The masks of dynamic_rnn, which compares its counter with each row's length at every step."""

from rnnc import _trace as t
from rnnc._importers import sizes
from rnnc._importers.loops import Line, Step
from rnnc._importers.symbolic import is_pure
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Value
from rnnc._ir.types import TensorType
from rnnc._ops import Elementwise, Reduce, Reshape, origin
from rnnc._trace import Tensor
from rnnc._trace.tensor import unstretched


def is_before(step: Step | None, position: Tensor, lengths: Tensor) -> Tensor | None:
    """position < lengths, if the scan can hand that to the step."""
    if step is None or position.type != step.counter.type or not lengths.ndim or not step.is_outer(lengths):
        return None
    if (line := step.line(sizes.scalar_of(position))) is None:
        return None

    def masks(length: Dim) -> Tensor:
        positions = t.arange(length) if line == Line(0, 1) else t.arange(length) * line.stride + line.start
        return t.expand_dims(positions, *range(1, lengths.ndim + 1)) < lengths

    return step.item((lengths.value, line), TensorType(t.BOOL, lengths.shape), masks)


def idles_after(step: Step, count: Tensor, length: Dim) -> bool:
    """Whether the steps from `count` to `length` would keep every carry and give zeros.

    dynamic_rnn stops after its longest row, though its masks make the rest of the steps harmless.
    """
    for key, mask in step.items.items():
        if isinstance(key, tuple) and key[1] == Line(0, 1) and _reaches(count.value, key[0], length):
            held = all(_masked_value(carry.following, mask) is carry.inner.value for carry in step.carries)
            return held and all(_is_zero(_masked_value(y.inner, mask), step) for y in step.stacks)
    return False


def _reaches(count: Value, lengths: Value, length: Dim) -> bool:
    """Whether `count` is at least the longest of `lengths`, or else at least `length`."""
    known = sizes.scalar_of(Tensor(count))
    if is_pure(known) or count.node is None:
        return bool(dims.at_least(known, length))
    match count.node.op:
        case Elementwise("min" | "max" as function):
            return (all if function == "min" else any)(
                _reaches(x, lengths, length) for x in count.node.inputs
            )
        case Reduce("max") | Reshape():
            return count.node.inputs[0] is lengths
    return False


def _masked_value(y: Tensor, mask: Tensor) -> Value | None:
    """What `y` is where the mask is false."""
    node = y.value.node
    if node is None or node.op != Elementwise("select"):
        return None
    condition = node.inputs[0]
    condition = origin(condition)
    return node.inputs[2] if condition is mask.value else None


def _is_zero(value: Value | None, step: Step) -> bool:
    known = None if value is None else unstretched(Tensor(step.outer(value))).known
    return known is not None and not known.any()
