"""Operators that ONNX Runtime leaves in the files that it has optimised."""

from collections.abc import Sequence
from typing import Any

from rnnc import _trace as t
from rnnc._importers.onnx.operators.convolution import conv
from rnnc._importers.onnx.operators.reductions import gemm
from rnnc._importers.onnx.registry import CONVERTERS, Converter, operator
from rnnc._importers.onnx.values import Typed, like
from rnnc._importers.operators import choice
from rnnc._library import activations, norms
from rnnc._trace import Tensor

_ACTIVATIONS = (
    "Clip Elu HardSigmoid HardSwish LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu"
)


def _activation(name: str) -> Converter:
    return CONVERTERS[choice("activation", name, *_ACTIVATIONS.split())]


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    added: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **placing: Any,
) -> Tensor:
    y = conv(x, weight, bias, **placing)
    y = y if added is None else y + added
    if not activation:
        return y
    converter = _activation(activation)
    _, *names = converter.signature.parameters  # in the order of `activation_params`
    return converter.function(like(y), **dict(zip(names, activation_params)))


@operator("com.microsoft.FusedGemm")
def fused_gemm(a: Typed, b: Tensor, c: Tensor | None = None, *, activation: str, **attributes: Any) -> Tensor:
    own = [key for key in attributes if key.startswith("activation_")]
    parameters = {key.removeprefix("activation_"): attributes.pop(key) for key in own}
    return _activation(activation).function(like(gemm(a, b, c, **attributes)), **parameters)


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = t.moveaxis(x, 0, -2) if batch else x
        return t.moveaxis(x, -1, -2) if matrix and x.ndim > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else alpha * y


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activations.gelu(x if bias is None else x + bias, approximate=True)


@operator("com.microsoft.SkipLayerNormalization", note="its first output")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    offset: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Tensor:
    return norms.layer_norm(x + skip if bias is None else x + skip + bias, [-1], scale, offset, epsilon)
