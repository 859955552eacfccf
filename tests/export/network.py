"""Runs the network that TensorRT's parser makes of a model, layer by layer, in NumPy and PyTorch.

No GPU is needed, and a node that the parser misreads gives a wrong answer here as it would in an engine.
Each function below is named after the type of layer that it runs. An unknown layer fails the test.
TensorRT does not promise that a maximum or a clip keeps NaN, so here they drop it.
"""

from collections import ChainMap

import frameworks
import numpy as np
import torch
from torch.nn import functional

from rnnc._exporters.tensorrt.library import library

trt = frameworks.require("tensorrt_rtx")

CLASSES = {name[1:-5].upper(): kind for name, kind in vars(trt).items() if name.endswith("Layer")}
CLASSES |= {
    "CONDITIONALINPUT": trt.IIfConditionalInputLayer,
    "CONDITIONALOUTPUT": trt.IIfConditionalOutputLayer,
}


def divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


FUNCTIONS = {
    "SUM": np.add, "SUB": np.subtract, "PROD": np.multiply, "DIV": divide, "FLOOR_DIV": np.floor_divide,
    "MAX": np.fmax, "MIN": np.fmin, "POW": np.power, "AND": np.logical_and, "OR": np.logical_or,
    "XOR": np.logical_xor, "EQUAL": np.equal, "LESS": np.less, "GREATER": np.greater, "NOT": np.logical_not,
    "NEG": np.negative, "ABS": np.abs, "SIGN": np.sign, "SQRT": np.sqrt, "RECIP": np.reciprocal,
    "FLOOR": np.floor, "CEIL": np.ceil, "ROUND": np.rint, "EXP": np.exp, "LOG": np.log, "SIN": np.sin,
    "COS": np.cos, "ATAN": np.arctan, "ISNAN": np.isnan,
    "ERF": lambda x: torch.erf(torch.tensor(x)).numpy(),
}  # fmt: skip
ACTIVATIONS = {
    "RELU": lambda x, alpha, beta: np.fmax(x, 0),
    "TANH": lambda x, alpha, beta: np.tanh(x),
    "SIGMOID": lambda x, alpha, beta: 1 / (1 + np.exp(-x)),
    "HARD_SIGMOID": lambda x, alpha, beta: np.fmin(np.fmax(alpha * x + beta, 0), 1),
    "CLIP": lambda x, alpha, beta: np.fmin(np.fmax(x, alpha), beta),
}


class Network:
    def __init__(self, model):
        logger = library("tensorrt_rtx").logger
        self.builder = trt.Builder(logger)
        network = self.builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self.parser = trt.OnnxParser(network, logger)  # it owns the weights
        assert self.parser.parse(model.SerializeToString())
        self.inputs = [*map(network.get_input, range(network.num_inputs))]
        self.outputs = [*map(network.get_output, range(network.num_outputs))]
        self.layers = [*map(network.get_layer, range(network.num_layers))]
        self.kinds = {layer: layer.type.name for layer in self.layers}
        for layer, kind in self.kinds.items():
            layer.__class__ = CLASSES[kind.replace("_", "")]
        self.makers = {layer.get_output(0): layer for layer in self.layers if layer.num_outputs}

    @property
    def ports(self):
        return [(x.name, x.dtype, tuple(x.shape)) for x in self.inputs + self.outputs]

    def __call__(self, *arrays):
        known = ChainMap(dict(zip(self.inputs, arrays, strict=True)))
        with np.errstate(all="ignore"):
            # In order, so that the recursion is shallow and no loop repeats what comes before it.
            for tensor in self.makers:
                self.value(tensor, known, eager=True)
            for layer in self.of_kind("ASSERTION"):
                holds = self.value(layer.get_input(0), known, eager=True)
                assert holds is None or holds.all(), layer.message
            return [self.value(y, known) for y in self.outputs]

    def of_kind(self, kind, loop=None):
        return [x for x in self.layers if self.kinds[x] == kind and (loop is None or x.loop is loop)]

    def value(self, tensor, known, eager=False):
        """With `eager`, what belongs inside a loop or a branch is left for later."""
        if tensor is None or tensor in known:
            return known.get(tensor)
        layer = self.makers[tensor]
        kind, operands = self.kinds[layer], [*map(layer.get_input, range(layer.num_inputs))]
        if kind == "LOOP_OUTPUT":
            start = [x.get_input(0) for k in ("RECURRENCE", "ITERATOR") for x in self.of_kind(k, layer.loop)]
            if eager and not all(x in known for x in start):
                return None
            self.run_loop(layer.loop, known)
            return known[tensor]
        if eager and (
            kind in ("RECURRENCE", "ITERATOR") or not all(x is None or x in known for x in operands)
        ):
            return None
        if kind == "CONDITIONAL_OUTPUT":
            (condition,) = (x for x in self.of_kind("CONDITION") if x.conditional is layer.conditional)
            result = self.value(operands[0 if self.value(condition.get_input(0), known) else 1], known)
        else:
            result = globals()[kind.lower()](layer, *(self.value(x, known) for x in operands))
        if tensor.dtype == trt.bfloat16:
            known[tensor] = torch.tensor(result).bfloat16().float().numpy()
        else:
            known[tensor] = np.asarray(result, trt.nptype(tensor.dtype))
        return known[tensor]

    def run_loop(self, loop, known):
        (limit,), results = self.of_kind("TRIP_LIMIT", loop), self.of_kind("LOOP_OUTPUT", loop)
        assert limit.kind == trt.TripLimit.COUNT
        states = {x: self.value(x.get_input(0), known) for x in self.of_kind("RECURRENCE", loop)}
        sequences = {
            x: np.moveaxis(self.value(x.get_input(0), known), x.axis, 0)[:: -1 if x.reverse else 1]
            for x in self.of_kind("ITERATOR", loop)
        }
        stacks = {y: [] for y in results if y.kind != trt.LoopOutput.LAST_VALUE}
        for step in range(self.value(limit.get_input(0), known)):
            given = states | {x: sequence[step, ...] for x, sequence in sequences.items()}
            inner = known.new_child({x.get_output(0): array for x, array in given.items()})
            for y, stack in stacks.items():
                stack.append(self.value(y.get_input(0), inner))
            states = {x: self.value(x.get_input(1), inner) for x in states}
        for y in results:
            if y in stacks:
                assert len(stacks[y]) == self.value(y.get_input(1), known)
                result = np.stack(stacks[y][:: -1 if y.kind == trt.LoopOutput.REVERSE else 1], y.axis)
            else:
                result = states[self.makers[y.get_input(0)]]
            known[y.get_output(0)] = result


def constant(layer):
    shape = tuple(layer.shape)
    return np.zeros(shape) if 0 in shape else np.reshape(layer.weights, shape)


def identity(layer, x):
    return x


cast = conditional_input = identity


def shape(layer, x):
    return x.shape


def elementwise(layer, *xs):
    return FUNCTIONS[layer.op.name](*xs)


unary = elementwise


def activation(layer, x):
    return ACTIVATIONS[layer.type.name](x, layer.alpha, layer.beta)


def select(layer, *xs):
    return np.where(*xs)


def concatenation(layer, *xs):
    return np.concatenate(xs, layer.axis)


def squeeze(layer, x, axes):
    return np.squeeze(x, tuple(axes.flat))


def unsqueeze(layer, x, axes):
    return np.expand_dims(x, tuple(axes.flat))


def shuffle(layer, x, sizes=None):
    x = x.transpose([layer.first_transpose[axis] for axis in range(x.ndim)])
    if sizes is None and layer.reshape_dims is not None:
        sizes = tuple(layer.reshape_dims)
    if sizes is not None:
        x = x.reshape(
            [x.shape[i] if n == 0 and layer.zero_is_placeholder else n for i, n in enumerate(sizes)]
        )
    return x.transpose([layer.second_transpose[axis] for axis in range(x.ndim)])


def slice(layer, x, starts=None, sizes=None, strides=None, padding=0, axes=None):
    starts = tuple(layer.start) if starts is None else starts
    sizes = tuple(layer.shape) if sizes is None else sizes
    strides = tuple(layer.stride) if strides is None else strides
    if axes is None:
        axes = layer.axes or range(x.ndim)
    for axis, start, size, stride in zip(axes, starts, sizes, strides, strict=True):
        positions, length = start + np.arange(size) * stride, x.shape[axis]
        is_inside = (positions >= 0) & (positions < length)
        if not is_inside.all():
            assert layer.mode == trt.SampleMode.FILL
            edge = np.full([*x.shape[:axis], 1, *x.shape[axis + 1 :]], 0 if padding is None else padding)
            x = np.concatenate([x, edge.astype(x.dtype)], axis)
        x = np.take(x, np.where(is_inside, positions, length), axis)
    return x


def gather(layer, x, positions):
    assert layer.mode == trt.GatherMode.DEFAULT
    return np.take(x, positions, layer.axis)


def scatter(layer, x, positions, updates):
    assert layer.mode == trt.ScatterMode.ND
    result = x.copy()
    result[tuple(np.moveaxis(positions, -1, 0))] = updates
    return result


def fill(layer, sizes=None, start=None, step=None):
    assert layer.operation == trt.FillOperation.LINSPACE
    (count,) = layer.shape if sizes is None else sizes
    return (layer.alpha if start is None else start) + np.arange(count) * (
        layer.beta if step is None else step
    )


def matrix_multiply(layer, a, b):
    operands = ((a, layer.op0), (b, layer.op1))
    return np.matmul(
        *(x.swapaxes(-1, -2) if op == trt.MatrixOperation.TRANSPOSE else x for x, op in operands)
    )


def axes_in(mask):
    return tuple(axis for axis in range(8) if mask >> axis & 1)


def reduce(layer, x):
    return FUNCTIONS[layer.op.name].reduce(x, axes_in(layer.axes), keepdims=layer.keep_dims)


def cumulative(layer, x, axis):
    assert not layer.exclusive
    return (
        np.flip(np.cumsum(np.flip(x, int(axis)), int(axis)), int(axis))
        if layer.reverse
        else np.cumsum(x, int(axis))
    )


def topk(layer, x, count=None):
    assert x.size == 1
    return x


def softmax(layer, x):
    return torch.softmax(torch.tensor(x), *axes_in(layer.axes)).numpy()


def normalization(layer, x, scale, offset):
    centred = x - x.mean(axes_in(layer.axes), keepdims=True)
    return centred / np.sqrt(x.var(axes_in(layer.axes), keepdims=True) + layer.epsilon) * scale + offset


def padded(layer, x, value=0, sign=1):
    assert layer.padding_mode == trt.PaddingMode.EXPLICIT_ROUND_DOWN
    widths = [sign * n for pair in reversed([*zip(layer.pre_padding, layer.post_padding)]) for n in pair]
    return functional.pad(torch.as_tensor(x).float(), widths, value=value)


def convolution(layer, x, kernel=None, bias=None):
    kernel = torch.tensor(layer.kernel if kernel is None else kernel).float()
    kernel = kernel.reshape(layer.num_output_maps, -1, *layer.kernel_size_nd)
    layout = tuple(layer.stride_nd), 0, tuple(layer.dilation_nd), layer.num_groups
    return biased(layer, getattr(torch, f"conv{x.ndim - 2}d")(padded(layer, x), kernel, None, *layout), bias)


def deconvolution(layer, x, kernel=None, bias=None):
    kernel = torch.tensor(layer.kernel if kernel is None else kernel).float()
    kernel = kernel.reshape(x.shape[1], -1, *layer.kernel_size_nd)
    layout = tuple(layer.stride_nd), 0, 0, layer.num_groups, tuple(layer.dilation_nd)
    y = getattr(torch, f"conv_transpose{x.ndim - 2}d")(torch.tensor(x).float(), kernel, None, *layout)
    return biased(layer, padded(layer, y, sign=-1), bias)


def biased(layer, y, bias):
    bias = layer.bias if bias is None else bias
    return y.numpy() + (np.reshape(bias, [-1, *[1] * (y.ndim - 2)]) if bias.size else 0)


def pooling(layer, x):
    rank, layout = x.ndim - 2, (tuple(layer.window_size_nd), tuple(layer.stride_nd))
    if layer.type == trt.PoolingType.MAX:
        x = np.fmax(x, np.finfo(x.dtype).min)
        return getattr(functional, f"max_pool{rank}d")(padded(layer, x, -np.inf), *layout).numpy()
    mean = getattr(functional, f"avg_pool{rank}d")
    share = mean(padded(layer, np.ones_like(x), 0 if layer.average_count_excludes_padding else 1), *layout)
    return (mean(padded(layer, x), *layout) / share).numpy()
