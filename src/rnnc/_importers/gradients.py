"""The source's rules for gradients, as marks in a graph that is imported for fine-tuning.

A mark is a composite that gives its first operand as it is. An ordinary import makes none.
"""

from rnnc import _trace as t
from rnnc._importers.weights import are_kept_apart
from rnnc._trace import Tensor

DETACHED = "detached"


def detached(x: Tensor) -> Tensor:
    """`x`, through which no gradient passes."""
    if not are_kept_apart() or not _may_have_gradient(x):
        return x
    return t.composite(DETACHED, lambda x: [x], {"x": x})[0]


def _may_have_gradient(x: Tensor) -> bool:
    return x.dtype not in (t.BOOL, t.INT) and x.known is None
