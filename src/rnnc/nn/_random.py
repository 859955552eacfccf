"""Random masks. Each element is a hash of the seed, the count of steps, the draw and the position.

So there is no generator to advance, and neither the order of the work nor the threads change a mask.
"""

from collections.abc import Sequence

from rnnc import _trace as t
from rnnc._ir import dims
from rnnc._ir.dims import Dim
from rnnc._trace import Tensor
from rnnc.nn._variables import current_step
from rnnc.tensor._control import loop_counters

_WORD = (1 << 32) - 1
# Odd, and below 2**31, so that a word times one of them fits an int64.
_MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)


def bernoulli(shape: Sequence[Dim], rate: float) -> Tensor:
    """True with probability `rate`, afresh for each element, each step of a scan and each batch."""
    step = current_step.get()
    assert step is not None
    seed, count = step.read(step.random)
    step.draws += 1
    key = seed
    for part in (count, t.as_tensor(step.draws), *(loop_counters.get() or ())):
        key = _hashed(key, _hashed(part & _WORD, seed))
    positions = t.reshape(t.arange(dims.product(shape)), shape)
    return _hashed((positions + key) & _WORD, _hashed(key, seed)) < round(rate * (1 << 32))


def dropped(x: Tensor, rate: float) -> Tensor:
    """Inverted dropout: zero at the given rate, and elsewhere scaled up so that the mean stays."""
    return t.where(bernoulli(x.shape, rate), 0, x * (1 / (1 - rate) if rate < 1 else 0)) if rate else x


def _hashed(word: Tensor, key: Tensor) -> Tensor:
    first, second = _MULTIPLIERS
    word = ((_xor_shifted(word, 16) * first) & _WORD) ^ key
    return _xor_shifted((_xor_shifted(word, 15) * second) & _WORD, 15)


def _xor_shifted(word: Tensor, bits: int) -> Tensor:
    return word ^ t.trunc_divide(word, 1 << bits)
