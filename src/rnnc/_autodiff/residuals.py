"""What a forward scan saves for its gradient. The rest is worked out again on the way back."""

from collections.abc import Sequence

from rnnc import _ops as ops
from rnnc._autodiff.tape import VIEWS, needed_nodes
from rnnc._ir.graph import Graph, Op, Value

_CHEAP_ARITHMETIC = {"add", "sub", "mul", "neg", "abs", "max", "min"}
_CHEAP = _CHEAP_ARITHMETIC | {"eq", "ne", "lt", "le", "and", "or", "not", "select"}


def saved_values(
    joint: Graph, outputs: Sequence[Value], kept: Sequence[Value], carries: Sequence[Value]
) -> list[Value]:
    """The forward values to save at each step.

    `outputs` are the forward outputs, which come first among those of `joint`. `kept` are the scan's
    constants and sequences, which need no saving.
    """
    forward = needed_nodes(joint.nodes, outputs)
    made = [value for node in forward for value in node.outputs]
    gradients = joint.outputs[len(outputs) :]
    read = {*gradients, *(x for node in needed_nodes(joint.nodes, gradients, made) for x in node.inputs)}
    for node in reversed(forward):  # save what a view shows and not the view, unless that is a slice
        if isinstance(node.op, VIEWS) and not isinstance(node.op, ops.Slice) and node.outputs[0] in read:
            read.update(node.inputs)

    saved = [value for value in carries if value in read]
    at_hand = {*kept, *saved}
    for node in forward:
        if at_hand.issuperset(node.inputs) and (not node.inputs or _is_cheap(node.op)):
            at_hand.update(node.outputs)
        else:
            saved += [value for value in node.outputs if value in read]
            at_hand.update(saved)
    return saved


def _is_cheap(op: Op) -> bool:
    return isinstance(op, (*VIEWS, ops.Take)) or (isinstance(op, ops.Elementwise) and op.function in _CHEAP)
