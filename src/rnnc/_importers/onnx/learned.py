"""Which stored tensors are weights, for fine-tuning. A file does not say; their values and uses do."""

import re
from collections.abc import Sequence

from rnnc import _trace as t
from rnnc._importers.onnx.model import Weight
from rnnc._importers.onnx.values import Item, Typed, like
from rnnc._importers.weights import NamedWeight, are_kept_apart, as_weight, looks_learned
from rnnc._trace import Tensor
from rnnc._trace.tensor import emit_all

_NAME = re.compile(r"(weight|bias|kernel|gamma|beta)(:\d+)?$")
_DEEPEST = 8  # nodes between a stored tensor and the setting that is computed from it

# Positions of inputs that are weights even where all their values are equal.
_WEIGHTS = {
    **dict.fromkeys(["Conv", "ConvTranspose", "Gemm", "BatchNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "InstanceNormalization", "GroupNormalization"], (1, 2)),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], (1, 2, 3, 7)),
    **dict.fromkeys(["PRelu", "RMSNormalization"], (1,)),
}
# Positions of inputs that are never learned.
_SETTINGS = {
    **dict.fromkeys(["Resize", "Upsample", "Clip", "Pad", "Dropout", "OneHot", "STFT"], (1, 2)),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], (1, 2)),
    **dict.fromkeys(["MatMulNBits", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"], (2, 3, 4)),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "DynamicQuantizeLSTM": (8, 10),
    "BatchNormalization": (3, 4),
}


def stored(weight: Weight, name: str, is_certain: bool = False) -> Typed:
    if not are_kept_apart():
        return weight.tensor()
    array = weight.array
    if is_certain or looks_learned(array) or (array.ndim and _NAME.search(name)):
        return Typed(as_weight(array, id(weight), name), weight.element)
    return weight.tensor()


def operands(op: str, names: Sequence[str], items: Sequence[Item | Weight]) -> list[Item]:
    """The inputs of a node, with its weights marked."""
    found: list[Item] = []
    for position, (name, item) in enumerate(zip(names, items)):
        x = stored(item, name, position in _WEIGHTS.get(op, ())) if isinstance(item, Weight) else item
        if isinstance(x, Typed) and position in _SETTINGS.get(op, ()):
            folded = _folded(x, _DEEPEST)
            x = x if folded is None else like(folded, [x])
        found.append(x)
    return found


def _folded(x: Tensor, depth: int) -> Tensor | None:
    """`x` as an ordinary import would have it, if stored tensors alone decide it."""
    node = x.value.node
    if node is None or node.op.graphs or not depth:
        return None
    if isinstance(node.op, NamedWeight):
        return t.typed_constant(node.op.array)
    inputs = [y for value in node.inputs if (y := _folded(Tensor(value), depth - 1)) is not None]
    return emit_all(node.op, *inputs)[0] if len(inputs) == len(node.inputs) else None
