"""Products whose left operand is first turned into narrow *codes*, a word of which meets a few weights.

Each gives the product, and the formula that makes a float of its total.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from rnnc import _ops as ops
from rnnc._backends.cpu.scheduling.context import CpuScheduler
from rnnc._backends.cpu.scheduling.packing import pack
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._ir.rounding import LEVELS, channel_runs, column_scales
from rnnc._ir.stores import Place
from rnnc._ir.types import BOOL, FLOAT, Array
from rnnc._schedule.formulas import Apply, Formula, Literal, Read, Total
from rnnc._schedule.narrow import Element, Narrow, per_word
from rnnc._schedule.sizes import nominal
from rnnc._schedule.steps import Kernel, Product, Reduction
from rnnc._schedule.views import Buffer, View, reshaped

_TINY = 1e-30  # the scale of a row of zeros


def _bfloat_product(
    s: CpuScheduler, op: ops.Contract, left: View, weights: ops.Constant
) -> tuple[Product, Formula]:
    runs, as_left = _distinct_runs(left)
    x = Read(runs)
    is_nan = Apply("ne", (x, x), BOOL)  # the upper half of some NaNs is an infinity
    rounded = Apply("select", (is_nan, Literal(np.nan, FLOAT), apply("round_bfloat", x)), FLOAT)
    codes = _codes(s, rounded, runs.shape, 1, Narrow.BFLOAT)
    if (key := (weights, op.batch, "pairs")) not in s.context.constants:
        matrix = weights.place or weights.array
        s.context.constants[key] = pack(matrix, op.batch, s.context.machine, Narrow.BFLOAT, 2)
    return _product(s, as_left(codes), s.context.constants[key], op.batch), Total(FLOAT)


def _rounding_product(
    s: CpuScheduler, op: ops.Contract, left: View, weights: ops.Constant
) -> tuple[Product, Formula]:
    """Each row of `left` is scaled on its own, so that no row depends on the rest of its batch.

    A NaN becomes any code at all, but its row's scale is NaN too.
    """
    kept, depth = left.shape[: -op.depth], left.shape[-op.depth :]
    peak, scales, factors = (View.fresh(FLOAT, kept) for _ in range(3))
    levels = Literal(float(LEVELS), FLOAT)
    stores: list[tuple[View, Formula]] = [
        (peak, Total(FLOAT)),
        (scales, apply("div", Read(peak), levels)),
        (factors, apply("div", levels, Read(peak))),
    ]
    s.block.append(Kernel(kept, stores, s.source, Reduction("max", _TINY, depth, apply("abs", Read(left)))))
    rounded = apply("round", apply("mul", Read(left), Read(factors.insert(len(kept), depth))))
    codes = _integer_codes(s, rounded, left.shape, op.depth)

    matrix = weights.place or weights.array
    if op.depth > 1:
        matrix = weights.array.reshape(*(1,) * op.batch, -1, matrix.shape[-1])
    steps = weights.summary(column_scales)
    product, total = _integer_product(
        s, op, codes, weights, matrix, steps, partial(weights.summary, _code_sums)
    )
    columns = _per_column(s, (weights, "scales"), lambda: steps, FLOAT, kept)
    rows = Read(scales.insert(len(kept), matrix.shape[-1:]))
    return product, apply("mul", apply("mul", Apply("convert", (total,), FLOAT), rows), columns)


def _code_sums(weights: Array) -> Array:
    return np.concatenate([_column_sums(np.rint(x / column_scales(x))) for x in channel_runs(weights)])


def _column_sums(whole: Array) -> Array:
    sums: Array = whole.sum(tuple(range(whole.ndim - 1)), np.int32)
    return sums


def _exact_product(
    s: CpuScheduler, op: ops.Contract, left: View, weights: ops.Constant
) -> tuple[Product, Formula]:
    """`left` holds integers from -128 to 127, or NaNs. Each column of the weights spans at most 256 integers.

    A column that int8 cannot hold is shifted until it can, and the sum of each row makes up for that. That
    sum also carries a NaN to the result.
    """
    kept, matrix = left.shape[: -op.depth], weights.array
    runs, as_left = _distinct_runs(left)
    codes = as_left(_integer_codes(s, Read(runs), runs.shape, 1))
    sums, nans = row_sums(s, op, left)
    axes = tuple(range(matrix.ndim - 1))
    shifts = np.clip(0, matrix.max(axes) - 127, matrix.min(axes) + 128)
    whole = matrix - shifts
    product, total = _integer_product(s, op, codes, weights, whole, None, partial(_column_sums, whole))
    row_sum, row_nan = (Read(view.insert(len(kept), matrix.shape[-1:])) for view in (sums, nans))
    if shifts.any():
        shifted = _per_column(s, (weights, "shifts"), lambda: shifts, Narrow.INT32, kept)
        total = apply("add", total, apply("mul", row_sum, shifted))
    return product, apply("add", Apply("convert", (total,), FLOAT), row_nan)


NARROW_PRODUCTS: dict[object, Callable[..., tuple[Product, Formula]]] = {
    "bfloat16": _bfloat_product,
    "int8": _rounding_product,
    "integers": _exact_product,
}


def row_sums(s: CpuScheduler, op: ops.Contract, left: View) -> tuple[View, View]:
    """The sum of each row of whole numbers; and 0 for each, or NaN if it holds one."""
    kept, (runs, as_left), terms = left.shape[: -op.depth], _distinct_runs(left), left
    if runs != left:
        partial = View.fresh(FLOAT, runs.shape[:-1])
        summing = Reduction("add", 0.0, runs.shape[-1:], Read(runs))
        s.block.append(Kernel(partial.shape, [(partial, Total(FLOAT))], s.source, summing))
        terms = as_left(partial.insert(1, (1,)))
    sums, nans = View.fresh(Narrow.INT32, kept), View.fresh(FLOAT, kept)
    stores = [(nans, apply("mul", Total(FLOAT), Literal(0.0, FLOAT))), (sums, Total(FLOAT))]
    s.block.append(
        Kernel(kept, stores, s.source, Reduction("add", 0.0, terms.shape[len(kept) :], Read(terms)))
    )
    return sums, nans


def _distinct_runs(left: View) -> tuple[View, Callable[[View], View]]:
    """The runs along the last axis, without the repeats that overlapping windows make.

    The function takes a view that has something else for each of those runs, and repeats it as `left` does.
    """
    *outer, size = left.shape
    strides = [stride // size for stride in left.strides[:-1]]
    count = 1 + sum((n - 1) * stride for n, stride in zip(outer, strides))
    in_runs = left.strides == (*(stride * size for stride in strides), 1)
    steps = [stride for stride in strides if stride != 0]
    if not in_runs or len(set(steps)) == len(steps) or any(nominal(stride) < 0 for stride in steps):
        return left, lambda view: view

    def as_left(view: View) -> View:
        spaced = (stride * view.strides[0] for stride in strides)
        return replace(view, shape=(*outer, view.shape[1]), strides=(*spaced, view.strides[1]))

    return replace(left, shape=(count, size), strides=(size, 1)), as_left


def _codes(s: CpuScheduler, formula: Formula, shape: dims.Shape, depth: int, element: Element) -> View:
    """Stores the formula, with its last `depth` axes as one of whole words. Gives the start of each word."""
    kept, size, group = shape[:-depth], nominal(dims.product(shape[-depth:])), per_word(element)
    steps = nominal(dims.ceildiv(size, group))
    codes = View.fresh(element, (*kept, steps * group))
    s.block.append(Kernel(shape, [(reshaped(codes.narrow(len(kept), 0, size), shape), formula)], s.source))
    if element == Narrow.BFLOAT:  # what lies past the end meets a weight of zero, which a NaN would survive
        s.block.store(codes.narrow(len(kept), size, -size % group), Literal(0.0, FLOAT), s.source)
    return codes.narrow(len(kept), 0, steps, group)


def _integer_codes(s: CpuScheduler, formula: Formula, shape: dims.Shape, depth: int) -> View:
    machine = s.context.machine
    if machine.dot_offset:
        formula = apply("add", formula, Literal(float(machine.dot_offset), FLOAT))
    return _codes(s, formula, shape, depth, Narrow.INT8 if machine.dot_depth == 4 else Narrow.INT16)


def _integer_product(
    s: CpuScheduler,
    op: ops.Contract,
    codes: View,
    weights: ops.Constant,
    matrix: Array | Place,
    scales: Array | None,
    sums: Callable[[], Array],
) -> tuple[Product, Formula]:
    """`scales` make int8 of the matrix, and `sums` adds up its columns then. The 32-bit totals may wrap."""
    machine, key = s.context.machine, (weights, op)
    if key not in s.context.constants:
        s.context.constants[key] = pack(matrix, op.batch, machine, Narrow.INT8, machine.dot_depth, scales)
    product, total = _product(s, codes, s.context.constants[key], op.batch), Total(Narrow.INT32)
    if not machine.dot_offset:
        return product, total
    kept = codes.shape[: -product.depth]
    excess = _per_column(s, (*key, "excess"), lambda: machine.dot_offset * sums(), Narrow.INT32, kept)
    return product, apply("sub", total, excess)


def _product(s: CpuScheduler, codes: View, packed: View, batch: int) -> Product:
    depth = len(packed.shape) - batch - 2
    return Product(codes, packed, batch, depth, packed=True, is_cold=s.context.weights_overflow)


def _per_column(
    s: CpuScheduler, key: object, make: Callable[[], Array], element: Element, rows: tuple[Dim, ...]
) -> Read:
    if key not in s.context.constants:
        vector = make().astype(element.numpy).ravel()
        s.context.constants[key] = View.dense(Buffer(element, vector.shape, lambda: vector), vector.shape)
    return Read(s.context.constants[key].insert(0, rows))


def apply(function: str, *operands: Formula) -> Formula:
    return Apply(function, operands, operands[0].dtype)
