"""Users' converters, and the error for operators that have none."""

from collections.abc import Callable, Iterable
from typing import Any

from rnnc._errors import UnsupportedError
from rnnc._importers import custom
from rnnc._importers.onnx.model import Model, Node
from rnnc._importers.onnx.registry import CONVERTERS
from rnnc._importers.operators import Missing, unsupported


def custom_converter(node: Node) -> Callable[..., Any] | None:
    found = custom.registered.get(f"onnx:{node.key}")
    return found if found or node.domain else custom.registered.get(f"onnx:ai.onnx.{node.op}")


def missing_converters(model: Model, nodes: Iterable[Node]) -> UnsupportedError | None:
    """An error that lists every operator among `nodes` that has no converter."""
    missing = [
        Missing(node.key, node.name, len(node.inputs), node.attributes)
        for node in model.walk(nodes)
        if not (
            node.key in CONVERTERS or (node.key, node.overload) in model.functions or custom_converter(node)
        )
    ]
    if not missing:
        return None
    if any(node.key.startswith("com.microsoft.nchwc.") for node in missing):
        return UnsupportedError(
            "ONNX Runtime has laid this model out for one processor (com.microsoft.nchwc); "
            "compile the original, or one saved with ORT_ENABLE_EXTENDED or less"
        )
    return unsupported("ONNX", missing)
