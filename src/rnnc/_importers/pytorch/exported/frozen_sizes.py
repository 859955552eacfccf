"""The numbers that a frozen axis left in a graph: put right where that is certain, and otherwise refused."""

from collections.abc import Mapping
from typing import Any

import torch

from rnnc._importers.frozen_reshapes import reopened_shape
from rnnc._importers.pytorch.numbers import dim_of, number
from rnnc._importers.pytorch.proxy import proxy_of
from rnnc._importers.pytorch.session import is_tracing, refusal
from rnnc._importers.pytorch.trees import leaves, map_leaves
from rnnc._ir import dims
from rnnc._ir.dims import Dim

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_CUTS = ("unbind", "split", "split_with_sizes", "chunk")
_RESHAPES = ("view", "reshape", "_unsafe_view")
# The arguments in which a model's code puts what it computes from a size.
_COMPUTED = ("other", "size", "sizes", "shape", "repeats", "index", "start", "end", "length", "kernel_size")


class FrozenSizes:
    """`opened` gives the old size of each symbol whose axis the archive had frozen."""

    def __init__(self, opened: Mapping[str, int]) -> None:
        self._opened = opened
        self._merges: dict[Dim, tuple[Dim, ...]] = {}

    def arguments(self, name: str, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments of the operator `name`, for the axes as they are now."""
        if name.removesuffix("_cell") in _RECURRENT:
            return with_fitting_state(name, given)
        shapes = [proxy_of(x).form.shape for x in leaves(given) if isinstance(x, torch.Tensor)]
        if name in _RESHAPES and (key := "shape" if "shape" in given else "size") in given:
            target = [size for size in map(dim_of, given[key]) if size is not None]
            if (shape := reopened_shape(shapes[0], target, self._opened, self._merges)) is not None:
                return given | {key: [number(size) for size in shape]}
        if name in _CUTS:
            for symbol in dims.symbols(shapes[0][given.get("dim", 0)]):
                if symbol.name in self._opened:
                    raise self._refusal(symbol.name, f"{name} cuts it into a fixed number of parts")
        # A state of zeros is fitted where it is used; any other use of it fixes the axis again.
        if name not in ("zeros", "new_zeros"):
            for key in sorted(set(_COMPUTED) & set(given)):
                self._check(name, key, given[key])
        return given

    def _check(self, name: str, key: str, value: Any) -> None:
        literals = [x for x in leaves(value) if type(x) in (int, float)]
        for symbol, size in self._opened.items():
            traces = (size, size - 1) if key in ("index", "start", "end") else (size, 1 / size)
            if any(x in traces and (x not in (0, 1) or name in _RESHAPES) for x in literals):
                raise self._refusal(symbol, f"{name} has {key}={value}, which may come from it")

    def _refusal(self, symbol: str, cause: str) -> Exception:
        return refusal(
            f"the archive froze the axis {symbol!r} at {self._opened[symbol]}, and {cause}; "
            "leave that axis out of shapes=, or compile the torch.nn.Module itself"
        )


def with_fitting_state(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the operator `name`. A recurrent one's default state, of zeros, follows its batch."""
    if name.removesuffix("_cell") not in _RECURRENT or given.get("hx") is None or "input" not in given:
        return given
    batch = given["input"].shape[0 if name.endswith("_cell") or given["batch_first"] else 1]

    def fitted(state: torch.Tensor) -> torch.Tensor:
        known = proxy_of(state).read().known if is_tracing() else state
        if known is not None and not known.any():
            return torch.zeros([*state.shape[:-2], batch, state.shape[-1]], dtype=state.dtype)
        if not is_tracing() and state.shape[-2] != batch:  # the bare operator would stretch a single row
            raise ValueError(f"the archive froze the state of {name} at a batch of {state.shape[-2]}")
        return state

    return given | {"hx": map_leaves(fitted, given["hx"])}
