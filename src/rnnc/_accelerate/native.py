"""Running one program on torch tensors, with no regard to autograd."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, TypeAlias

import torch

from rnnc import _archive
from rnnc._accelerate.trials import is_checkpointed
from rnnc._backends import Backend, Launch, Settings, backend_for, build
from rnnc._errors import InputError
from rnnc._host import memory
from rnnc._ir import room
from rnnc._ir.graph import Graph, Node
from rnnc._ir.program import Program
from rnnc._ops import Require
from rnnc._runtime.direct import REMEMBERED_SHAPES, Direct, cut_tensor, tensor_layout, tensor_maker

_UNCHECKED = nullcontext()

_Shapes: TypeAlias = tuple[torch.Size, ...]
_Plan: TypeAlias = tuple[Launch, list[tuple[Any, ...]]]  # with the `tensor_layout` of each output

_address = torch.Tensor.data_ptr


class Queued:
    """For a back end whose arrays are torch tensors."""

    def __init__(self, backend: Backend, program: Program) -> None:
        self._executable = build(backend, program, Settings(), checksum_of(program))

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self._executable.run(
            [x.detach().resolve_neg().contiguous() if x.data_ptr() else _dense(x) for x in tensors]
        )


class Native:
    """It keeps nothing of a call's tensors, and PyTorch allocates the results."""

    def __init__(self, program: Program, threads: int) -> None:
        settings = Settings(threads, framework=torch._C.__file__)
        self._executable = build(backend_for(), program, settings, checksum_of(program))
        self._takes = [getattr(torch, x.dtype.value) for x in program.graph.input_types]
        self._gives = [y.dtype.numpy for y in program.graph.output_types]
        self._direct = Direct(
            self._executable, [x.dtype.numpy for x in program.graph.input_types], is_guarded=True
        )
        self._plans: dict[_Shapes, _Plan] = {}
        self._rooms = room.Rooms[_Plan]()
        self._gives_room = room.is_in(*(size for y in program.graph.output_types for size in y.shape))

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        found = self._direct[type(tensors[0])](tensors, 0) if tensors else None
        if isinstance(found, list):
            return found
        self._direct.note(found)
        if (dtypes := [x.dtype for x in tensors]) != self._takes:
            raise InputError(f"compiled code takes {self._takes}, not {dtypes}; keep the tensors' types")
        shapes = tuple([x.shape for x in tensors])
        if (plan := self._plans.get(shapes)) is None:
            if (launch := self._executable.launch(tuple(map(tuple, shapes)))) is None:
                results = self._executable.run([_dense(x).numpy() for x in tensors])
                return [torch.tensor(y, device="cpu") for y in results]
            if len(self._plans) >= REMEMBERED_SHAPES:
                self._plans = {}
            plan = self._plans[shapes] = self._planned(launch)
        addresses = [x.data_ptr() if x.is_contiguous() and not x.is_neg() else 0 for x in tensors]
        if 0 in addresses:  # which is also that of PyTorch's lazy zeros
            tensors = [x if address else _dense(x) for x, address in zip(tensors, addresses)]
            addresses = [x.data_ptr() for x in tensors]
        attempt = partial(_attempt, addresses)
        # A checkpoint that runs a call again must get residuals of the same shapes.
        if self._gives_room and is_checkpointed():
            return room.retried(plan, attempt, self._grown)[0]
        return self._rooms.run(shapes, plan, attempt, self._grown, _is_large)

    def _grown(self, plan: _Plan, shortage: room.OutOfRoomError) -> _Plan:
        return self._planned(plan[0].grown(shortage))

    def _planned(self, launch: Launch) -> _Plan:
        return launch, [*map(tensor_layout, launch.outputs, self._gives)]


def _attempt(addresses: list[int], plan: _Plan) -> list[torch.Tensor]:
    launch, layouts = plan
    is_large = launch.bytes >= memory.LARGE_BYTES
    with memory.reserved(launch.bytes, "the compiled part") if is_large else _UNCHECKED:
        outputs = [*starmap(tensor_maker(), layouts)]
        measured = launch.run(*addresses, *map(_address, outputs))
    return outputs if measured is None else [*map(cut_tensor, outputs, measured)]


def _is_large(plan: _Plan, size: int) -> bool:
    return plan[0].bytes >= memory.LARGE_BYTES or size > room.MOST_KEPT


def _dense(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x.detach())


def checksum_of(program: Program) -> str:
    """It leaves out the names of layers, so that equal layers share their code."""
    guards = tuple(replace(guard, reason="") for guard in program.guards)
    return _archive.checksum(replace(program, graph=_unnamed(program.graph), guards=guards))


def _unnamed(graph: Graph) -> Graph:
    new, nodes = {x: x for x in graph.inputs}, []
    for node in graph.nodes:
        op = node.op.map_sizes(lambda size: size, _unnamed) if node.op.graphs else node.op
        op = replace(op, reason="") if isinstance(op, Require) else op
        nodes.append(Node(op, [new[x] for x in node.inputs], "", [y.type for y in node.outputs]))
        new.update(zip(node.outputs, nodes[-1].outputs))
    return Graph(graph.inputs, tuple(nodes), tuple(new[y] for y in graph.outputs))
