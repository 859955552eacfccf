"""Aliases that pass no gradient."""

import torch

from rnnc._importers.pytorch.proxy import proxy_of
from rnnc._importers.pytorch.registry import Kind, converts


@converts("detach", "data", kind=Kind.RAW)
def detach(x: torch.Tensor) -> torch.Tensor:
    return proxy_of(x).viewed()
