"""The rule for outputs that feed back as inputs."""

from collections.abc import Mapping

from rnnc._errors import InputError
from rnnc._ir import dims
from rnnc._ir.program import Program, padded_ports


def paired_ports(program: Program, state: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """`state=` with ports alone. A name such as `cache` stands for `cache_h`, `cache_c` and the like."""
    graph = program.graph
    inputs = {port.name: value for port, value in zip(program.inputs, graph.inputs)}
    outputs = {port.name: value for port, value in zip(program.outputs, graph.outputs)}
    read = {value for node in graph.nodes for value in node.inputs}
    computed_with = {value for node in graph.nodes if node.outputs for value in node.inputs}

    def is_state(taker: str, giver: str) -> bool:
        """State starts at zero, so callers give what the model only checks, or reads and hands on."""
        value = inputs[taker]
        is_carried = value in computed_with and outputs.get(giver) is not value
        return giver in outputs and (is_carried or value not in read)

    pairs: dict[str, str] = {}
    for taker, giver in state.items():
        ends = [name[len(taker) :] for name in inputs if name.startswith(f"{taker}_") and taker not in inputs]
        parts = {taker + end: giver + end for end in ends if is_state(taker + end, giver + end)}
        pairs |= {name: x for name, x in parts.items() if name not in state} if parts else {taker: giver}
    return tuple(pairs.items())


def open_sizes(program: Program) -> tuple[tuple[str, int], ...]:
    """The example's value of each size that a state keeps from call to call, and no other input shows."""
    fed, graph = dict(program.state), program.graph
    inputs = {port.name: type.shape for port, type in zip(program.inputs, graph.input_types)}
    outputs = {port.name: type.shape for port, type in zip(program.outputs, graph.output_types)}
    kept = {str(a) for taker, giver in fed.items() for a, b in zip(inputs[taker], outputs[giver]) if a == b}
    shown = {str(size) for name, shape in inputs.items() if name not in fed for size in shape}
    return tuple((name, size) for name, size in program.example_sizes or () if name in kept - shown)


def check_state(program: Program) -> None:
    """Raises `InputError` unless each pair in `program.state` names an input and an output that can fit."""
    inputs = {port.name: type for port, type in zip(program.inputs, program.graph.input_types)}
    outputs = {port.name: type for port, type in zip(program.outputs, program.graph.output_types)}
    padded = {program.outputs[index].name for index in padded_ports(program.results)}
    if program.starts_afresh:
        shown = {size for port in program.inputs if not port.is_memory for size in inputs[port.name].shape}
        if not {dims.from_atom(x) for type in inputs.values() for x in dims.symbols(*type.shape)} <= shown:
            raise InputError("the model's memory has a size that no other input has; fix it with shapes=")
    for taker, giver in program.state:
        if taker not in inputs:
            raise InputError(f"state= names the input {taker!r}, but the inputs are {list(inputs)}")
        if giver not in outputs:
            raise InputError(f"state= names the output {giver!r}, but the outputs are {list(outputs)}")
        if giver in padded:
            raise InputError(
                f"state= names the output {giver!r}, which is part of a list whose length varies; "
                "return the state as a tensor of its own"
            )
        taken, given = inputs[taker], outputs[giver]
        differ = any(dims.equal(a, b) is False for a, b in zip(taken.shape, given.shape))
        if taken.dtype != given.dtype or taken.rank != given.rank or differ:
            raise InputError(
                f"state= feeds the output {giver!r}, {given}, to the input {taker!r}, {taken}; "
                "pair each input with an output of its own type and shape"
            )
