"""Dense layers, norms, softmax and loss heads, as they act at inference."""

from functools import partial
from typing import Any

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers.layers import response_norm
from rnnc._importers.mxnet.operators.shaping import flatten as flattened
from rnnc._importers.mxnet.registry import as_type, operator, single, whole
from rnnc._importers.operators import choice
from rnnc._ir.graph import IllTypedError
from rnnc._library import activations, norms
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor

_BATCH_NORM_EPSILON = single(1e-3)


def checked_bias(bias: Tensor | None, no_bias: bool, width: int) -> Tensor | None:
    if (bias is None) != no_bias:
        raise IllTypedError(f"no_bias is {bool(no_bias)}, but it has {'no' if bias is None else 'a'} bias")
    return None if bias is None else t.reshape(bias, [width])


@operator("FullyConnected")
def fully_connected(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Tensor:
    weight = t.with_shape(weight, [num_hidden, None], "the weight has num_hidden rows")
    x = flattened(x) if flatten else x
    x = t.with_shape(x, [*x.shape[:-1], weight.shape[1]], f"the layer takes {weight.shape[1]} features")
    y, bias = x @ t.transpose(weight), checked_bias(bias, no_bias, num_hidden)
    return y if bias is None else y + bias


@operator("Dropout", ignores="axes")
def dropout(x: Tensor, *, p: float = 0.5, mode: str = "training") -> Tensor:
    if choice("mode", mode, "training", "always") == "always" and p > 0:
        raise UnsupportedError('mode="always" makes it random at inference; save it with mode="training"')
    return x


@operator(
    "BatchNorm",
    "BatchNorm_v1",
    "CuDNNBatchNorm",
    "_contrib_SyncBatchNorm",
    ignores="momentum use_global_stats ndev key",
)
def batch_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    eps: float = _BATCH_NORM_EPSILON,
    fix_gamma: bool = True,
    axis: int = 1,
    output_mean_var: bool = False,
) -> Tensor:
    """`fix_gamma` sets the scale to 1, whatever the file holds for it."""
    choice("output_mean_var", output_mean_var, False)
    y = norms.batch_norm(t.moveaxis(x, axis, 1), mean, variance, None if fix_gamma else gamma, beta, eps)
    return t.moveaxis(y, 1, axis)


@operator("LayerNorm")
def layer_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Tensor:
    choice("output_mean_var", output_mean_var, False)
    axis = t.axis_of(axis, x.ndim)
    x = t.with_shape(x, replaced(x.shape, axis, *gamma.shape), "there is a scale for each feature")
    scale, offset = (t.expand_dims(p, *range(1, x.ndim - axis)) for p in (gamma, beta))
    return norms.layer_norm(x, [axis], scale, offset, single(eps))


@operator("InstanceNorm")
def instance_norm(x: Tensor, gamma: Tensor, beta: Tensor, *, eps: float = 1e-3) -> Tensor:
    x = t.with_shape(x, replaced(x.shape, 1, *gamma.shape), "there is a scale for each channel")
    scale, offset = norms.per_channel(gamma, x), norms.per_channel(beta, x)
    return norms.layer_norm(x, range(2, x.ndim), scale, offset, single(eps))


@operator("GroupNorm")
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    num_groups: int = 1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Tensor:
    """MXNet 1 has a scale for each group, not for each channel."""
    choice("output_mean_var", output_mean_var, False)
    grouped = t.reshape(x, [x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]])
    return t.reshape(instance_norm(grouped, gamma, beta, eps=eps), x.shape)


@operator("L2Normalization")
def l2_normalization(x: Tensor, *, eps: float = 1e-10, mode: str = "instance") -> Tensor:
    axes = {"instance": range(1, x.ndim), "channel": range(1, 2), "spatial": range(2, x.ndim)}
    return x / t.sqrt(t.sum(x * x, axes[choice("mode", mode, *axes)], keepdims=True) + single(eps))


@operator("LRN")
def lrn(x: Tensor, *, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2.0) -> Tensor:
    choice("nsize % 2", nsize % 2, 1)
    return response_norm(x, 1, nsize // 2, knorm, alpha / nsize, beta)


def _softmax(
    kind: str,
    x: Tensor,
    lengths: Any = None,
    /,
    *,
    axis: int = -1,
    temperature: float | None = None,
    dtype: str | None = None,
    use_length: bool = False,
) -> Tensor:
    x = -x if kind == "softmin" else x
    x = x if temperature is None else x / temperature
    function = activations.log_softmax if kind == "log_softmax" else activations.softmax
    if not use_length:
        return as_type(function(x, axis), dtype)
    axis = t.axis_of(axis, x.ndim)
    lengths = t.with_shape(whole(lengths), replaced(x.shape, axis), "each softmax has one length")
    t.check_range(lengths, 0, x.shape[axis], "length")
    live = t.moveaxis(t.arange(x.shape[axis]) < t.expand_dims(lengths, -1), -1, axis)
    return as_type(t.where(live, function(t.where(live, x, -float("inf")), axis), 0), dtype)


for _kind in ("softmax", "softmin", "log_softmax"):
    operator(_kind)(partial(_softmax, _kind))


@operator("SoftmaxActivation")
def softmax_activation(x: Tensor, *, mode: str = "instance") -> Tensor:
    return activations.softmax(x, 1 if choice("mode", mode, "instance", "channel") == "channel" else -1)


@operator(
    "SoftmaxOutput",
    "Softmax",
    reads=1,
    ignores="grad_scale ignore_label use_ignore normalization out_grad smooth_alpha",
)
def softmax_output(x: Tensor, *, multi_output: bool = False, preserve_shape: bool = False) -> Tensor:
    if multi_output or preserve_shape:
        return activations.softmax(x, 1 if multi_output else -1)
    return t.reshape(activations.softmax(flattened(x)), x.shape)


@operator("WarpCTC", reads=1, ignores="label_length input_length")
def warp_ctc(x: Tensor) -> Tensor:
    return activations.softmax(t.with_shape(x, [None, None], "it takes a row for each step of each sequence"))


@operator("LogisticRegressionOutput", reads=1, ignores="grad_scale")
def logistic_output(x: Tensor) -> Tensor:
    return t.sigmoid(x)


@operator("LinearRegressionOutput", "MAERegressionOutput", reads=1, ignores="grad_scale")
@operator("SVMOutput", reads=1, ignores="margin regularization_coefficient use_linear")
@operator("MakeLoss", ignores="grad_scale valid_thresh normalization")
@operator("IdentityAttachKLSparseReg", reads=1, ignores="sparseness_target penalty momentum")
@operator("_contrib_gradientmultiplier", ignores="scalar is_int")
@operator("_identity_with_attr_like_rhs", reads=1)
@operator("cast_storage", ignores="stype")
def unchanged(x: Tensor) -> Tensor:
    return x
