"""Results of tensors that need a gradient. Compiled code has none, so `backward` through them raises.

PyTorch is loaded by the time anything here runs, since the caller has passed one of its tensors.
"""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from rnnc._errors import UnsupportedError


def refusing_backward(results: Sequence[Any], sources: Sequence[Any]) -> list[Any]:
    """The torch tensors `results`, joined in autograd's graph to those of `sources` that need a gradient."""
    if not (sys.modules["torch"].is_grad_enabled() and any(x.requires_grad for x in sources)):
        return list(results)
    function, kind = _classes()
    return [function.apply([y], *sources).as_subclass(kind) if y.is_floating_point() else y for y in results]


@cache
def _classes() -> tuple[Any, Any]:
    torch: Any = sys.modules["torch"]

    class CompiledByRnnc(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, result: list[Any], *sources: Any) -> Any:
            return result.pop()  # in a list, so that autograd takes it for a new tensor and not for an input

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            raise UnsupportedError(
                "backward reached code that rnnc compiled, which passes no gradient to its inputs. To train "
                "the layers before it, use the source model there, or train them all in rnnc.nn.Imported. If "
                "they are frozen, detach() the input, or make the call under torch.no_grad()"
            )

    class Result(torch.Tensor):  # type: ignore[misc]
        """Leaves PyTorch as a tensor with no gradient does, and so does whatever is computed from it."""

        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not all(issubclass(cls, kind) for kind in types):
                return NotImplemented
            if getattr(func, "__name__", "") in _LEAVING:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(args[0].detach(), *args[1:], **(kwargs or {}))
            return super().__torch_function__(func, types, args, kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return self.detach().__reduce_ex__(protocol)

        def __deepcopy__(self, memo: Any) -> Any:
            return self.detach().clone()

    return CompiledByRnnc, Result


_LEAVING = ("detach", "numpy", "__array__", "__dlpack__", "__float__")
