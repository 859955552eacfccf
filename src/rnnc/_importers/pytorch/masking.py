"""`x[mask]`, whose size depends on the data.

It stands for all of `x` beside the mask. That is enough for `y[mask] = f(x[mask])` with a pointwise `f`, and
for a sum or a mean. Any other use is refused.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from rnnc import _trace as t
from rnnc._importers.pytorch.deferred import POINTWISE, Deferred, plain_name
from rnnc._importers.pytorch.proxy import Proxy, proxy_of
from rnnc._importers.pytorch.session import RefusalError, refusal
from rnnc._importers.pytorch.trees import leaves
from rnnc._ir import dims
from rnnc._trace import Tensor


def selects_by_data() -> RefusalError:
    return refusal(
        "a mask selects elements, so the size of the result depends on the data; keep the shape with "
        "torch.where or masked_fill"
    )


class Masked(Deferred):
    """`whole[mask]`, where the mask covers the first axes."""

    mask: Tensor

    @staticmethod
    def around(whole: Proxy, mask: Tensor) -> Masked:
        self = Masked.holding(whole)
        self.mask = mask
        return self

    def give_up(self) -> NoReturn:
        raise selects_by_data()

    @property
    def item_rank(self) -> int:
        return self.whole.ndim - self.mask.ndim

    def over(self, other: t.Operand) -> Tensor:
        """The selected items in their places, and `other` elsewhere."""
        return t.where(
            t.reshape(self.mask, [*self.mask.shape, *[1] * self.item_rank]), self.whole.read(), other
        )


def selected(x: Proxy, mask: Tensor) -> Masked:
    shape = [*mask.shape, *[None] * (x.ndim - mask.ndim)]
    return Masked.around(Proxy.of(t.with_shape(x.read(), shape, "a mask must fit its tensor"), x.width), mask)


def handles(name: str, args: Any, kwargs: Any) -> bool:
    """Whether the call treats each selected item alone, or adds them all up."""
    if not any(type(x) is Masked for x in args[:2]) or "out" in kwargs:
        return False
    first, name = Masked.first_of(args), plain_name(name)
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if name in ("sum", "mean"):
        return len(args) == 1 and not kwargs
    if name == "linear":
        return first.item_rank > 0 and not any(type(x) is Masked for x in tensors[1:])
    return not POINTWISE.isdisjoint([name, name.removesuffix("_"), name.removeprefix("i")]) and all(
        (x.mask.value, x.item_rank) == (first.mask.value, first.item_rank)
        if type(x) is Masked
        else proxy_of(x).ndim <= first.item_rank
        for x in tensors
    )


def apply(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    first = Masked.first_of(args)
    if name in ("sum", "mean"):
        total = t.sum(first.over(0))
        count = t.sum(first.mask) * dims.product(first.whole.form.shape[first.mask.ndim :])
        return Proxy.of(
            total if name == "sum" else total / count, first.width if total.dtype.is_float else None
        )
    return Masked.around(Masked.call_on_wholes(func, args, kwargs), first.mask)
