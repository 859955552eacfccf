"""Calls whose inputs need no converting. They cost little more than allocating their results.

A loop over the ports would cost as much again, so the function that makes a call is generated for its ports.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from rnnc._backends import Executable
from rnnc._host import memory
from rnnc._host.arrays import DENSE
from rnnc._ir.types import Array

REMEMBERED_SHAPES = 1024
_MANY_ROWS = 1 << 29  # Python compares small integers fastest

Key: TypeAlias = tuple[Any, ...]  # whether a call's values are torch tensors, and then the shape of each
_Call: TypeAlias = Callable[[Sequence[Any], float], list[Any] | Key | None]

_READY_ARRAY = "type({x}) is ndarray and {x}.dtype == of_{dtype} and {x}.flags.num & {dense} == {dense}"
# PyTorch's lazy zeros have no address, and a tensor with no memory of its own raises when asked for one.
_DENSE_TENSOR = (
    "{x}.dtype is of_{dtype} and {x}.is_contiguous() and not {x}.is_neg() and (at_{x} := {x}.data_ptr())"
)
_READY_TENSOR = (
    "type({x}) in tensors and {x}.is_cpu and not ({x}.requires_grad and tracks()) "
    f"and {_DENSE_TENSOR} and not at_{{x}} % {{dtype.itemsize}}"
)
_SOURCE = """
def make(plans):
    def call(values, rows):
        [{taken}] = values
        try:
            if not ({ready}):
                return None
            key = {is_torch}, {shapes}
            if (plan := plans.get(key)) is None or rows >= plan[0]:
                return key
            _, run, cut, {planned} = plan
            outputs = [{outputs}]
        except (RuntimeError, MemoryError):
            return None
        measured = run({addresses})
        return outputs if measured is None else cut(outputs, measured)
    return call
"""


class Direct(dict[type, _Call]):
    """By the type of a call's first value, a function that takes the values and a number of rows.

    It gives a list of the outputs, which are of the same kind. Or it gives None, if a value needs converting.
    Or it gives the call's key, if that has no plan, or has one that leaves so many rows to a batch.
    """

    def __init__(
        self,
        executable: Executable,
        dtypes: Sequence[np.dtype[Any] | None],
        filled: Sequence[int] = (),
        is_guarded: bool = False,
        state: Sequence[tuple[int, int]] = (),
    ) -> None:
        """`dtypes` are those of the values, or None for one that always needs converting.

        `filled` has the positions of the inputs that callers leave out. With `is_guarded`, the caller knows
        that all the values are tensors on the CPU, and sees to their gradients. `state` pairs inputs with
        outputs. The values then end in an array for each such input, and then one for each such output to be
        written to. Those are not checked, must always have the same shapes, and are not among the results.
        """
        self._executable, self._dtypes, self._filled = executable, tuple(dtypes), tuple(filled)
        self._state, outputs = tuple(state), range(len(executable.program.outputs))
        self._made = tuple([index for index in outputs if all(index != giver for _, giver in state)])
        self._has_room = executable.program.extents.has_room
        self._is_usable = all(dtype is not None for dtype in dtypes)
        self._tensor_test = _DENSE_TENSOR if is_guarded else _READY_TENSOR
        self._plans: dict[Key, tuple[Any, ...] | None] = {}

    def __missing__(self, kind: type) -> _Call:
        torch = sys.modules.get("torch")
        is_torch = torch is not None and kind in (torch.Tensor, torch.nn.Parameter)
        if not is_torch and kind is not np.ndarray:
            return _never
        if not self._is_usable:
            return self.setdefault(kind, _never)
        make = _maker(
            self._tensor_test if is_torch else _READY_ARRAY,
            self._dtypes,
            self._filled,
            self._state,
            self._made,
        )
        return self.setdefault(kind, make(self._plans))

    def note(self, key: Key | None) -> None:
        """Plans for the later calls of a key whose shapes are the graph's own."""
        if key is not None and self.lacks(key):
            self.plan(key, [*map(tuple, key[1:])], {})

    def lacks(self, key: Key) -> bool:
        """Whether it has no plan yet, and a call could use one."""
        return self._is_usable and key not in self._plans

    def forget(self, key: Key) -> None:
        self._plans.pop(key, None)

    def plan(
        self,
        key: Key,
        shapes: Sequence[tuple[int, ...]],
        filled: Mapping[int, Array],
        dropped: Sequence[Sequence[int]] | None = None,
        fewest_rows: float = math.inf,
        sizes: dict[str, int] | None = None,
    ) -> None:
        """`shapes` are the graph's, and `dropped` has the axes of size 1 that each output loses.

        `sizes` are as for `Executable.launch`. Raises `InputError` if the shapes do not fit.
        """
        if len(self._plans) >= REMEMBERED_SHAPES:
            self._plans.clear()
        is_torch, program = key[0], self._executable.program
        is_traced = any(type(size) is not int for shape in shapes for size in shape)  # by `torch.jit.trace`
        if is_traced or self._has_room:
            launch = None
        else:
            launch = self._executable.launch(tuple(shapes), not is_torch, sizes)
        if launch is None or launch.bytes >= memory.LARGE_BYTES:  # which must be asked for first
            self._plans[key] = None
            return
        inputs: list[Any] = [filled[index] for index in self._filled]
        dtypes = [y.dtype.numpy for y in program.graph.output_types]
        shown = _shown(launch.outputs, dropped)
        layouts: list[Any] = [(shown[index], dtypes[index]) for index in self._made]
        if is_torch:
            inputs, layouts = (
                [*map(sys.modules["torch"].from_numpy, inputs)],
                [tensor_layout(*x) for x in layouts],
            )
        cut = partial(_cut, cut_tensor if is_torch else _cut_array, dropped, self._made)
        limit = int(min(fewest_rows, _MANY_ROWS))
        self._plans[key] = limit, launch.run, cut, *inputs, *layouts


def without_axes(shape: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


@cache
def tensor_maker() -> Callable[..., Any]:
    """It takes a `tensor_layout`. PyTorch's own compiler allocates so, in a third of `torch.empty`'s time."""
    torch = sys.modules["torch"]
    return getattr(torch._C._dynamo.guards, "_empty_strided_cpu", None) or (
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    )


def tensor_layout(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, ...]:
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return shape, strides, getattr(sys.modules["torch"], dtype.name)


def cut_tensor(y: Any, shape: tuple[int, ...]) -> Any:
    """A view would forbid changes in place. A copy frees the memory, if most of it is spare."""
    if y.shape == shape:
        return y
    is_mostly_used = 2 * math.prod(shape) >= y.numel()
    return y.resize_(shape) if is_mostly_used else y.resize_(shape).clone()


def _cut_array(y: Array, shape: tuple[int, ...]) -> Array:
    return y if y.shape == shape else y.reshape(-1)[: math.prod(shape)].reshape(shape)


def _cut(cut: Callable[..., Any], dropped: Any, made: Any, outputs: list[Any], measured: Any) -> list[Any]:
    return [*map(cut, outputs, map(_shown(measured, dropped).__getitem__, made))]


def _shown(shapes: Sequence[tuple[int, ...]], dropped: Sequence[Sequence[int]] | None) -> Sequence[Any]:
    return shapes if dropped is None else [*map(without_axes, shapes, dropped)]


def _never(values: Sequence[Any], rows: float) -> None:
    return None


@lru_cache(64)
def _maker(
    ready: str,
    dtypes: tuple[Any, ...],
    filled: tuple[int, ...],
    state: tuple[tuple[int, int], ...],
    made: tuple[int, ...],
) -> Any:
    xs = [f"x{i}" for i in range(len(dtypes) + len(filled) + len(state))]
    ys = [f"y{i}" for i in range(len(made) + len(state))]
    kept, results = [xs[i] for i, _ in state] + [ys[i] for _, i in state], [ys[i] for i in made]
    given = [x for index, x in enumerate(xs) if index not in filled and x not in kept]
    if is_torch := ready != _READY_ARRAY:
        torch = sys.modules["torch"]
        names = {"tensors": (torch.Tensor, torch.nn.Parameter), "tracks": torch.is_grad_enabled}
        names |= {"empty": tensor_maker()} | {f"of_{x}": getattr(torch, x.name) for x in dtypes}
        addresses = [f"at_{x}" if x in given else f"{x}.data_ptr()" for x in xs + ys]
    else:
        addresses = xs + ys
        names = {"ndarray": np.ndarray, "empty": np.empty} | {f"of_{x}": x for x in dtypes}
    source = _SOURCE.format(
        is_torch=is_torch,
        taken=", ".join(given + kept),
        ready=" and ".join(ready.format(x=x, dtype=dtype, dense=DENSE) for x, dtype in zip(given, dtypes)),
        shapes=", ".join(f"{x}.shape" for x in given),
        planned=", ".join([*(xs[index] for index in filled), *(f"{y}_layout" for y in results)]),
        outputs=", ".join(f"{y} := empty(*{y}_layout)" for y in results),
        addresses=", ".join(addresses),
    )
    exec(compile(source, "<rnnc direct call>", "exec"), names)
    return names.pop("make")
