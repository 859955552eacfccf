"""Reshapes whose target was frozen at the exporter's sizes, in a model whose axes the user has opened."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul

from rnnc._ir import dims
from rnnc._ir.dims import Dim, Expr


def reopened_shape(
    source: Sequence[Dim],
    target: Sequence[Dim],
    frozen: Mapping[str, int],
    merges: dict[Dim, tuple[Dim, ...]],
) -> list[Dim] | None:
    """`target` with the opened axes of `source` put back. None if there are none, or their place is unclear.

    At the sizes in `frozen`, each axis covers a stretch of the running product of the shape. An opened axis
    goes into the target axis that covers its stretch. `merges` keeps the order of the factors of merged
    axes, for the reshape that splits them again.
    """
    used = {symbol.name for symbol in dims.symbols(*source)}
    if not used or not used <= set(frozen) or dims.symbols(*target):
        return None
    factors = [factor for size in source for factor in merges.get(size, (size,))]
    old = [dims.evaluate(factor, frozen) for factor in factors]
    new = [dims.evaluate(size, {}) for size in target]
    if -1 in new and (rest := -math.prod(new)) > 0:
        new[new.index(-1)] = math.prod(old) // rest
    if not new or min(old + new) < 1 or math.prod(old) != math.prod(new):
        return None
    old_starts, new_starts = ([*accumulate(sizes, mul, initial=1)] for sizes in (old, new))
    orders: list[list[Dim]] = [[] for _ in new]
    reached = new_starts[:-1]
    for index, factor in enumerate(factors):
        if isinstance(factor, Expr):
            axis = _home(index, old_starts, new_starts) if _is_one_axis(factor) else None
            if axis is None or (-1 in target and axis == len(new) - 1 and target[axis] == 1):
                return None  # view(-1, 1) makes a column at any batch size
            orders[axis] += [old_starts[index] // reached[axis], factor]
            reached[axis] = old_starts[index + 1]
    shape = []
    for order, done, end in zip(orders, reached, new_starts[1:]):
        parts = tuple(part for part in (*order, end // done) if part != 1)
        shape.append(dims.product(parts))
        if len(parts) > 1 and merges.setdefault(shape[-1], parts) != parts:
            merges[shape[-1]] = (shape[-1],)  # merged in two orders, so it cannot be split with certainty
    return shape


def _is_one_axis(size: Expr) -> bool:
    """A product such as 26 * batch does not say which factor comes first."""
    return len(size.terms) > 1 or (len(size.terms[0][0]), size.terms[0][1]) == (1, 1)


def _home(index: int, old: Sequence[int], new: Sequence[int]) -> int | None:
    """The target axis for source axis `index`. `old` and `new` are the running products of both shapes."""
    start, end = old[index], old[index + 1]
    if start == end:
        rivals = [axis for axis in range(len(old) - 1) if old[axis] == old[axis + 1] == start]
        ones = [axis for axis in range(len(new) - 1) if new[axis] == new[axis + 1] == start]
        if len(ones) == len(rivals):
            return ones[rivals.index(index)]
        if ones:
            return ones[0] if len(ones) == 1 else None
    # An axis of size 1 that lies between two joins the earlier, as the batch does in view(T * b, h).
    return next(
        (axis for axis in range(len(new) - 1) if start % new[axis] == 0 and new[axis + 1] % end == 0), None
    )
