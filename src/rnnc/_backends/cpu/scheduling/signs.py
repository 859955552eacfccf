"""Cheaper maths functions for operands whose sign is known, as in a decay, a softplus or a softmax.

A sign is 1 if no element is below zero, -1 if none is above, and otherwise 0. A NaN suits either sign.
"""

from collections.abc import Mapping
from dataclasses import replace

from rnnc._ir import dims
from rnnc._ir.types import FLOAT
from rnnc._schedule import steps
from rnnc._schedule.formulas import Apply, Formula, Literal, Read, Storing, Total
from rnnc._schedule.steps import Kernel, Reduction, Step
from rnnc._schedule.views import Buffer, View

_MOST_READ = 1 << 18  # elements of a constant
_NEVER_NEGATIVE = ("abs", "sqrt", "sigmoid", "exp", "exp_of_negative")
_KEEPING_SIGNS = ("tanh", "expm1", "log1p", "log1p_of_fraction")


def use_known_signs(schedule: list[Step], shared: Mapping[Buffer, View]) -> None:
    """Only for code that flushes denormals, since `exp_of_negative` gives none."""
    changing = {*shared, *steps.buffers(list(shared.values()))}
    for step in steps.walk(schedule):
        changing |= set() if isinstance(step, Kernel) else steps.buffers(steps.own_writes(step))
    signs = _Signs(changing)
    for step in steps.walk(schedule):
        if isinstance(step, Kernel):
            signs.follow(step)


class _Signs:
    def __init__(self, changing: set[Buffer]) -> None:
        """Buffers that are not `changing` are written before they are read, each element once in a pass."""
        self._changing, self._signs = changing, dict.fromkeys(changing, 0)
        self._maxima: dict[Buffer, tuple[View, View]] = {}  # the terms, and the result spread over them

    def follow(self, kernel: Kernel) -> None:
        total, (result, formula) = kernel.total, kernel.stores[0]
        is_first = result.memory not in self._signs  # the two sides of a branch store to one buffer
        if isinstance(total, Reduction):
            kernel.total = replace(total, formula=self._cheapened(total.formula))
        kernel.stores = [self._stored(*store) for store in kernel.stores]
        match total, formula:
            case Reduction("max", _, depth, Read(terms)), Total() if is_first:
                self._maxima[result.memory] = terms, result.insert(len(result.shape), depth)

    def _stored(self, view: View, formula: Formula) -> tuple[View, Formula]:
        formula, sign = self._cheapened(formula), self._sign(formula)
        self._signs[view.memory] = sign if self._signs.get(view.memory, sign) == sign else 0
        self._maxima.pop(view.memory, None)
        return view, formula

    def _cheapened(self, formula: Formula) -> Formula:
        if isinstance(formula, Storing):
            stores = tuple(self._stored(*store) for store in formula.stores)
            return replace(formula, stores=stores, formula=self._cheapened(formula.formula))
        if not isinstance(formula, Apply):
            return formula
        function, operands = formula.function, tuple(map(self._cheapened, formula.operands))
        match function, operands:
            case "exp", (x,) if self._sign(x) == -1:
                function = "exp_of_negative"
            case "log1p", (Apply("exp_of_negative"),):
                function = "log1p_of_fraction"
        return Apply(function, operands, formula.dtype)

    def _sign(self, formula: Formula) -> int:
        match formula:
            case _ if formula.dtype != FLOAT:
                return 0
            case Literal(value):
                return -1 if value < 0 else 1
            case Read(View(Buffer() as buffer)):
                if buffer not in self._signs and buffer.contents is not None:
                    self._signs[buffer] = _sign_of_constant(buffer)
                return self._signs.get(buffer, 0)
            case Apply(function) if function in _NEVER_NEGATIVE:
                return 1
            case Apply(function, (x,)) if function in (*_KEEPING_SIGNS, "neg"):
                return -self._sign(x) if function == "neg" else self._sign(x)
            case Apply("select", (Apply("lt", (Literal(0), x)), Apply("neg", (y,)), z)) if x == y == z:
                return -1
            case Apply("sub", (Read(terms), Read(largest))) if self._is_maximum(terms, largest):
                return -1
            case Apply("add" | "sub" | "mul" | "max" | "min" | "select" as function, (*_, x, y)):
                first, second = self._sign(x), self._sign(y) * (-1 if function == "sub" else 1)
                if function == "mul":
                    return 1 if x == y else first * second
                bound = {"max": 1, "min": -1}.get(function, 0)
                return first if first == second else bound if bound in (first, second) else 0
        return 0

    def _is_maximum(self, terms: View, largest: View) -> bool:
        if largest.buffer not in self._maxima or self._changing & steps.buffers([terms, largest]):
            return False
        return _pairing(terms, largest) == _pairing(*self._maxima[largest.memory])


def _pairing(a: View, b: View) -> object:
    """It is equal for two pairs of views that put the same elements side by side."""
    axes = [axis for axis in zip(a.shape, a.strides, b.strides) if axis[0] != 1]
    return a.buffer, a.offset, b.offset, sorted(axes, key=str)


def _sign_of_constant(buffer: Buffer) -> int:
    if buffer.contents is None or not dims.at_least(_MOST_READ, dims.product(buffer.shape)):
        return 0
    array = buffer.contents()
    return 1 if not (array < 0).any() else -1 if not (array > 0).any() else 0
