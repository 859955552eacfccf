"""Composites that ONNX has a node for. Any other is written as its body."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from rnnc import _ops as ops
from rnnc import _trace as t
from rnnc._exporters.onnx import cells
from rnnc._exporters.onnx.control import unless_empty, zeros
from rnnc._exporters.onnx.reductions import with_nans
from rnnc._exporters.onnx.writer import Dialect, Item, Items, Types, Writer, rule
from rnnc._exporters.preparation import LONGEST_PLAIN_SUM
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._library.convolution import Padding
from rnnc._trace import Tensor

_MOST_SPATIAL_AXES = 3
_MOST_OVERLAP = 4  # a long window is summed in float64, if copying all windows takes at most 4x the memory


class Layer(NamedTuple):
    fits: Callable[[Dialect, ops.Composite, Mapping[str, Tensor]], bool]
    write: Callable[[Writer, ops.Composite, Types, Mapping[str, Item]], str | Sequence[str]]


def has_node(dialect: Dialect, op: ops.Composite, operands: Sequence[Tensor]) -> bool:
    if any(x.dtype == t.DOUBLE for x in operands) and op.name != "cumsum":  # runtimes lack these in float64
        return False
    return op.name in _LAYERS and _LAYERS[op.name].fits(dialect, op, dict(zip(op.operands, operands)))


@rule(ops.Composite)
def _composite(w: Writer, op: ops.Composite, types: Types, xs: Items) -> str | Sequence[str]:
    """Writes a layer's node. The composites for which ONNX has none have been inlined by now."""
    write = partial(_LAYERS[op.name].write, w, op, types, dict(zip(op.operands, xs)))
    if op.name not in ("conv", "conv_transpose", "pool"):
        return write()
    # A stream's chunk may be too short to give a frame.
    places = dims.product(size for size in types[0].shape[2:] if not w.bounds.at_least(size, 1))
    return unless_empty(w, places, types, lambda: [str(write())], lambda: [zeros(w, types[0])])


def _softmax(w: Writer, op: ops.Composite, types: Types, xs: Mapping[str, Item]) -> str:
    kind = "Softmax" if op.name == "softmax" else "LogSoftmax"
    return w.node(kind, xs["x"].name, axis=dict(op.attributes)["axis"])


def _cumsum_fits(dialect: Dialect, op: ops.Composite, xs: Mapping[str, Tensor]) -> bool:
    return dict(op.attributes)["function"] == "add" and not dialect.tensorrt


def _cumsum(w: Writer, op: ops.Composite, types: Types, xs: Mapping[str, Item]) -> str:
    options, dtype = dict(op.attributes), types[0].dtype
    x = w.compute(lambda x: t.cast(x, t.DOUBLE) if dtype.is_float else x, xs["x"])
    flags = {name: int(options[name]) for name in ("exclusive", "reverse")}
    sums = Item(w.node("CumSum", x.name, w.constant(0), **flags), x.type)
    return w.compute(lambda y: t.cast(y, dtype), sums).name


def _layer_norm_fits(dialect: Dialect, op: ops.Composite, xs: Mapping[str, Tensor]) -> bool:
    """ONNX normalises the last axes, with weights that span no others."""
    axes, x = sorted(dict(op.attributes)["axes"]), xs["x"]
    if not axes or axes != list(range(axes[0], x.ndim)) or not _are_known(x.shape[axes[0] :]):
        return False
    weights = (xs[name] for name in ("scale", "offset") if name in xs)
    same_shape = op.body.output_types[0] == x.type
    return same_shape and all(size == 1 for weight in weights for size in weight.shape[: -len(axes)])


def _layer_norm(w: Writer, op: ops.Composite, types: Types, xs: Mapping[str, Item]) -> str:
    options = dict(op.attributes)
    first = min(options["axes"])
    shape = types[0].shape[first:]

    def spread(weight: Tensor) -> Tensor:
        return t.broadcast_to(t.reshape(weight, weight.shape[-len(shape) :]), shape)

    scale = xs.get("scale") or w.compute(lambda: t.as_tensor(1.0))
    offset = xs.get("offset") or w.compute(lambda: t.as_tensor(0.0))
    weights = (_dense(w, w.compute(spread, x)) for x in (scale, offset))
    return w.node("LayerNormalization", xs["x"].name, *weights, axis=first, epsilon=float(options["epsilon"]))


def _dense(w: Writer, x: Item) -> str:
    """A broadcast constant written out in full, since runtimes want a layer's weights to be constants."""
    if x.known is None or not x.type.is_static:
        return x.name
    return w.constant(np.broadcast_to(x.known, [dims.evaluate(n, {}) for n in x.type.shape]), x.known.dtype)


def _conv_fits(dialect: Dialect, op: ops.Composite, xs: Mapping[str, Tensor]) -> bool:
    if not xs["weight"].type.is_static or xs["x"].ndim > 2 + _MOST_SPATIAL_AXES:
        return False
    options = dict(op.attributes)
    if op.name == "conv":
        return True
    if dialect.tensorrt and max(options["strides"]) > 1 and max(options["dilations"]) > 1:
        return False
    cuts = zip(options["padding"], options["strides"])
    return all(_are_known(cut) and cut[0] >= 0 and -cut[1] < stride for cut, stride in cuts)


def _conv(w: Writer, op: ops.Composite, types: Types, xs: Mapping[str, Item]) -> str:
    options, x = dict(op.attributes), xs["x"]
    padding, extra = options["padding"], None
    if op.name == "conv_transpose":
        extra = [max(-after, 0) for _, after in padding]
        padding = [(before, max(after, 0)) for before, after in padding]
    elif not all(isinstance(width, int) and width >= 0 for width in _pads(padding)):
        x, padding = w.compute(lambda x: t.pad(x, padding), x), [(0, 0)] * len(padding)
    return w.products(
        "Conv" if op.name == "conv" else "ConvTranspose",
        [x.name, *(_dense(w, xs[name]) for name in ("weight", "bias") if name in xs)],
        kernel_shape=xs["weight"].type.shape[2:],
        strides=options["strides"],
        dilations=options["dilations"],
        pads=_pads(padding),
        group=options["groups"],
        output_padding=extra,
    )[0]


def _pool_fits(dialect: Dialect, op: ops.Composite, xs: Mapping[str, Tensor]) -> bool:
    options, x = dict(op.attributes), xs["x"]
    if x.dtype != t.FLOAT or x.ndim > 2 + _MOST_SPATIAL_AXES or not _are_known(options["kernel"]):
        return False
    if any(dilation > 1 for dilation in options["dilations"]):
        return False
    if options["kind"] == "max":
        return True
    window = math.prod(options["kernel"])
    if LONGEST_PLAIN_SUM < window <= _MOST_OVERLAP * math.prod(options["strides"]):
        return False
    is_plain = not options["ceil_mode"] and _within(options["padding"], options["kernel"])
    return options["kind"] == "average" and is_plain


def _pool(w: Writer, op: ops.Composite, types: Types, xs: Mapping[str, Item]) -> str:
    options, x = dict(op.attributes), xs["x"]
    kernel, strides, padding = options["kernel"], options["strides"], options["padding"]
    layout = {"kernel_shape": kernel, "strides": strides}
    if options["kind"] == "average":
        counted = int(options["count_padding"])
        return w.node("AveragePool", x.name, pads=_pads(padding), count_include_pad=counted, **layout)
    if options["ceil_mode"]:  # runtimes differ on the last window, so it gets the padding that it needs
        axes = zip(padding, x.type.shape[2:], types[0].shape[2:], strides, kernel)
        padding = [
            (before, dims.maximum((places - 1) * stride + span - size - before, after))
            for (before, after), size, places, stride, span in axes
        ]
    is_rectified = x.op == ops.Elementwise("max") and x.operands[1].is_all(0)
    if not _within(padding, kernel):
        x = w.compute(lambda x: t.pad(x, padding, -math.inf), x)
        padding, is_rectified = [(0, 0)] * len(padding), False

    def pooled(kind: str, function: Callable[[Tensor], Tensor]) -> Item:
        given = x if is_rectified else w.compute(function, x)
        return Item(w.node(kind, given.name, pads=_pads(padding), **layout), types[0])

    # Runtimes give the least finite float where a window is all -inf. Doubled, that one overflows.
    largest = pooled("MaxPool", lambda x: x * 0.5)
    largest = largest if is_rectified else w.compute(lambda y: y * 2, largest)
    return with_nans(w, largest, pooled("AveragePool", abs))


def _pads(padding: Padding) -> list[Dim]:
    return [pair[side] for side in (0, 1) for pair in padding]


def _within(padding: Padding, kernel: Sequence[int]) -> bool:
    return all(isinstance(n, int) and 0 <= n < size for pair, size in zip(padding, kernel) for n in pair)


def _are_known(sizes: Sequence[Dim]) -> bool:
    return all(isinstance(size, int) for size in sizes)


_LAYERS = {
    **dict.fromkeys(("lstm", "gru", "rnn"), Layer(cells.fits, cells.write)),
    **dict.fromkeys(("conv", "conv_transpose"), Layer(_conv_fits, _conv)),
    **dict.fromkeys(("softmax", "log_softmax"), Layer(lambda *_: True, _softmax)),
    "cumsum": Layer(_cumsum_fits, _cumsum),
    "layer_norm": Layer(_layer_norm_fits, _layer_norm),
    "pool": Layer(_pool_fits, _pool),
}
