"""Layers with no state. Parameters have PyTorch's names and shapes."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from rnnc import _trace as t
from rnnc import tensor
from rnnc._autodiff import looked_up
from rnnc._errors import InputError
from rnnc._ir.graph import IllTypedError
from rnnc._ir.types import Array
from rnnc.nn import _checks
from rnnc.nn._model import Model
from rnnc.nn._parameter import Parameter, Uniform
from rnnc.nn._random import dropped
from rnnc.nn._variables import current_step
from rnnc.tensor import Tensor
from rnnc.tensor._layers import Padding, PerAxis, padding_widths, per_axis
from rnnc.tensor._maths import floats


def with_features(x: Any, size: int, axis: int = -1) -> Tensor:
    """`x` as floats, required to have `size` elements along `axis`."""
    given = floats(x)
    shape: list[int | None] = [None] * given.ndim
    shape[t.axis_of(axis, given.ndim)] = size
    return t.with_shape(given, shape, f"its input must have size {size} on axis {axis}")


def step_input(x: Any, weight: Parameter) -> Tensor:
    """The input of a built-in recurrence, cast to float32 like its weights and its first state."""
    return t.cast(with_features(x, weight.shape[1]), t.FLOAT)


class Embedding(Model):
    """Looks up a vector for each id. An id outside 0 to vocabulary - 1 fails the call.

    Rows start at random, about 2 long at most. The row of `padding_id` starts as zeros, and gets no gradient.
    """

    def __init__(self, vocabulary: int, size: int, *, padding_id: int | None = None) -> None:
        vocabulary = _checks.count("vocabulary", vocabulary)
        if padding_id is not None and _checks.count("padding_id", padding_id, least=0) >= vocabulary:
            raise InputError(f"padding_id must be below the vocabulary's size {vocabulary}, not {padding_id}")
        self.padding_id = padding_id
        self.weight = Parameter((vocabulary, _checks.count("size", size)), self._first_rows)

    def forward(self, ids: Any) -> Tensor:
        given = tensor.asarray(ids)
        if given.dtype != t.INT:
            raise InputError(f"ids must be integers, not {given.dtype.value}; convert them")
        if current_step.get() is None:
            return t.take(self.weight, given, wrap=False, what="id")
        t.check_range(given, 0, self.weight.shape[0] - 1, "id")
        return looked_up(self.weight, given, self.padding_id)

    def _first_rows(self, random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        # PyTorch's rows are sqrt(size) long, and a rare word then stays mostly noise for many epochs.
        rows = random.standard_normal(shape, np.float32) * min(2 / shape[1] ** 0.5, 1)
        if self.padding_id is not None:
            rows[self.padding_id] = 0
        return rows


class Linear(Model):
    """x @ weight.T + bias, on the last axis."""

    def __init__(self, size: int, *, bias: bool = True) -> None:
        size = _checks.count("size", size)
        self.weight = Parameter((size, None), Uniform(per_input=True))
        self.bias = Parameter((size,), Uniform(per_input=True)) if bias else None

    def forward(self, x: Any) -> Tensor:
        y = with_features(x, self.weight.shape[1]) @ self.weight.T
        return y if self.bias is None else y + self.bias


class _Conv(Model):
    _axes: ClassVar[Sequence[str]]

    def __init__(
        self,
        channels: int,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        self.groups = _checks.count("groups", groups)
        if _checks.count("channels", channels) % self.groups:
            raise InputError(
                f"{channels} channels do not make {groups} equal groups; use a divisor as groups="
            )
        try:
            sizes = per_axis("kernel", kernel, len(self._axes))
            self.stride = tuple(per_axis("stride", stride, len(sizes)))
            self.dilation = tuple(per_axis("dilation", dilation, len(sizes)))
            self.padding = tuple(padding_widths(padding, sizes, self.dilation))
        except IllTypedError as error:
            raise InputError(f"{type(self).__name__}: {error}") from None
        init = Uniform(math.prod(sizes), per_input=True)
        self.weight = Parameter((channels, None, *sizes), init)
        self.bias = Parameter((channels,), init) if bias else None

    def forward(self, x: Any) -> Tensor:
        options: Any = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return tensor.conv(self._checked(floats(x)), self.weight, self.bias, groups=self.groups, **options)

    def _checked(self, x: Tensor) -> Tensor:
        if x.ndim != 2 + len(self._axes):
            raise InputError(f"its input must be [batch, channels, {', '.join(self._axes)}], not {x.type}")
        return x

    def _input_size(self, x: Tensor) -> int:
        channels = tensor.fixed_size(self._checked(x), 1)
        if channels % self.groups:
            raise InputError(
                f"its input's {channels} channels do not make {self.groups} equal groups; change groups="
            )
        return channels // self.groups


class Conv1d(_Conv):
    """Convolves [batch, channels, time] into `channels` channels. `padding` is as in `tensor.conv`."""

    _axes = ("time",)


class Conv2d(_Conv):
    """Convolves [batch, channels, height, width] into `channels` channels. See `tensor.conv` on padding."""

    _axes = ("height", "width")


class Dropout(Model):
    """In training, zeroes elements at the given rate and scales the rest up. Otherwise it gives its input."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = _checks.number("rate", rate, 0, 1)

    def forward(self, x: Any) -> Tensor:
        return dropped(floats(x), self.rate) if self.training else tensor.asarray(x)
