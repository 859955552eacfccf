"""torch.FloatTensor(...) and its kin, which older models use and PyTorch does not dispatch."""

from functools import partial
from typing import Any

import torch

from rnnc import _trace as t
from rnnc._importers.pytorch.namespaces import LEGACY_TYPES
from rnnc._importers.pytorch.numbers import Shape
from rnnc._importers.pytorch.proxy import Proxy
from rnnc._importers.pytorch.session import is_tracing
from rnnc._importers.pytorch.stand_ins import StandInType


def _construct(real: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_tracing() or not args:
        return real(*args, **kwargs)
    dtype = torch.get_default_dtype() if real is torch.Tensor else real.dtype
    is_count = isinstance(args[0], Proxy) and not args[0].ndim and args[0].form.dtype == t.INT  # from item()
    if is_count or isinstance(args[0], int | torch.Size | Shape):
        return torch.empty(*args, dtype=dtype)
    return torch.as_tensor(args[0], dtype=dtype)


class _Torch:
    """Stands for the module."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


GLOBALS: dict[Any, Any] = {torch: _Torch()}
for _name in LEGACY_TYPES:
    _real = getattr(torch, _name)
    _members = {"real": _real, "call": staticmethod(partial(_construct, _real))}
    setattr(GLOBALS[torch], _name, StandInType(_name, (), _members))
