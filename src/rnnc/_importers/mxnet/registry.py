"""The table of converters, which take a node's inputs by position and its attributes by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnc import _trace as t
from rnnc._errors import FormatError
from rnnc._importers.mxnet.elements import typed, wrapped_like
from rnnc._importers.operators import Checked, choice, registrar
from rnnc._ir.dims import Dim
from rnnc._library.casts import converted
from rnnc._trace import Tensor

# These choose a device, a kernel or a storage format, or repeat the number of inputs.
_WITHOUT_EFFECT = ("ctx", "cudnn_off", "cudnn_tune", "workspace", "num_args", "forward_stype", "sparse_grad")


@dataclass(frozen=True)
class Converter(Checked):
    ignores: str = ""  # attributes that matter only in training, with spaces between
    reads: int | None = None  # how many of the inputs are needed at inference

    def effective(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes that bear on the result, each of the kind that its default shows."""
        idle = {*_WITHOUT_EFFECT, *self.ignores.split()}
        kept = {key: x for key, x in attributes.items() if key not in idle}
        for key, value in kept.items():
            default = getattr(self.signature.parameters.get(key), "default", None)
            if isinstance(default, bool) and value not in (0, 1):
                raise FormatError(f"its attribute {key!r} must be true or false, not {value!r}")
            if isinstance(default, int | float) and not isinstance(value, int | float | None):
                raise FormatError(f"its attribute {key!r} must be a number, not {value!r}")
        return kept


CONVERTERS: dict[str, Converter] = {}
operator = registrar(CONVERTERS, Converter)


def listed(value: Any) -> tuple[Any, ...]:
    """An attribute that holds a tuple, which MXNet also accepts as one number."""
    return value if isinstance(value, tuple) else () if value is None else (value,)


def as_type(x: Tensor, dtype: str | None) -> Tensor:
    """As a cast: half floats round, and narrow integers wrap round."""
    if dtype is None:
        return x
    choice("dtype", dtype, "float16", "float32", "float64", "int32", "int64", "uint8", "int8", "bool")
    return typed(converted(x, dtype), dtype)


def number(value: float, dtype: str) -> Tensor:
    """An attribute, with all the digits that `dtype` holds."""
    return as_type(t.as_tensor(float(value), t.DOUBLE), dtype)


def number_like(value: float, x: Tensor) -> Tensor:
    return wrapped_like(t.as_tensor(float(value), t.DOUBLE), x)


def single(value: float) -> float:
    """An attribute that MXNet keeps in a float32, whatever the tensors hold."""
    return float(np.float32(value))


def whole(x: Tensor) -> Tensor:
    """Ids or lengths as integers. MXNet drops their fractions; NaN becomes -1, which no check lets pass."""
    return t.cast(t.where(x == x, x, -1) if x.dtype.is_float else x, t.INT)


def lengths_of(lengths: Tensor, batch: Dim) -> Tensor:
    return t.with_shape(whole(lengths), [batch], "each sequence has one length")
