"""TorchScript that was made in this process, traced through the Python that it was made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptFunction, ScriptModule

from rnnc._errors import UnsupportedError
from rnnc._importers.formats import NOT_VIA_ONNX
from rnnc._importers.pytorch.session import is_tracing, refusal

_CALL = ScriptFunction.__call__
_NO_SOURCE = (
    "is TorchScript whose Python original is not known, as after torch.jit.trace, freeze or load; "
    f"compile the original, into which a module's state_dict() loads. {NOT_VIA_ONNX}"
)


def call_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands for calling a function that is decorated with torch.jit.script."""
    if not is_tracing():
        return _CALL(function, *args, **kwargs)
    original = getattr(function, "_torchdynamo_inline", None)
    if original is None or "__qualname__" not in vars(function):  # torch.jit.trace sets no name
        raise refusal(f"the function {function.name} {_NO_SOURCE}")
    return original(*args, **kwargs)


def python_module(scripted: Any, visit: Callable[[Any], Any]) -> nn.Module:
    """An instance of the class that was scripted. `visit` gives what it holds for each member."""
    name, scripted = scripted.original_name, vars(scripted).get("_actual_script_module", scripted)
    concrete: Any = getattr(scripted, "_concrete_type", None)
    kind = getattr(concrete, "py_class", None)
    is_traced = kind is not None and kind.__module__ == "torch.jit._trace"
    if kind is None or is_traced or scripted._forward_hooks or scripted._forward_pre_hooks:
        raise UnsupportedError(f"the module {name} {_NO_SOURCE}")
    module: nn.Module = object.__new__(_plain_class(kind))
    nn.Module.__init__(module)
    parameters, buffers = dict(scripted._parameters.items()), dict(scripted._buffers.items())
    module._parameters.update({key: visit(value) for key, value in parameters.items()})
    module._buffers.update({key: visit(value) for key, value in buffers.items()})
    module._modules.update({key: visit(value) for key, value in scripted._modules.items()})
    others = (key for key in concrete.get_attributes() if key not in parameters and key not in buffers)
    vars(module).update(concrete.get_constants())
    vars(module).update({key: visit(getattr(scripted, key)) for key in others})
    if isinstance(module, nn.RNNBase):
        with torch._C.DisableTorchFunction():
            module._init_flat_weights()
    return module


def _plain_class(kind: type[nn.Module]) -> type[nn.Module]:
    """A subclass of ScriptModule has had its script methods taken away."""
    if not issubclass(kind, ScriptModule):
        return kind
    members: dict[str, Any] = {}
    for base in reversed(kind.__mro__[: kind.__mro__.index(ScriptModule)]):
        members |= {key: item for key, item in vars(base).items() if key != "__init__"}
    members |= {key: stub.original_method for key, stub in members.pop("_methods").items()}
    return type(kind.__name__, (nn.Module,), members)
