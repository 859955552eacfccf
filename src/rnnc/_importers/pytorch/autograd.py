"""Subclasses of torch.autograd.Function. Only their `forward` is traced."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import Function

from rnnc._importers import custom
from rnnc._importers.pytorch.dispatch import call_converter
from rnnc._importers.pytorch.gradients import with_own_backward
from rnnc._importers.pytorch.namespaces import Overlay
from rnnc._importers.pytorch.session import is_tracing
from rnnc._importers.weights import are_kept_apart


def divert(overlay: Overlay) -> None:
    apply = vars(Function)["apply"]
    if isinstance(apply, classmethod):
        overlay.divert(apply.__func__, _apply)  # type: ignore[arg-type]
        return

    def choose(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (_apply if is_tracing() else apply)(function, *args, **kwargs)

    # From PyTorch 2.14 `apply` is written in C, so a name that is already bound to it goes on to `forward`.
    overlay.override(Function, "apply", classmethod(choose))
    for target, converter in custom.registered.items():
        function = getattr(target, "__self__", target)
        if isinstance(function, type) and issubclass(function, Function):
            forward: Any = function.forward
            overlay.divert(forward, partial(_convert, converter, _takes_context(function)))


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        result = _forward(function, *args, **kwargs)
    if not are_kept_apart():
        return result
    with torch._C.DisableTorchFunction():
        return with_own_backward(result, (args, kwargs), function)


def _forward(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    for target, converter in custom.registered.items():
        if getattr(target, "__self__", target) is function:  # the class, or its `apply`
            return call_converter(converter, *args, **kwargs)
    if not _takes_context(function):
        return function.forward(*args, **kwargs)
    context: Any = torch.autograd.function.FunctionCtx()
    context.needs_input_grad = (False,) * len(args)
    return function.forward(context, *args, **kwargs)


def _convert(converter: Callable[..., Any], skips_context: bool, /, *args: Any, **kwargs: Any) -> Any:
    return call_converter(converter, *args[skips_context:], **kwargs)


def _takes_context(function: type[Function]) -> bool:
    return function.setup_context is Function.setup_context
