"""What the branches of graph formats share: settling the condition, and learning about each side."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from rnnc._errors import FormatError, UnsupportedError
from rnnc._importers import sizes
from rnnc._importers.symbolic import Condition
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.graph import Guard, IllTypedError
from rnnc._ir.types import TensorType
from rnnc._ops import Contract
from rnnc._trace import Tensor
from rnnc._trace.builder import current
from rnnc._trace.sizes import Refinement


@dataclass(frozen=True)
class DryRun:
    fits: bool = True  # the sizes known so far, or the example's
    is_safe: bool = False  # it cannot fail, and holds no loop
    has_products: bool = False
    types: Sequence[TensorType] | None = None  # of its results, if it runs at any size


def condition_of(x: Tensor) -> Condition:
    """What the sizes show of a branch's condition, which is one boolean."""
    known: Condition = sizes.scalar_of(x)
    if isinstance(known, bool):
        refuse_empty_axes(
            partial(sizes.differs_when_empty, x), "the model takes another branch for an empty axis"
        )
    return known


def refuse_empty_axes(differs: Callable[[str], bool], reason: str) -> None:
    """Tracing takes each axis to hold something, which settles a test such as `len(x) == 0`.

    `differs` tells whether the test goes the other way with a symbol at 0. A guard then refuses such calls.
    """
    traced = current().sizes
    for name in traced.free:
        if differs(name):
            guard = Guard(
                dims.symbol(name), 1, False, f"{reason}; handle that case before you call the engine"
            )
            traced.guards.setdefault((guard.left - 1, False), guard)


def dry_run(side: Callable[[], Sequence[Tensor]], unless: Mapping[str, Dim] | None = None) -> DryRun:
    """At the sizes in `unless`, and no others, the side is not taken. Guards that they meet are free."""
    guards = len(current().sizes.guards)
    try:
        with sizes.dry_run() as builder:
            graph = builder.finish([], [builder.adopt(y.value) for y in side()])
            added = list(builder.sizes.guards.values())[guards:]
            is_free = all(_holds(guard, unless or {}) for guard in added)
            return DryRun(
                is_safe=not graph.has_effect and not any(node.op.graphs for node in graph.nodes),
                has_products=any(isinstance(node.op, Contract) for node in graph.nodes),
                types=graph.output_types if is_free else None,
            )
    except (UnsupportedError, FormatError) as error:
        return DryRun(fits=not isinstance(error, IllTypedError))
    except Refinement as refinement:
        if unless and refinement.name not in unless:
            raise  # what every other length needs of another axis may be asked of this length too
        return DryRun()


def _holds(guard: Guard, given: Mapping[str, Dim]) -> bool:
    difference = dims.substitute(guard.left - guard.right, given)
    return bool((dims.equal if guard.exact else dims.at_least)(difference, 0))
