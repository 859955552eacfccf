"""Aliases that pass no gradient."""

import torch

from rnnc._importers.gradients import detached
from rnnc._importers.pytorch.proxy import proxy_of
from rnnc._importers.pytorch.registry import Kind, converts
from rnnc._importers.weights import are_kept_apart


@converts("detach", "data", kind=Kind.RAW)
def detach(x: torch.Tensor) -> torch.Tensor:
    return proxy_of(x).viewed(detached) if are_kept_apart() else proxy_of(x).viewed()


@converts("detach_", kind=Kind.RAW)
def detach_in_place(x: torch.Tensor) -> torch.Tensor:
    if are_kept_apart():
        proxy_of(x).views += (detached,)
    return x
