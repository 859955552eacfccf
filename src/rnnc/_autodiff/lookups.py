"""Embeddings: their sparse gradient, and projecting each distinct id of a batch only once.

Text repeats its words and its padding. So `table[ids] @ w` becomes `(table[distinct] @ w)[slots]`, and the
projection and both of its gradients shrink alike.
"""

from dataclasses import dataclass, replace

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._autodiff.cotangents import Rows
from rnnc._autodiff.tape import Site, Tape, Terms, rule
from rnnc._ir import dims
from rnnc._ir.graph import Node, Op, Value
from rnnc._library.indexing import cumsum
from rnnc._passes.rewriting import Rewriter
from rnnc._trace import Tensor
from rnnc._trace.tensor import emit

_PADDED = "padded_lookup"
_LEAST_WIDTH = 32  # below this, moving the projected rows costs what projecting them does


def looked_up(table: Tensor, ids: Tensor, padding_id: int | None) -> Tensor:
    """table[ids], for ids that are checked elsewhere. The row of `padding_id` gets no gradient."""
    if padding_id is None:
        return _taken(table, ids)
    operands = {"table": table, "positions": ids}
    return t.composite(_PADDED, lambda padding_id, **x: [_taken(**x)], operands, padding_id=padding_id)[0]


@rule(_PADDED)
def _padded(site: Site, op: ops.Composite) -> Terms:
    ids = site.operands[1]
    is_padding = t.expand_dims(ids == dict(op.attributes)["padding_id"], -1)
    return Rows.flattened(ids, t.where(is_padding, 0, site.cotangent)), None


@dataclass(frozen=True, eq=False)
class _Lookup:
    table: Tensor
    ids: Tensor
    padding_id: int | None


class DistinctIds:
    """A `Shortcut` that projects each distinct id once. It needs a `Measure`, so it cannot act in a loop."""

    def __init__(self) -> None:
        self._found: dict[tuple[Value, Value, int | None], tuple[Tensor, Tensor]] = {}
        self._distinct: set[Value] = set()

    def __call__(self, tape: Tape, op: Op, operands: list[Tensor]) -> list[Tensor] | None:
        if op == ops.Contract() and (lookup := self._lookup(tape, operands[0])):
            rows, slots = self._rows(tape, lookup)
            return tape.call(lambda rows, slots, w: [_taken(rows @ w, slots)], rows, slots, operands[1])
        if isinstance(op, ops.Scan):
            for index in range(op.constants + op.carries, len(operands)):
                products = _projections(op, op.body.inputs[index])
                if products and (lookup := self._lookup(tape, operands[index])):
                    rows, slots = self._rows(tape, lookup)
                    others = [*operands[:index], slots, *operands[index + 1 :]]
                    return tape.call(lambda *x: _scan_over_slots(op, index, products, *x), rows, *others)  # noqa: B023
        return None

    def _lookup(self, tape: Tape, x: Tensor) -> _Lookup | None:
        """What was looked up, if the last axis of `x` runs along the rows of a table of weights."""
        node = x.value.node
        if node is None or x.ndim < 2:
            return None
        op, operands = node.op, list(map(Tensor, node.inputs))
        is_padded = isinstance(op, ops.Composite) and op.name == _PADDED
        if is_padded or op == ops.Take(0):
            table, ids = operands
            is_wide = table.ndim == 2 and dims.at_least(table.shape[1], _LEAST_WIDTH)
            is_new = dims.at_least(ids.type.size, 1) and ids.value not in self._distinct
            if is_wide and is_new and tape.is_finite(table):
                return _Lookup(table, ids, dict(getattr(op, "attributes", ())).get("padding_id"))
        elif isinstance(op, ops.Transpose) and op.order[-1] == x.ndim - 1:
            inner = self._lookup(tape, operands[0])
            return inner and replace(inner, ids=t.transpose(inner.ids, op.order[:-1]))
        return None

    def _rows(self, tape: Tape, lookup: _Lookup) -> tuple[Tensor, Tensor]:
        """The rows of the distinct ids, and each id's *slot*: its position among them."""
        key = (lookup.table.value, lookup.ids.value, lookup.padding_id)
        if key not in self._found:
            ids, vocabulary = t.reshape(lookup.ids, [lookup.ids.type.size]), lookup.table.shape[0]
            places = t.arange(ids.shape[0])
            last_place = _taken(emit(ops.Scatter("set"), t.zeros([vocabulary], t.INT), ids, places), ids)
            seen = cumsum(t.cast(last_place == places, t.INT), 0)
            count = t.measure(seen[-1], dims.minimum(ids.shape[0], vocabulary), "distinct_ids", low=1)
            slots = _taken(seen, last_place) - 1
            distinct = emit(ops.Scatter("set"), t.zeros([count], t.INT), slots, ids)
            self._distinct.add(distinct.value)
            (rows,) = tape.call(lambda *x: [looked_up(x[0], x[1], lookup.padding_id)], lookup.table, distinct)
            self._found[key] = rows, t.reshape(slots, lookup.ids.shape)
        return self._found[key]


def _projections(op: ops.Scan, item: Value) -> list[Node]:
    """The products of a step's item with a matrix that is the same at every step."""
    fixed = set(op.groups(op.body.inputs)[0])
    for node in op.body.nodes:
        fixed.update(node.outputs if fixed.issuperset(node.inputs) else ())
    return [node for node in op.body.users[item] if node.op == ops.Contract() and node.inputs[1] in fixed]


def _scan_over_slots(
    op: ops.Scan, index: int, products: list[Node], rows: Tensor, *operands: Tensor
) -> list[Tensor]:
    """The scan, with slots in place of its operand at `index`, so that projecting `rows` is invariant."""
    constants, carries, sequences = op.groups(operands)
    slots: list[Tensor] = []

    def project(rewriter: Rewriter, node: Node, given: list[Tensor]) -> Tensor | None:
        return _taken(rows @ given[1], slots[0]) if node in products else None

    def body_inputs(state: list[Tensor], items: list[Tensor]) -> list[Tensor]:
        inputs = [*constants, *state, *items]
        slots.append(inputs[index])
        inputs[index] = _taken(rows, slots[0])
        return inputs

    return Rewriter(project).scan(op, carries, sequences, body_inputs)


def _taken(table: Tensor, positions: Tensor) -> Tensor:
    return emit(ops.Take(0), table, positions)
