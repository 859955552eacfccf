"""Functions applied to a model's tensors directly: keras.ops in Keras 3, and TensorFlow's in Keras 2.

Both are looked up in one table, by a name in lower case without underscores. A shape is a tuple of sizes
rather than a tensor, so that it can shape other tensors.
"""

import inspect
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers import casts
from rnnc._importers.gradients import detached
from rnnc._importers.keras.integers import IntegerTypes
from rnnc._importers.keras.layers.activations import FUNCTIONS, exact_gelu, rectified
from rnnc._importers.keras.layers.norms import unit_length
from rnnc._importers.keras.model import Layer, Version, flatten, mapped
from rnnc._importers.layers import floored_quotient, repeat, swap_axes, typed_mean, without_nan
from rnnc._importers.operators import result_count
from rnnc._ir.dims import Expr
from rnnc._library import activations, indexing
from rnnc._library.einsum import einsum
from rnnc._trace import Tensor

# Other spellings of arguments.
_SYNONYMS = {
    "x1": "x", "a": "x", "input": "x", "inputs": "x", "input_tensor": "x", "tensor": "x", "features": "x",
    "logits": "x", "params": "x", "values": "x", "value": "x", "t": "x", "x2": "y", "b": "y",
    "newshape": "shape", "perm": "axes", "dim": "axis", "keep_dims": "keepdims", "slice_spec": "key",
    "x_min": "low", "x_max": "high", "clip_value_min": "low", "clip_value_max": "high",
    "alpha": "negative_slope", "indices_or_sections": "parts", "num_or_size_splits": "sizes",
    "multiples": "repeats", "pad_width": "paddings", "num_classes": "depth", "other": "y",
    "adj_x": "transpose_a", "adj_y": "transpose_b",
}  # fmt: skip


def apply_operation(
    layer: Layer, args: Sequence[Any], kwargs: Mapping[str, Any], version: Version, integers: IntegerTypes
) -> Any:
    if layer.kind == "TensorFlowOpLayer":
        name, args, kwargs = _from_node(layer, flatten(args))
    else:
        name = _name(layer)
        kwargs = {**_settings(layer), **kwargs}
    if name.endswith("softmax") and layer.config.get("axis", -1) is None:
        raise UnsupportedError("keras.ops takes axis=None to mean all the axes at once; give it an axis")
    function = _TABLE[name]
    parameters = inspect.signature(function).parameters
    named = {key if key in parameters else _SYNONYMS.get(key, key): value for key, value in kwargs.items()}
    # An argument that the table's function lacks may be dropped only if it is None or False.
    named = {
        key: value
        for key, value in named.items()
        if key in parameters or not (key in ("name", "out_type") or value is None or value is False)
    }
    try:
        bound = inspect.signature(function).bind(*args, **named)
    except TypeError as error:
        raise UnsupportedError(f"its arguments are unsupported ({error}); register a converter") from None
    operands = flatten(list(bound.arguments.values()))
    if not version.since(3):
        function = _IN_TENSORFLOW.get(name, function)
    if _needs_doubles(name, operands, version, integers):
        args, named = mapped(lambda x: t.cast(x, t.DOUBLE) if isinstance(x, Tensor) else x, [args, named])
    result = unmasked(function(*args, **named))
    if bound.arguments.get("dtype") is not None:
        return integers.declare(result, _type_name(bound.arguments["dtype"]))
    return mapped(lambda y: integers.result(y, name, operands), result)


def _needs_doubles(name: str, operands: Sequence[Any], version: Version, integers: IntegerTypes) -> bool:
    """Whether Keras computes in float64 with these integers, which float32 would round."""
    if name == "divide" or (name == "mean" and version.since(3)):
        return integers.divide_in_double(operands)
    has_doubles = any(isinstance(x, np.ndarray | np.generic) and x.dtype == np.float64 for x in operands)
    has_integers = {x.dtype for x in operands if isinstance(x, Tensor)} == {t.INT}
    return has_doubles and has_integers and version.since(3)


def unmasked(result: Any) -> Any:
    """The same values as new objects, which have no mask."""
    return mapped(lambda y: Tensor(y.value) if isinstance(y, Tensor) else y, result)


def operation_objection(layer: Layer) -> str | None:
    return None if _name(layer) in _TABLE else f"the operation {_title(layer)}"


def _title(layer: Layer) -> str:
    if layer.kind == "TensorFlowOpLayer":
        return str(layer.config.get("node_def", {}).get("op"))
    return str(layer.config.get("function", layer.kind))


def _name(layer: Layer) -> str:
    title = _title(layer)
    namespace, _, name = title.removeprefix("compat.v1.").rpartition(".")
    if namespace not in ("", "math", "nn", "linalg", "__operators__") or title == "compat.v1.where":
        return f"tf.{title}"  # elsewhere the same names have other meanings
    name = name.replace("_", "").lower()
    return _ALIASES.get(name, name)


def _settings(layer: Layer) -> dict[str, Any]:
    """A keras.ops node keeps the arguments that are not tensors in its config."""
    if "function" in layer.config:
        return {}
    settings = {key: value for key, value in layer.config.items() if key != "name"}
    return {key: value for key, value in settings.items() if key != "dtype" or not isinstance(value, dict)}


def _from_node(layer: Layer, tensors: list[Any]) -> tuple[str, list[Any], dict[str, Any]]:
    """Before TensorFlow 2.4 an operation was stored as a graph node, with its constant inputs beside it."""
    name, stored = _name(layer), layer.config["node_def"].get("attr", {})
    for position, value in sorted((int(key), value) for key, value in layer.config["constants"].items()):
        tensors.insert(position, value)
    settings: dict[str, Any] = {}
    for key, value in stored.items():
        if "type" not in value and key != "N":
            listed = value.get("list", {}).get("i", [])
            settings[key] = value["b"] if "b" in value else int(value["i"]) if "i" in value else None
            settings[key] = value.get("f", [int(item) for item in listed] or settings[key])
    if name == "cast":
        settings["dtype"] = stored["DstT"]["type"].removeprefix("DT_").lower()
    if name == "squeeze":
        settings["axis"] = settings.pop("squeeze_dims", None)
    if name in ("concatenate", "stack"):
        tensors = [tensors] if name == "stack" else [tensors[:-1], tensors[-1]]
    return name, tensors, settings


def _tensor(x: Any) -> Tensor:
    is_mixed = isinstance(x, list | tuple) and any(isinstance(item, Tensor | Expr) for item in flatten(x))
    return t.stack(_tensors(*x)) if is_mixed else t.as_tensor(x)


def _tensors(*operands: Any) -> list[Tensor]:
    """The operands as tensors of one type. A number keeps all its digits beside a float64 tensor."""
    is_plain = [not any(isinstance(item, Tensor | Expr) for item in flatten(x)) for x in operands]
    return t.promote(*(x if plain else _tensor(x) for x, plain in zip(operands, is_plain)))


def _plain(value: Any) -> Any:
    """Sizes and axes as Python values."""
    if isinstance(value, Tensor):
        if value.known is None:
            raise UnsupportedError("a size or an axis depends on data; register a converter")
        value = value.known
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(_tensor(x))


def _binary(function: Callable[[Any, Any], Any], keeps_sizes: bool = False) -> Callable[..., Any]:
    def call(x: Any, y: Any) -> Any:
        if keeps_sizes and isinstance(x, int | Expr) and isinstance(y, int | Expr):
            return function(x, y)
        return function(*_tensors(x, y))

    return call


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=None, keepdims=False: function(_tensor(x), _plain(axis), keepdims)


def _variance(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return t.mean((x - t.mean(x, axis, keepdims=True)) ** 2, axis, keepdims)


def _get_item(x: Any, key: Any) -> Any:
    def piece(item: Any) -> Any:
        if isinstance(item, dict):
            item = slice(item["start"], item["stop"], item["step"])
        return mapped(_plain, item) if isinstance(item, slice) else item

    key = tuple(map(piece, key)) if isinstance(key, list | tuple) else piece(key)
    if isinstance(x, tuple):
        return x[key[0] if isinstance(key, tuple) else key]
    return x[key]


def _strided_slice(
    x: Any, begin: Any, end: Any, strides: Any, begin_mask: int = 0, end_mask: int = 0,
    ellipsis_mask: int = 0, new_axis_mask: int = 0, shrink_axis_mask: int = 0,
) -> Any:  # fmt: skip
    key: list[Any] = []
    for index, (start, stop, step) in enumerate(zip(*_plain([begin, end, strides]))):
        bit = 1 << index
        if (ellipsis_mask | new_axis_mask) & bit:
            key.append(... if ellipsis_mask & bit else None)
        elif shrink_axis_mask & bit:
            key.append(start)
        else:
            key.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step))
    return _get_item(x, key)


def _stack(x: Any, axis: int = 0) -> Any:
    if all(isinstance(item, int | Expr) for item in x):
        return tuple(x)
    return t.stack(_tensors(*x), axis)


def _concatenate(x: Any, axis: int = 0) -> Any:
    if all(isinstance(size, int | Expr) for size in flatten(x)) and all(len(y) == len(flatten(y)) for y in x):
        return tuple(flatten(x))
    return t.concatenate(_tensors(*x), _plain(axis))


def _squeeze(x: Tensor, axis: Any = None) -> Tensor:
    if axis is not None:
        return t.squeeze(x, *flatten(_plain(axis)))
    if not x.type.is_static:
        raise UnsupportedError("with no axis, the rank of its result depends on the sizes; give it an axis")
    return t.squeeze(x, *(a for a, size in enumerate(x.shape) if size == 1))


def _split(x: Tensor, sizes: Any = None, axis: int = 0, parts: Any = None) -> list[Tensor]:
    """TensorFlow lists the sizes of the parts, and keras.ops the places of the cuts."""
    sizes, total = _plain(sizes if parts is None else parts), x.shape[axis]
    if isinstance(sizes, list) and parts is not None:
        sizes = [end - start for start, end in zip([0, *sizes], [*sizes, total])]
    elif isinstance(sizes, list):
        sizes = [total - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return t.split(x, sizes if isinstance(sizes, list) else result_count(sizes), axis)


def _unstack(x: Any, axis: int = 0, num: int | None = None) -> list[Any]:
    if isinstance(x, tuple):
        return list(x)
    count = t.fix(x.shape[axis], "it is the number of results") if num is None else num
    return [t.squeeze(part, axis) for part in t.split(x, result_count(count), axis)]


def _matmul(x: Any, y: Any, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    x, y = _tensors(x, y)
    return (t.moveaxis(x, -1, -2) if transpose_a else x) @ (t.moveaxis(y, -1, -2) if transpose_b else y)


def _einsum(*operands: Any, subscripts: str | None = None, equation: str | None = None) -> Tensor:
    items = list(operands)
    text = subscripts or equation or items.pop(0)
    return einsum(text, *_tensors(*items))


def _type_name(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    name = {"half": "float16", "float": "float32", "double": "float64"}.get(name, name)
    if not re.fullmatch(r"bool|bfloat16|float(16|32|64)|u?int(8|16|32|64)", name):
        raise UnsupportedError(f"a cast to {name} is not supported; use a wider float, an integer or bool")
    return name


def _cast(x: Any, dtype: Any) -> Tensor:
    return casts.cast(_tensor(x), _type_name(dtype))


def _filled(value: int) -> Callable[..., Tensor]:
    def call(x: Tensor, dtype: Any = None, optimize: bool = True) -> Tensor:
        return t.full(x.shape, value, x.dtype) if dtype is None else _cast(t.full(x.shape, value), dtype)

    return call


def _repeat(x: Tensor, repeats: Any, axis: int) -> Tensor:
    (count,) = flatten(_plain(repeats))
    return repeat(x, count, axis)


def _pad(x: Tensor, paddings: Any, mode: str = "constant", constant_values: Any = None) -> Tensor:
    if mode.lower() not in ("constant", "reflect"):
        raise UnsupportedError(f"the mode {mode!r} is not supported; register a converter")
    return indexing.pad(x, [tuple(pair) for pair in _plain(paddings)], mode.lower(), constant_values or 0)


def _one_hot(x: Tensor, depth: int, axis: int | None = -1, dtype: Any = None) -> Tensor:
    hot = t.expand_dims(t.cast(x, t.INT), -1) == t.arange(depth)
    return _cast(t.moveaxis(hot, -1, -1 if axis is None else axis), dtype or "float32")


def _flip(x: Tensor, axis: Any = None) -> Tensor:
    return reduce(t.flip, t.axes_of(_plain(axis), x.ndim), x)


def _along_last(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=-1: function(x, -1 if axis is None else axis)


_COMPARISONS = {"equal": "eq", "notequal": "ne", "less": "lt", "lessequal": "le", "greater": "gt"}
_TABLE: dict[str, Callable[..., Any]] = {
    **{name.replace("_", ""): _unary(function) for name, function in FUNCTIONS.items()},
    **{name: _unary(getattr(t, name)) for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos")},
    **{name: _unary(getattr(t, name)) for name in ("erf", "floor", "ceil", "sign")},
    **{name: _binary(getattr(operator, short)) for name, short in _COMPARISONS.items()},
    **{name: _reduction(getattr(t, name)) for name in ("sum", "mean", "max", "min")},
    "abs": _unary(abs),
    "negative": _unary(operator.neg),
    "square": _unary(lambda x: x * x),
    "rsqrt": _unary(lambda x: 1 / t.sqrt(x)),
    "reciprocal": _unary(lambda x: 1 / x),
    "identity": _unary(lambda x: x),
    "stopgradient": _unary(detached),
    "logicalnot": _unary(lambda x: ~t.cast(x, t.BOOL)),
    "add": _binary(operator.add, keeps_sizes=True),
    "subtract": _binary(operator.sub, keeps_sizes=True),
    "multiply": _binary(operator.mul, keeps_sizes=True),
    "floordivide": _binary(operator.floordiv, keeps_sizes=True),
    "divide": _binary(operator.truediv),
    "power": _binary(operator.pow),
    "maximum": _binary(t.maximum),
    "minimum": _binary(t.minimum),
    "squareddifference": _binary(lambda x, y: (x - y) ** 2),
    "greaterequal": _binary(operator.ge),
    "logicaland": _binary(lambda x, y: t.cast(x, t.BOOL) & t.cast(y, t.BOOL)),
    "logicalor": _binary(lambda x, y: t.cast(x, t.BOOL) | t.cast(y, t.BOOL)),
    "prod": _reduction(partial(t.reduce, "mul")),
    "any": _reduction(lambda x, *rest: t.max(t.cast(x, t.BOOL), *rest)),
    "all": _reduction(lambda x, *rest: t.min(t.cast(x, t.BOOL), *rest)),
    "var": _reduction(_variance),
    "std": _reduction(lambda *arguments: t.sqrt(_variance(*arguments))),
    "argmax": lambda x, axis, keepdims=False, output_type=None: indexing.argmax(
        without_nan(x, -np.inf), _plain(axis), keepdims
    ),
    "cumsum": lambda x, axis, exclusive=False, reverse=False: indexing.cumsum(
        x, _plain(axis), exclusive=exclusive, reverse=reverse
    ),
    "relu": rectified,
    "leakyrelu": lambda x, negative_slope=0.2: activations.leaky_relu(x, negative_slope),
    "elu": lambda x, alpha=1.0: activations.elu(x, alpha),
    "softmax": _along_last(activations.softmax),
    "logsoftmax": _along_last(activations.log_softmax),
    "gelu": lambda x, approximate=False: activations.gelu(x, True) if approximate else exact_gelu(x),
    "l2normalize": lambda x, axis=None, epsilon=1e-12: unit_length(x, _plain(axis), epsilon),
    "clip": lambda x, low, high: t.clip(x, low, high),
    "where": lambda condition, x, y: t.where(_tensor(condition), *_tensors(x, y)),
    "cast": _cast,
    "matmul": _matmul,
    "einsum": _einsum,
    "shape": lambda x: x.shape,
    "getitem": _get_item,
    "stridedslice": _strided_slice,
    "reshape": lambda x, shape: t.reshape(x, flatten(_plain(shape))),
    "transpose": lambda x, axes=None: t.transpose(x, _plain(axes)),
    "swapaxes": swap_axes,
    "moveaxis": lambda x, source, destination: t.moveaxis(x, source, destination),
    "expanddims": lambda x, axis: t.expand_dims(_tensor(x), *flatten(_plain(axis))),
    "squeeze": _squeeze,
    "concatenate": _concatenate,
    "stack": _stack,
    "unstack": _unstack,
    "split": _split,
    "flip": _flip,
    "tile": lambda x, repeats: indexing.tile(x, flatten(_plain(repeats))),
    "repeat": _repeat,
    "broadcastto": lambda x, shape: t.broadcast_to(x, _plain(shape)),
    "pad": _pad,
    "zeroslike": _filled(0),
    "oneslike": _filled(1),
    "onehot": _one_hot,
}
# Where TensorFlow's functions differ from those of keras.ops.
_IN_TENSORFLOW: dict[str, Callable[..., Any]] = {
    "mean": _reduction(typed_mean),
    "floordivide": _binary(floored_quotient, keeps_sizes=True),
}
_ALIASES = {
    **{f"reduce{name}": name for name in ("sum", "mean", "max", "min", "prod", "any", "all", "std")},
    **dict.fromkeys(["converttotensor", "copy"], "identity"),
    **dict.fromkeys(["truediv", "truedivide", "realdiv"], "divide"),
    "reducevariance": "var", "amax": "max", "amin": "min", "absolute": "abs", "neg": "negative",
    "addv2": "add", "sub": "subtract", "mul": "multiply", "floordiv": "floordivide", "pow": "power",
    "eq": "equal", "ne": "notequal", "concat": "concatenate", "concatv2": "concatenate", "pack": "stack",
    "reverse": "flip", "reversev2": "flip", "clipbyvalue": "clip",
    "batchmatmulv2": "matmul", "selectv2": "where",
}  # fmt: skip
