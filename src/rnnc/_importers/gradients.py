"""The source's rules for gradients, as marks in a graph that is imported for fine-tuning.

A mark is a composite that gives its first operand as it is. An ordinary import makes none.
"""

from collections.abc import Iterable
from typing import Any

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._importers.weights import NamedWeight, are_kept_apart
from rnnc._ir.graph import Op, Value
from rnnc._trace import Tensor

DETACHED = "detached"
PADDED_ROWS = "padded_rows"
UNKNOWN_GRADIENT = "unknown_gradient"


def detached(x: Tensor) -> Tensor:
    """`x`, through which no gradient passes."""
    if not are_kept_apart() or not _is_variable(x.value):
        return x
    return _marked(DETACHED, [x])


def padded_rows(rows: Tensor, table: Tensor, ids: Tensor, padding_id: int) -> Tensor:
    """`rows`, which are `table[ids]`. The row of `padding_id` gets no gradient."""
    return _marked(PADDED_ROWS, [rows, table, ids], padding_id=padding_id) if are_kept_apart() else rows


def unknown_gradient(x: Tensor, sources: Iterable[Tensor], reason: str) -> Tensor:
    """`x`, whose gradient the source passes on to `sources` in its own way.

    Training is refused with `reason` if one of them depends on a weight that is being trained.
    """
    if not are_kept_apart() or x.dtype in (t.BOOL, t.INT):
        return x
    live = [source for source in sources if may_need_gradient(source)]
    return _marked(UNKNOWN_GRADIENT, [detached(x), *live], reason=reason) if live else detached(x)


def may_need_gradient(x: Tensor) -> bool:
    """Whether a gradient could pass from `x` to a weight or an input."""
    pending, seen = [x.value], {x.value}
    while pending:
        value = pending.pop()
        if not _is_variable(value):
            continue
        if value.node is None or isinstance(value.node.op, NamedWeight):
            return True
        pending += set(value.node.inputs) - seen
        seen.update(value.node.inputs)
    return False


def mark_of(op: Op) -> str | None:
    name = op.name if isinstance(op, ops.Composite) else None
    return name if name in (DETACHED, PADDED_ROWS, UNKNOWN_GRADIENT) else None


def _is_variable(value: Value) -> bool:
    """A float that is neither constant nor detached."""
    is_detached = value.node is not None and mark_of(value.node.op) == DETACHED
    return value.type.dtype not in (t.BOOL, t.INT) and Tensor(value).known is None and not is_detached


def _marked(name: str, operands: list[Tensor], **attributes: Any) -> Tensor:
    named = {f"x{index}": x for index, x in enumerate(operands)}
    return t.composite(name, lambda x0, **_: [x0], named, **attributes)[0]
