"""Which products run in lower precision, and rounding a program's weights to match."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rnnc import _ops as ops
from rnnc._host.allocation import returnable_bytes
from rnnc._host.narrow_weights import NarrowWeights
from rnnc._ir import dims
from rnnc._ir.graph import Graph, Node, Op
from rnnc._ir.program import Half, Precision, Program
from rnnc._ir.rounding import LEVELS, bfloat_bits, channel_codes, channel_runs, column_scales
from rnnc._ir.stores import Place, Store, in_memory_order, is_dense
from rnnc._ir.types import FLOAT, Array
from rnnc._passes.offsets import relative_offsets, typical_size
from rnnc._passes.raw_inputs import raw_products
from rnnc._passes.rewriting import Rewriter, made_by, rewrite
from rnnc._reference import Interpreter
from rnnc._trace import Tensor
from rnnc._trace.builder import is_known

_LEAST_DEPTH, _LEAST_SIZE = 16, 2048
_MOST_DEPTH = 2**31 // LEVELS**2  # a 32-bit sum cannot overflow
NORMAL_RANGES = {"float16": (2.0**-14, 65504.0), "bfloat16": (2.0**-126, 255 * 2.0**120)}
MOST_OFFSET = 16  # see `relative_offsets`
# Weights make up for the scales of the features that they read. So a feature whose weights are far below the
# largest of their channels is probably far above the other features, and eight bits would lose both.
_LEAST_FEATURE = 0.03
# A product of raw inputs takes int8 only where it is the bulk of its model, and looks made for even features.
_LEAST_RAW_SIZE, _LEAST_RAW_FEATURE, _MOST_RAW_OFFSET = 1 << 20, 0.15, 0.5


class _Reading(NamedTuple):
    """What the graph shows of the values that a product reads."""

    is_raw: bool = False
    offset: float = 0.0


def _readings(graph: Graph, program: Program) -> dict[Node, _Reading]:
    raw, offsets = raw_products(graph, program), relative_offsets(graph)
    products = (node for node in graph.walk() if isinstance(node.op, ops.Contract))
    return {node: _Reading(node in raw, offsets.get(node, 0.0)) for node in products}


def mark_products(graph: Graph, program: Program) -> Graph:
    """Sets the precision of each `Contract` that is to run in the program's."""
    wanted = program.precision
    if wanted is None:
        return graph
    _survey(graph, wanted)
    readings = _readings(graph, program)

    def mark(rewriter: Rewriter, node: Node, operands: list[Tensor]) -> list[Tensor] | None:
        if not isinstance(node.op, ops.Contract) or node.op.precision or not is_known(operands[1].value):
            return None
        found = made_by(operands[1], ops.Constant)
        weights = found[0] if found else ops.Constant(np.asarray(operands[1].known))
        if not _is_narrowed(weights, node.op.batch, wanted, readings[node]):
            return None
        return rewriter.emit(replace(node.op, precision=wanted), operands)

    return rewrite(graph, mark)


def _survey(graph: Graph, precision: Precision) -> None:
    """Asks all that will be asked about each large matrix, so that it is restored only once for that."""
    makers = (node.inputs[1].node for node in graph.walk() if isinstance(node.op, ops.Contract))
    for weights in (x.op for x in makers if x and isinstance(x.op, ops.Constant) and x.op.place):
        weights.summary(typical_size)
        if _is_narrowed(weights, 0, precision, _Reading()) and precision == "int8":
            weights.summary(column_scales)


def is_worth_narrowing(weights: Array | Place, batch: int) -> bool:
    """Small products gain nothing. Of batched ones, groups are small, and Winograd's magnify the rounding."""
    is_large = weights.size >= max(_LEAST_SIZE, _LEAST_DEPTH * weights.shape[-1])
    return is_large and all(n == 1 for n in weights.shape[:batch])


def _is_narrowed(constant: ops.Constant, batch: int, precision: Precision, reading: _Reading) -> bool:
    weights = constant.place or constant.array
    if not is_worth_narrowing(weights, batch) or reading.offset > MOST_OFFSET:
        return False
    if precision != "int8":  # floats share no scale, so raw inputs come to no harm
        return constant.summary(suits_half, precision)
    depth = weights.size // weights.shape[-1]
    if reading.is_raw and (weights.size < _LEAST_RAW_SIZE or reading.offset > _MOST_RAW_OFFSET):
        return False
    least = _LEAST_RAW_FEATURE if reading.is_raw else _LEAST_FEATURE
    return depth < _MOST_DEPTH and constant.summary(_least_feature) >= least


def _least_feature(weights: Array) -> float:
    """The least root mean square of a row that is not zero, with each column scaled to a peak of 1."""
    matrix = weights.reshape(-1, weights.shape[-1])
    squares, is_read, channels = np.zeros(len(matrix)), np.zeros(len(matrix), bool), 0
    for sizes in map(np.abs, channel_runs(matrix)):
        if not np.isfinite(peaks := sizes.max(0)).all():
            return 0.0
        is_read |= sizes.any(1)
        sizes /= np.where(peaks > 0, peaks, 1)
        squares += np.einsum("ij,ij->i", sizes, sizes)
        channels += int(np.count_nonzero(peaks))
    return float(np.sqrt((squares[is_read] / max(channels, 1)).min(initial=1)))


def suits_half(weights: Array, half: Half) -> bool:
    """Whether the largest weight of each feature and of each channel keeps its digits. A NaN does not."""
    axes = range(weights.ndim)
    across = [tuple(other for other in axes if other != axis) for axis in axes]
    peaks = np.concatenate([np.maximum(weights.max(others), -weights.min(others)) for others in across])
    low, high = NORMAL_RANGES[half]
    return bool(((peaks == 0) | ((peaks >= low) & (peaks <= high))).all())


def round_weights(program: Program, precision: Precision) -> Program:
    """The program in `precision`, with weights that its file can hold compactly and without loss.

    Large matrices and embedding tables become int8 codes times scales, or else 16-bit floats.
    """
    finder = _UseFinder(_readings(program.graph, program), precision)
    finder.follow(program.graph, [None] * len(program.inputs))
    rounded: dict[Op, Op] = {}
    stores: dict[Hashable, Store | None] = {}  # a weight and its transpose are often rounded alike
    for constant, array in finder.arrays.items():
        matrices = {_spot(x): x for x in finder.integer_matrices[constant] if constant not in finder.wide}
        if constant in finder.exact or not (matrices or constant in finder.wide):
            continue
        if (key := (_spot(in_memory_order(array)), *matrices)) not in stores:
            half: Half = "bfloat16" if precision == "bfloat16" else "float16"
            stores[key] = _as_integers(array, [*matrices.values()]) if matrices else _as_halves(array, half)
        if (store := stores[key]) is not None:
            rounded[constant] = ops.Constant.at(Place(store, array.dtype, 0, array.shape, array.strides))
    return replace(program, graph=_with_constants(program.graph, rounded), precision=precision)


def _with_constants(graph: Graph, new: Mapping[Op, Op]) -> Graph:
    def change(op: Op) -> Op:
        bodies = {name: _with_constants(x, new) for name, x in vars(op).items() if isinstance(x, Graph)}
        return replace(op, **bodies) if bodies else new.get(op, op)

    return graph.map_ops(change, retype=lambda type: type)


def _spot(view: Array) -> Hashable:
    return view.ctypes.data, view.shape, view.strides


def _as_integers(array: Array, matrices: Sequence[Array]) -> Store:
    """The dense `array`, with these views of it rounded."""
    if len(matrices) == 1 and matrices[0].size == array.size and is_dense(matrices[0]):
        codes, scales = _empty_like(matrices[0], np.int8), []
        for part, target in zip(channel_runs(matrices[0]), channel_runs(codes)):
            target[...], scale = channel_codes(part, tuple(range(part.ndim - 1)))
            scales.append(scale)
        return NarrowWeights(codes, np.concatenate(scales, -1)).store()
    memory = returnable_bytes(array.nbytes)
    np.ndarray(array.shape, array.dtype, memory, 0, array.strides)[...] = array
    for x in matrices:
        view = np.ndarray(x.shape, x.dtype, memory, x.ctypes.data - array.ctypes.data, x.strides)
        for part in channel_runs(view):
            np.multiply(*channel_codes(part, tuple(range(part.ndim - 1))), out=part)
    return Store(array.nbytes, lambda: memory)


def _as_halves(array: Array, half: Half) -> Store | None:
    if not suits_half(array, half):
        return None
    source = in_memory_order(array).reshape(-1)
    halves = _empty_like(source, np.uint16 if half == "bfloat16" else np.float16)
    for part, target in zip(channel_runs(source), channel_runs(halves)):
        target[...] = bfloat_bits(part) if half == "bfloat16" else part
    return NarrowWeights(halves).store()


def _empty_like(array: Array, dtype: type[np.generic]) -> Array:
    """It is freed once the weights are packed, and the C library's heap might then keep it."""
    width = np.dtype(dtype).itemsize
    strides = [stride // array.itemsize * width for stride in array.strides]
    return np.ndarray(array.shape, dtype, returnable_bytes(array.size * width), 0, strides)


class _Weight(NamedTuple):
    constant: ops.Constant
    view: Array  # of its dense array


class _UseFinder:
    """Follows each large constant into layers and loops, as far as what reads it."""

    def __init__(self, readings: dict[Node, _Reading], precision: Precision) -> None:
        self._readings, self._precision = readings, precision
        self.arrays: dict[ops.Constant, Array] = {}
        self.integer_matrices: dict[ops.Constant, list[Array]] = defaultdict(list)  # channels come last
        self.wide: set[ops.Constant] = set()  # multiplied or looked up, but not in integers
        self.exact: set[ops.Constant] = set()  # also read by something else, or not to be rounded

    def follow(self, graph: Graph, inputs: Sequence[_Weight | None]) -> None:
        weights = dict(zip(graph.inputs, inputs))
        for node in graph.nodes:
            made = self._visit(graph, node, [weights.get(value) for value in node.inputs])
            weights.update(zip(node.outputs, [made]))
        self._keep([weights.get(value) for value in graph.outputs])

    def _visit(self, graph: Graph, node: Node, operands: list[_Weight | None]) -> _Weight | None:
        op = node.op
        match op, operands:
            case ops.Constant(array), _ if _is_large(array):
                if op not in self.arrays:
                    self.arrays[op] = array if is_dense(array) else array.copy("K")
                return _Weight(op, self.arrays[op])
            case ops.Composite(body=body), _:
                self.follow(body, operands)
            case ops.Cond(), _:
                for branch in op.graphs:
                    self.follow(branch, operands[1:])
            case ops.Scan(body=body, constants=count), _:
                self.follow(body, operands[:count])
                self._keep(operands[count:])
            case ops.Transpose() | ops.Reshape() | ops.Slice(), [_Weight(constant, view)] if _is_fixed(node):
                (result,) = op.evaluate(Interpreter({}), view)
                if not np.may_share_memory(result, view):
                    self.wide.add(constant)  # floats need no view, as they have no channels
                return _Weight(constant, result)
            case ops.Broadcast(), [_Weight() as weight] if _feeds_only_products(graph, node):
                return weight
            case ops.Contract(batch), [None, _Weight(constant, view)]:
                self._use(constant, view, batch, self._readings[node])
            case ops.Contract(batch, 1), [_Weight(constant, view), None] if view.ndim == batch + 2:
                self._use(constant, view.swapaxes(-1, -2), batch, self._readings[node])
            case ops.Take(0), [_Weight(constant, view), None] if view.ndim == 2:
                self._use(constant, view.T, 0, _Reading())
            case _:
                self._keep(operands)
        return None

    def _use(self, constant: ops.Constant, matrix: Array, batch: int, reading: _Reading) -> None:
        if reading.offset > MOST_OFFSET:
            self.exact.add(constant)
        elif self._precision == "int8" and _is_narrowed(ops.Constant(matrix), batch, "int8", reading):
            self.integer_matrices[constant].append(matrix)
        else:
            self.wide.add(constant)

    def _keep(self, weights: Sequence[_Weight | None]) -> None:
        self.exact.update(weight.constant for weight in weights if weight is not None)


def _is_large(array: Array) -> bool:
    stretched = any(step == 0 and size > 1 for step, size in zip(array.strides, array.shape))
    return array.dtype == FLOAT.numpy and array.ndim >= 2 and array.size >= _LEAST_SIZE and not stretched


def _is_fixed(node: Node) -> bool:
    start = node.op.start if isinstance(node.op, ops.Slice) else 0
    return not dims.symbols(start, *node.outputs[0].type.shape)


def _feeds_only_products(graph: Graph, node: Node) -> bool:
    return all(isinstance(user.op, ops.Contract) for user in graph.users[node.outputs[0]])
