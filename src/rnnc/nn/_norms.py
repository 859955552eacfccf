"""Normalisation layers. Without `affine` they have no weight and no bias."""

from typing import Any

from rnnc import _trace as t
from rnnc import tensor
from rnnc._ir import dims
from rnnc._library.norms import per_channel
from rnnc.nn import _checks
from rnnc.nn._layers import with_features
from rnnc.nn._model import Model
from rnnc.nn._parameter import Parameter, Statistic
from rnnc.nn._variables import current_step
from rnnc.tensor import Tensor


class _Norm(Model):
    _axis = -1  # of the features

    def __init__(self, eps: float, has_weight: bool, has_bias: bool) -> None:
        self.eps = _checks.number("eps", eps, 0)
        self.weight = Parameter((None,), 1.0) if has_weight else None
        self.bias = Parameter((None,), 0.0) if has_bias else None

    def _fitted(self, x: Any) -> Any:
        return x if self.weight is None else with_features(x, self.weight.shape[0], self._axis)

    def _input_size(self, x: Tensor) -> int:
        return tensor.fixed_size(x, self._axis)


class LayerNorm(_Norm):
    """Brings the last axis to mean 0 and variance 1."""

    def __init__(self, *, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(eps, affine, affine)

    def forward(self, x: Any) -> Tensor:
        return tensor.layer_norm(self._fitted(x), self.weight, self.bias, eps=self.eps)


class RMSNorm(_Norm):
    """Brings the last axis to a mean square of 1."""

    def __init__(self, *, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(eps, affine, False)

    def forward(self, x: Any) -> Tensor:
        return tensor.rms_norm(self._fitted(x), self.weight, eps=self.eps)


class GroupNorm(_Norm):
    """Brings each group of channels of [batch, channels, ...] to mean 0 and variance 1."""

    _axis = 1

    def __init__(self, groups: int, *, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(eps, affine, affine)
        self.groups = _checks.count("groups", groups)

    def forward(self, x: Any) -> Tensor:
        return tensor.group_norm(self._fitted(x), self.groups, self.weight, self.bias, eps=self.eps)


class BatchNorm(_Norm):
    """Normalises the channels along `axis` by their running mean and variance.

    In training it uses those of the batch instead, and moves the running ones towards them by `momentum`.
    """

    def __init__(
        self, *, axis: int = 1, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        super().__init__(eps, affine, affine)
        self._axis = _checks.count("axis", axis, least=-64)
        self.momentum = _checks.number("momentum", momentum, 0, 1)
        self.running_mean = Statistic((None,), 0.0)
        self.running_var = Statistic((None,), 1.0)
        self.num_batches_tracked = Statistic((), 0.0)

    def forward(self, x: Any) -> Tensor:
        channels = tensor.moveaxis(with_features(x, self.running_mean.shape[0], self._axis), self._axis, 1)
        if self.training:
            return tensor.moveaxis(self._by_batch(channels), 1, self._axis)
        statistics = self.running_mean, self.running_var
        y = tensor.batch_norm(channels, *statistics, self.weight, self.bias, eps=self.eps)
        return tensor.moveaxis(y, 1, self._axis)

    def _by_batch(self, x: Tensor) -> Tensor:
        step, others = current_step.get(), [0, *range(2, x.ndim)]
        assert step is not None
        step.require_top_level(
            "running statistics cannot be updated", "use LayerNorm, or call this layer's eval()"
        )
        count = dims.product(x.shape[axis] for axis in others)
        t.require_at_least(count, 2, "training takes a variance over each channel's values")
        mean = t.mean(x, others)
        centred = x - per_channel(mean, x)
        variance = t.mean(centred * centred, others)
        unbiased = variance * (t.as_tensor(count) / (count - 1))
        for running, found in ((self.running_mean, mean), (self.running_var, unbiased)):
            step.write(running, (1 - self.momentum) * running + self.momentum * found)
        step.write(self.num_batches_tracked, self.num_batches_tracked + 1)
        factor = 1 / t.sqrt(variance + self.eps)
        if self.weight is None or self.bias is None:
            return centred * per_channel(factor, x)
        return centred * per_channel(factor * self.weight, x) + per_channel(self.bias, x)
