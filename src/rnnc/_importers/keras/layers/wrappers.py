"""TimeDistributed."""

from typing import Any

from rnnc import _trace as t
from rnnc._errors import UnsupportedError
from rnnc._importers.keras.model import flatten, mapped
from rnnc._importers.keras.registry import Masked, Site, converts
from rnnc._importers.keras.stateful import is_stateful
from rnnc._trace import Tensor


@converts("TimeDistributed")
def _time_distributed(site: Site, inputs: Any) -> Any:
    """Every step becomes a row of one large batch."""
    (inner,), context, version = site.layer.parts, site.context, site.version
    if is_stateful(inner):
        raise UnsupportedError("the layer inside it is stateful; take that out of the wrapper")
    batch, steps = flatten(inputs)[0].shape[:2]
    is_direct = inner.kind == "Dense" and flatten(inputs)[0].ndim > 2  # it reads only the last axis

    def merged(x: Tensor) -> Tensor:
        x = t.with_shape(x, [batch, steps, *x.shape[2:]], "its inputs have the same rows and steps")
        return Tensor((x if is_direct else t.reshape(x, [batch * steps, *x.shape[2:]])).value)

    def parted(y: Tensor) -> Tensor:
        return y if is_direct else t.reshape(y, [batch, steps, *y.shape[1:]])

    rows, mask = mapped(merged, inputs), flatten(site.mask)[0]
    # A mask with one entry per step says nothing to the layer inside.
    if mask is not None and mask.ndim > 2:
        context.set_mask(flatten(rows)[0], merged(mask))
    outputs = context.apply(inner, [rows], {})

    def result(y: Tensor) -> Masked:
        outer, own = flatten(site.inherited)[0], context.mask_of(y)
        if version.since(3) or not version.since(2, 2):
            return Masked(parted(y), None if version.since(3, 16) else outer)
        if own is not None:
            return Masked(parted(y), parted(own))
        return Masked(parted(y), None if outer is None else t.max(outer, range(2, outer.ndim)))

    return mapped(result, outputs)
