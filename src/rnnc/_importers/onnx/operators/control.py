"""If and Scan."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rnnc import _trace as t
from rnnc._errors import FormatError, UnsupportedError
from rnnc._importers import sizes
from rnnc._importers.branches import condition_of, dry_run
from rnnc._importers.onnx.model import Graph
from rnnc._importers.onnx.registry import operator
from rnnc._importers.onnx.scope import Call, Scope
from rnnc._importers.onnx.values import Item, Typed, expect_tensor
from rnnc._importers.symbolic import is_pure
from rnnc._ir.types import TensorType
from rnnc._library.recurrent import length_mask
from rnnc._trace import Tensor


@operator("If")
def branch(
    call: Call, condition: Tensor, *, then_branch: Graph, else_branch: Graph
) -> Sequence[Item | Tensor]:
    branches = {True: then_branch, False: else_branch}
    known = condition_of(t.cast(condition, t.BOOL))
    if isinstance(known, bool):
        return call.scope.run_body(branches[known], [])
    scope = replace(call.scope, step=None)
    then, otherwise = (dry_run(partial(_tensors, scope, graph)) for graph in branches.values())
    always_run = then.types is not None and then.types == otherwise.types
    if always_run and then.types == (TensorType(t.BOOL, ()),) and then.is_safe and otherwise.is_safe:
        # A short-circuit `and` or `or`. As plain logic, it lets a loop find the count in its condition.
        flag = t.reshape(t.cast(condition, t.BOOL), ())
        return [(flag & _tensors(scope, then_branch)[0]) | (~flag & _tensors(scope, else_branch)[0])]
    if is_pure(known) and not always_run:
        return call.scope.run_body(branches[sizes.decided(known, "the model branches")], [])
    if then.fits != otherwise.fits:  # as where a sample rate picks a network with a frame width of its own
        what = "its other branch cannot run at these sizes, so the condition"
        t.check_range(t.cast(condition, t.INT), int(then.fits), int(then.fits), what)
        return scope.run_body(branches[then.fits], [])
    results: list[Typed] = []

    def traced(graph: Graph) -> list[Typed]:
        results[:] = _tensors(scope, graph)
        return list(results)

    try:
        chosen = t.cond(condition, lambda: traced(then_branch), lambda: traced(else_branch))
    except UnsupportedError as error:
        raise type(error)(f"{error}. If an input picks the branch, make it a constant with pin=") from None
    return _retyped(chosen, results)


def _tensors(scope: Scope, graph: Graph) -> list[Typed]:
    return [
        expect_tensor(y, "a result of a branch that is taken at run time") for y in scope.run_body(graph, [])
    ]


@operator("Scan")
def scan(
    call: Call,
    *inputs: Typed | None,
    body: Graph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Typed]:
    operands = [expect_tensor(x, "an input") for x in inputs[1 if call.opset < 9 else 0 :]]
    if not 0 < num_scan_inputs <= len(operands):
        raise FormatError(f"it scans {num_scan_inputs} of {len(operands)} inputs")
    states, sequences = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    scope = replace(call.scope, step=None)
    backward = directions or scan_input_directions or [0] * len(sequences)
    if call.opset < 9:
        return _scan_each_row(scope, body, states, sequences, backward, inputs[0])
    axes = scan_input_axes or [0] * len(sequences)
    sequences = [Typed(t.moveaxis(x, axis, 0), x.element) for x, axis in zip(sequences, axes, strict=True)]
    reverse = all(backward)
    finals, stacks = _scan(scope, body, states, _flipped(sequences, backward, reverse), reverse)
    stacks = _flipped(stacks, scan_output_directions or [0] * len(stacks), reverse)
    placed = zip(stacks, scan_output_axes or [0] * len(stacks), strict=True)
    return [*finals, *(Typed(t.moveaxis(y, 0, axis), y.element) for y, axis in placed)]


def _flipped(sequences: Sequence[Typed], backward: Sequence[int], reverse: bool) -> list[Typed]:
    """Flips those that run against the scan's own direction."""
    pairs = zip(sequences, backward, strict=True)
    return [Typed(t.flip(x, 0), x.element) if bool(back) != reverse else x for x, back in pairs]


def _retyped(tensors: Sequence[Tensor], models: Sequence[Typed]) -> list[Typed]:
    return [Typed(x, model.element) for x, model in zip(tensors, models)]


def _scan(
    scope: Scope,
    body: Graph,
    states: list[Typed],
    sequences: list[Typed],
    reverse: bool,
    mask: Tensor | None = None,
) -> tuple[list[Typed], list[Typed]]:
    """Where `mask` is false, a step keeps its states and gives zeros."""
    results: list[Typed] = []

    def step(carries: list[Tensor], items: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        arguments = _retyped(carries + items, states + sequences)
        results[:] = [expect_tensor(y, "a result of the body") for y in scope.run_body(body, arguments)]
        kept: list[Tensor] = list(results)
        if mask is not None:
            old = carries + [t.zeros((), y.dtype) for y in results[len(states) :]]
            kept = [t.where(items[-1], new, before) for new, before in zip(results, old)]
        return kept[: len(states)], kept[len(states) :]

    finals, stacks = t.scan(step, states, [*sequences, *([] if mask is None else [mask])], reverse=reverse)
    return _retyped(finals, states), _retyped(stacks, results[len(states) :])


def _scan_each_row(
    scope: Scope,
    body: Graph,
    states: list[Typed],
    sequences: list[Typed],
    backward: Sequence[int],
    lengths: Tensor | None,
) -> list[Typed]:
    """Opset 8 puts a batch axis first, and gives each row a length."""
    results: list[Typed] = []
    batch, steps = sequences[0].shape[:2]
    lengths = t.full([batch], steps) if lengths is None else lengths
    masks = t.transpose(length_mask(lengths, steps))

    def row(_: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        *operands, length, mask = items
        mirror = t.where(mask, length - 1 - t.arange(steps), 0)
        ordered = [
            t.take(x, mirror) if back else x
            for x, back in zip(operands[len(states) :], backward, strict=True)
        ]
        finals, stacks = _scan(
            scope, body, _retyped(operands, states), _retyped(ordered, sequences), False, mask
        )
        results[:] = finals + stacks
        return [], results

    return _retyped(t.scan(row, [], [*states, *sequences, lengths, masks])[1], results)
