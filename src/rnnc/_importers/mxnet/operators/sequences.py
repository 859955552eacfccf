"""The fused RNN operator, and the operators that take sequence lengths."""

from typing import Any

from rnnc import _trace as t
from rnnc._importers.mxnet.registry import lengths_of, number_like, operator, single
from rnnc._importers.operators import choice
from rnnc._importers.packed import GATES, PackedLayers
from rnnc._ir.graph import IllTypedError
from rnnc._library import indexing, recurrent
from rnnc._trace import Tensor


@operator("RNN", ignores="p")
def rnn(
    x: Tensor,
    parameters: Tensor,
    *rest: Tensor,
    state_size: int,
    num_layers: int,
    mode: str,
    bidirectional: bool = False,
    state_outputs: bool = False,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
) -> list[Tensor]:
    """`rest` is h, then c for an LSTM, then the lengths. Lengths and clipping act as they do under cuDNN."""
    choice("mode", mode, *GATES)
    choice("lstm_state_clip_nan", lstm_state_clip_nan, False)
    bounds = (lstm_state_clip_min, lstm_state_clip_max)
    if mode != "lstm" and (projection_size or bounds != (None, None)):
        raise IllTypedError("only an LSTM has a projection or a cell to clip")
    count = 2 if mode == "lstm" else 1
    if len(rest) != count + use_sequence_length:
        raise IllTypedError(f"it takes {2 + count + use_sequence_length} inputs, not {2 + len(rest)}")
    x = t.with_shape(x, [None] * 3, "it takes [time, batch, features]")
    steps, batch, _ = x.shape
    mask = recurrent.length_mask(lengths_of(rest[-1], batch), steps) if use_sequence_length else None
    layers = PackedLayers(
        mode, num_layers, 2 if bidirectional else 1, state_size, projection_size or 0, bounds
    )
    results = layers.run(x, parameters, rest[:count], mask)
    return results if state_outputs else results[:1]


def _time_first(x: Tensor, axis: int) -> Tensor:
    return t.moveaxis(x, choice("axis", axis, 0, 1), 0)


@operator("SequenceMask")
def sequence_mask(
    x: Tensor, lengths: Any = None, *, use_sequence_length: bool = False, value: float = 0.0, axis: int = 0
) -> Tensor:
    if not use_sequence_length:
        return x
    steps, batch, *_ = _time_first(x, axis).shape
    live = _time_first(recurrent.length_mask(lengths_of(lengths, batch), steps), axis)
    return t.where(t.expand_dims(live, *range(2, x.ndim)), x, number_like(single(value), x))


@operator("SequenceLast")
def sequence_last(
    x: Tensor, lengths: Any = None, *, use_sequence_length: bool = False, axis: int = 0
) -> Tensor:
    x = _time_first(x, axis)
    if not use_sequence_length:
        return x[-1]
    lengths = lengths_of(lengths, x.shape[1])
    t.check_range(lengths, 1, x.shape[0], "length")
    return indexing.gather_at(x, [t.clip(lengths, 1, x.shape[0]) - 1, t.arange(x.shape[1])], wrap=False)


@operator("SequenceReverse")
def sequence_reverse(
    x: Tensor, lengths: Any = None, *, use_sequence_length: bool = False, axis: int = 0
) -> Tensor:
    """The padding stays where it is."""
    choice("axis", axis, 0)
    if not use_sequence_length:
        return t.flip(x, 0)
    lengths, steps = lengths_of(lengths, x.shape[1]), t.expand_dims(t.arange(x.shape[0]), 1)
    mirrored = t.minimum(lengths, x.shape[0]) - 1 - steps
    sources = t.where(recurrent.length_mask(lengths, x.shape[0]), mirrored, steps)
    return indexing.gather_at(x, [sources, t.arange(x.shape[1])], wrap=False)
