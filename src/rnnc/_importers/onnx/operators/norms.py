"""Normalisation and softmax. As in ONNX Runtime, `stash_type` does not narrow the statistics."""

from collections.abc import Callable, Sequence

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers.onnx.registry import operator
from rnnc._importers.onnx.scope import Call
from rnnc._importers.onnx.values import FLOAT, Typed
from rnnc._importers.operators import choice
from rnnc._ir import dims
from rnnc._library import activations, indexing, norms
from rnnc._ops.rules import replaced
from rnnc._trace import Tensor


@operator("BatchNormalization", note="not in training mode")
def batch_norm(
    call: Call,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    """`momentum` acts only in training."""
    if training_mode or call.outputs > 1:
        raise UnsupportedError(
            "it is in training mode, and so mixes the batch; export the model in eval mode"
        )
    scale, offset, mean, variance = (t.cast(p, x.dtype) for p in (scale, offset, mean, variance))
    if not spatial and mean.ndim > 1:
        return (x - mean) * (scale / t.sqrt(variance + epsilon)) + offset
    if x.ndim == 1:
        return t.squeeze(norms.batch_norm(t.expand_dims(x, 1), mean, variance, scale, offset, epsilon), 1)
    return norms.batch_norm(x, mean, variance, scale, offset, epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, offset: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return norms.layer_norm(
        x, range(2, x.ndim), norms.per_channel(scale, x), norms.per_channel(offset, x), epsilon
    )


@operator("GroupNormalization")
def group_norm(
    call: Call,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = FLOAT,
) -> Tensor:
    if call.opset < 21 and scale.shape == (num_groups,):  # they were per group then
        spread = [num_groups, x.shape[1] // num_groups]
        scale, offset = (t.broadcast_to(t.expand_dims(p, 1), spread) for p in (scale, offset))
    return norms.group_norm(x, num_groups, scale, offset, epsilon)


@operator("LayerNormalization")
def layer_norm(
    call: Call,
    x: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = FLOAT,
) -> list[Tensor]:
    axes = range(t.axis_of(axis, x.ndim), x.ndim)
    y = norms.layer_norm(x, axes, scale, offset, epsilon)
    if call.outputs == 1:
        return [y]
    mean = t.mean(x, axes, keepdims=True)
    variance = t.mean((x - mean) * (x - mean), axes, keepdims=True)
    return [y, Typed(mean, stash_type), Typed(1 / t.sqrt(variance + epsilon), stash_type)]


@operator("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = FLOAT
) -> Tensor:
    return t.cast(norms.rms_norm(x, range(t.axis_of(axis, x.ndim), x.ndim), scale, epsilon), scale.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    centred = x - t.mean(x, axes, keepdims=True)
    return centred / (t.sqrt(t.mean(centred * centred, axes, keepdims=True)) + epsilon)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = t.sum(abs(x), axis, True) if choice("p", p, 1, 2) == 1 else t.sqrt(t.sum(x * x, axis, True))
    return t.where(norm == 0, 0, x / norm)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = t.pad(x * x, [((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    return x / t.power(bias + alpha / size * t.sum(t.windows(squares, 1, size), -1), beta)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = t.reshape(t.arange(x.shape[axis]), replaced((1,) * x.ndim, axis, x.shape[axis]))
    return t.cast(places == indexing.argmax(x, axis, keepdims=True), x.dtype)


_OVER_ROWS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": activations.softmax,
    "LogSoftmax": activations.log_softmax,
    "Hardmax": _hardmax,
}


@operator(*_OVER_ROWS)
def softmax(call: Call, x: Tensor, *, axis: int | None = None) -> Tensor:
    usual = 1 if call.opset < 13 else -1
    return over_rows(x, call.node.op, opset=call.opset, axis=usual if axis is None else axis)


def over_rows(x: Tensor, op: str = "Softmax", *, opset: int, axis: int = -1) -> Tensor:
    """Before opset 13, a row is `axis` and all later axes together."""
    axis = t.axis_of(axis, x.ndim)
    rows = x if opset >= 13 else t.reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:])])
    return t.reshape(_OVER_ROWS[op](rows, axis), x.shape)
