"""Packed sequences. The data stays padded, as [time * batch, ...] in the caller's order, beside a mask.

That is faithful as long as every row of the data is treated alone, which `Packing.follow` checks.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from rnnc import _trace as t
from rnnc._analysis.independence import MixedError, Track, follow
from rnnc._importers.pytorch.proxy import Proxy, proxy_of, tensor_of
from rnnc._importers.pytorch.sequences import integer, useless
from rnnc._importers.pytorch.session import refusal, session
from rnnc._importers.pytorch.trees import leaves
from rnnc._ir import dims
from rnnc._ir.graph import Value
from rnnc._library.recurrent import length_mask
from rnnc._ops import Composite, Concat, Reshape
from rnnc._trace import Tensor

_REMEDY = "unpack it with pad_packed_sequence first"


class Packing:
    def __init__(self, lengths: Tensor, steps: dims.Dim, is_sorted: bool) -> None:
        self.lengths, self.steps, self.batch = lengths, steps, lengths.shape[0]
        self.is_sorted = is_sorted
        self.mask = length_mask(lengths, steps, shortest=1)
        self.batch_sizes = self.rows()
        self.batch_sizes.packing = self

    def rows(self) -> Proxy:
        """Stands for counts of the packed rows."""
        return useless(f"the number of rows of a packed sequence is used; {_REMEDY}")

    def check_order(self, order: Any) -> None:
        if (order is None) != self.is_sorted or (order is not None and not getattr(order, "packing", None)):
            raise refusal("a PackedSequence is rebuilt in another order; pass on all its other fields")

    def packed(self, x: Tensor, width: torch.dtype) -> Proxy:
        data = Proxy.of(t.reshape(x, [self.steps * self.batch, *x.shape[2:]]), width)
        data.packing = self
        return data

    def padded(self, data: Proxy) -> Tensor:
        if data.packing is not self:
            raise refusal("a PackedSequence is built from data that was not packed with it")
        x = data.read()
        shape, node = (self.steps, self.batch, *x.shape[1:]), x.value.node
        if node is not None and isinstance(node.op, Reshape) and node.inputs[0].type.shape == shape:
            return Tensor(node.inputs[0])
        return t.reshape(x, shape)

    def filled(self, x: Tensor, value: float) -> Tensor:
        live = t.expand_dims(self.mask, *range(2, x.ndim))
        return t.where(live, x, t.as_tensor(value, x.dtype))

    def follow(self, operands: Sequence[Proxy], result: Any) -> None:
        """Marks the results of an operator on packed data as packed too."""
        results = [y for y in leaves(result) if isinstance(y, Proxy)]
        if not results:
            return
        sources = {x.read().value: x.packing for x in operands}
        rows = self.steps * self.batch

        @cache
        def track_of(value: Value) -> Track | None:
            if value in sources or (node := value.node) is None:
                packing = sources.get(value)
                if packing is not None and packing.lengths.value is not self.lengths.value:
                    raise _mixing()
                return None if packing is None else Track(0)
            tracks = [track_of(operand) for operand in node.inputs]
            try:
                return follow(node, tracks, rows)[node.outputs.index(value)] if any(tracks) else None
            except MixedError:
                raise _mixing() from None

        for y in results:
            track, has_rows = track_of(y.read().value), y.form.shape[:1] == (rows,)
            if track is not None and not (track.axis == 0 and has_rows):
                raise _mixing()
            y.packing = self if has_rows else None


def _mixing() -> Exception:
    return refusal(f"an operator mixes or picks the rows of a packed sequence; {_REMEDY}")


def packing_of(batch_sizes: Any) -> Packing:
    packing: Packing | None = getattr(batch_sizes, "packing", None)
    if packing is None:
        raise refusal("a PackedSequence is built by hand; use pack_padded_sequence")
    return packing


def pack(input: torch.Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
    """Stands for pack_padded_sequence."""
    counts = proxy_of(torch.as_tensor(lengths, dtype=torch.int64)).read()
    x = t.moveaxis(tensor_of(input), 1, 0) if batch_first else tensor_of(input)
    counts = t.with_shape(counts, [x.shape[1]], "each sequence has one length")
    packing = Packing(counts, x.shape[0], enforce_sorted)
    x = packing.filled(x, 0) if x.dtype == t.INT else x  # padding need not be a valid id
    data = packing.packed(x, proxy_of(input).width)
    if enforce_sorted:
        return PackedSequence._make((data, packing.batch_sizes, None, None))
    order = useless(f"the order in which a packed sequence is sorted is used; {_REMEDY}")
    order.packing = packing
    return PackedSequence._make((data, packing.batch_sizes, order, order))


def inverse(order: Any) -> Any:
    """Stands for invert_permutation, which the constructor of PackedSequence calls."""
    return order if order is None or getattr(order, "packing", None) else order.argsort()


def unpack(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: Any = None
) -> tuple[Proxy, Proxy]:
    """Stands for pad_packed_sequence."""
    packing = packing_of(sequence.batch_sizes)
    packing.check_order(sequence.unsorted_indices)
    y = packing.padded(proxy_of(sequence.data))
    if padding_value != 0 or not _is_masked(y):
        y = packing.filled(y, padding_value)
    lengths = packing.lengths
    if total_length is None:
        y = t.narrow(y, 0, 0, session().measure(t.max(lengths), packing.steps, low=1))
    elif (total := integer(total_length)) != packing.steps:
        t.check_range(lengths, 1, total, "length")
        y = t.pad(y, [(0, total - packing.steps), *[(0, 0)] * (y.ndim - 1)], padding_value)
    return Proxy.like(t.moveaxis(y, 0, 1) if batch_first else y, sequence.data), Proxy.of(lengths)


def in_callers_order(state: Any, permutation: Any) -> Any:
    """Stands for a recurrent layer's `permute_hidden`: our rows were never sorted."""
    return state


def check_argument(forward: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps a recurrent layer's `forward`, whose operator is not told the order of the rows."""
    if isinstance(input, PackedSequence):
        packing_of(input.batch_sizes).check_order(input.sorted_indices)
    return forward(input, *args, **kwargs)


def _is_masked(y: Tensor) -> bool:
    """Whether `y` comes straight from recurrent layers, which give zeros in the padding."""
    node = y.value.node
    if node is not None and isinstance(node.op, Concat) and node.op.axis == 2:
        return all(_is_masked(Tensor(value)) for value in node.inputs)
    return node is not None and isinstance(node.op, Composite) and "mask" in node.op.operands
