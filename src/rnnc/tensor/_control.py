"""Recurrences and branches over nested values."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from rnnc import _trace as t
from rnnc._ir.dims import Dim
from rnnc._ir.graph import IllTypedError
from rnnc._ir.program import Tree
from rnnc._library.recurrent import length_mask
from rnnc._runtime.nesting import nester
from rnnc._trace import Tensor
from rnnc._trace.loops import Carry, ScanBuilder, alike
from rnnc._trace.tensor import copied
from rnnc.tensor._trees import flatten, leaves_like

# While a training step is traced: the step that each open scan has reached, from which random masks are made.
loop_counters: ContextVar[tuple[Tensor, ...] | None] = ContextVar("loop_counters", default=None)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    inputs: Any,
    state: Any,
    *,
    axis: int = 0,
    lengths: Any = None,
    mask: Any = None,
    reverse: bool = False,
    steps: Dim | None = None,
    until: Callable[[Any, Any], Any] | None = None,
) -> tuple[Any, ...]:
    """Runs `y, state = step(x, state)` for each x along an axis. Gives the stacked ys and the last state.

    Args:
        step: Called once, while compiling. It may use any tensor from outside.
        inputs: A tensor, nested tuples, lists and dicts of them, or None. So are `state` and y.
        state: The first state. A step must keep its nesting, shapes and types.
        axis: The axis of the inputs to run along, which is also where the ys are stacked.
        lengths: [batch]. Beyond its length, a row keeps its state and gives zeros.
        mask: Does the same wherever it is false. It is [steps, batch] for axis 0, else [batch, steps].
        reverse: Runs from the last step to the first. Each y stays at the position of its x.
        steps: How many steps to run. It is needed only where there are no inputs.
        until: `until(y, state)` is asked after each step whether to stop. It gives one boolean, or one for
            each row. Later ys are zeros, and a third result counts the steps that ran, in the same shape.
    """
    input_tree, sequences = _flat(inputs)
    state_tree, initial = _flat(state)
    if not sequences and steps is None:
        raise IllTypedError("a scan needs inputs to run along, or steps=")
    time_is_first = all(t.axis_of(axis, x.ndim) == 0 for x in sequences) if sequences else axis == 0
    sequences = [t.moveaxis(x, axis, 0) for x in sequences]
    steps = sequences[0].shape[0] if steps is None else steps
    live = step_mask(steps, lengths, mask, time_is_first)
    reason = "the inputs of a scan must be equally long"
    sequences = [t.with_shape(x, (steps, *x.shape[1:]), reason) for x in sequences]
    loop, counters = ScanBuilder(), loop_counters.get()
    with loop.body.active():
        carries, items = [loop.carry(x) for x in initial], [loop.sequence(x) for x in sequences]
        position = loop.item("position", loop.counter.type, t.arange)
        token = loop_counters.set(None if counters is None else (*counters, position))
        try:
            old = nester(state_tree)([carry.inner for carry in carries])
            y, following = output_and_state(step(nester(input_tree)(items), old))
        finally:
            loop_counters.reset(token)
        new = [copied(x) for x in leaves_like(state_tree, following, "the states before and after a step")]
        output_tree, outputs = _flat(y)
        rows, going, count = None if live is None else loop.sequence(live), None, None
        if until is not None:
            stops = until(nester(output_tree)(outputs), nester(state_tree)(new))
            rows, going, count = _stopping(loop, copied(stops), rows)
        for carry, x in zip(carries, new):
            x = alike(x, carry.inner.type, "a state")
            carry.following = x if rows is None else select_rows(rows, x, carry.inner)
        stacks = [loop.stack(x if rows is None else select_rows(rows, x)) for x in outputs]
    loop.finish(steps, reverse=bool(reverse), only_while=going)
    stacked = nester(output_tree)([t.moveaxis(y.stacked, 0, axis) for y in stacks])
    final = nester(state_tree)([carry.final for carry in carries])
    return (stacked, final) if count is None else (stacked, final, count.final)


def _stopping(loop: ScanBuilder, stops: Tensor, live: Tensor | None) -> tuple[Tensor | None, Carry, Carry]:
    """The rows that take this step, whether the loop goes on after it, and the count of steps."""
    if stops.dtype != t.BOOL or stops.ndim not in ((0, 1) if live is None else (1,)):
        wanted = (
            "one boolean, or one for each row"
            if live is None
            else "one boolean for each row of a masked scan"
        )
        raise IllTypedError(f"until= must give {wanted}, not {stops.type}; compare, then use `any` or `all`")
    going, count = loop.carry(t.as_tensor(True)), loop.carry(t.zeros(stops.shape, t.INT))
    if not stops.ndim:
        going.following, count.following = ~stops, count.inner + 1
        return None, going, count
    running = loop.carry(t.full(stops.shape, True))
    rows = running.inner if live is None else running.inner & live
    running.following, count.following = running.inner & ~(rows & stops), count.inner + rows
    going.following = t.max(running.following)
    return rows, going, count


def cond(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """Runs `then()` if a one-element condition holds, and else `otherwise()`. Their results must be alike."""
    trees: list[Tree] = []

    def results_of(branch: Callable[[], Any]) -> list[Tensor]:
        if trees:
            return [copied(y) for y in leaves_like(trees[0], branch(), "the results of the two branches")]
        tree, tensors = _flat(branch())
        trees.append(tree)
        return tensors

    results = t.cond(copied(condition), lambda: results_of(then), lambda: results_of(otherwise))
    return nester(trees[0])(results)


def step_mask(steps: Dim, lengths: Any, mask: Any, time_is_first: bool) -> Tensor | None:
    """[steps, batch]: the steps that both the lengths and the mask allow."""
    live = None
    if lengths is not None:
        counts = copied(lengths)
        if counts.ndim != 1 or counts.dtype != t.INT:
            raise IllTypedError(f"lengths= takes one integer for each row, not {counts.type}")
        live = length_mask(counts, steps)
    if mask is not None:
        layout = "[steps, batch]" if time_is_first else "[batch, steps]"
        shape = [steps, None if live is None else live.shape[1]]
        given = t.with_shape(copied(mask), shape if time_is_first else shape[::-1], f"a mask is {layout}")
        given = t.cast(given if time_is_first else given.T, t.BOOL)
        live = given if live is None else live & given
    return live


def select_rows(live: Tensor, x: Tensor, otherwise: Tensor | None = None) -> Tensor:
    """`x` where `live`, which covers its leading axes, holds. The default elsewhere is zero."""
    rest = x.shape[live.ndim :]
    x = t.with_shape(
        x,
        [*live.shape, *rest],
        "with lengths=, mask= or an until= for each row, states and outputs have a row for each",
    )
    live = t.reshape(live, [*live.shape, *[1] * len(rest)])
    return t.where(live, x, t.zeros((), x.dtype) if otherwise is None else otherwise)


def output_and_state(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise IllTypedError(f"a step must return the pair (output, state), not {result!r:.80}")
    return result[0], result[1]


def _flat(value: Any) -> tuple[Tree, list[Tensor]]:
    leaves: list[Any] = []
    tree = flatten(value, leaves)
    return tree, [copied(leaf) for leaf in leaves]
