"""LLVM text for the library's two exported functions and its weights."""

import numpy as np

from rnnc._backends.cpu.codegen.emit import ENTRY
from rnnc._backends.cpu.targets import Target
from rnnc._clib.interface import Interface, Status
from rnnc._host.allocation import ALIGNMENT
from rnnc._ir.types import Array

_ESCAPES = np.array([f"\\{byte:02X}" for byte in range(256)], "S3")

_SERIAL_TEAM = """
define internal void @rnnc.in_turn(ptr %context, ptr %task, ptr %closure, i64 %parts) ATTRIBUTES {
start:
  br label %again
again:
  %part = phi i64 [0, %start], [%next, %again]
  call void %task(ptr %closure, i64 %part, i64 %parts)
  %next = add i64 %part, 1
  %more = icmp slt i64 %next, %parts
  br i1 %more, label %again, label %done
done:
  ret void
}
"""


def definitions(interface: Interface, weights: Array, target: Target) -> str:
    escaped = _ESCAPES[weights].tobytes().decode()
    return "\n".join([
        f'@rnnc.weights = internal constant [{len(weights)} x i8] c"{escaped}", align {ALIGNMENT}',
        _SERIAL_TEAM.replace("ATTRIBUTES", target.attributes) if interface.threads > 1 else "",
        _layout(interface, target),
        _run(interface, target),
    ])  # fmt: skip


def _layout(interface: Interface, target: Target) -> str:
    parameters = ["ptr %sizes", *["ptr %state"] * bool(interface.clock), "ptr %layout"]
    lines = ["%fresh = alloca i64", "store i64 0, ptr %fresh"]
    if interface.clock:
        lines += ["%absent = icmp eq ptr %state, null", "%phase = select i1 %absent, ptr %fresh, ptr %state"]
    state = "ptr %phase" if interface.clock else "ptr null"
    tensors = ["ptr null"] * (len(interface.inputs) + len(interface.outputs))
    arguments = ["ptr %sizes", "ptr %layout", state, *["ptr null"] * 3, *tensors, "i64 -1"]
    return _function(f"{interface.name}_layout", parameters, ["%sizes", "%layout"], lines, arguments, target)


def _run(interface: Interface, target: Target) -> str:
    tensors = [f"%tensor{index}" for index in range(len(interface.inputs) + len(interface.outputs))]
    needed = ["%sizes", *tensors, *["%state"] * interface.streams, "%workspace"]
    parameters = (
        [f"ptr {name}" for name in needed] + ["i64 %bytes"] + ["ptr %threads"] * (interface.threads > 1)
    )
    lines = [
        "%address = ptrtoint ptr %workspace to i64",
        "%negated = sub i64 0, %address",
        f"%skipped = and i64 %negated, {ALIGNMENT - 1}",
        "%aligned = getelementptr i8, ptr %workspace, i64 %skipped",
        "%room = call i64 @llvm.smax.i64(i64 %bytes, i64 0)",
    ]
    if interface.threads > 1:
        lines += [
            "%serial = alloca [2 x ptr]",
            "store [2 x ptr] [ptr @rnnc.in_turn, ptr null], ptr %serial",
            "%alone = icmp eq ptr %threads, null",
            "%team = select i1 %alone, ptr %serial, ptr %threads",
        ]
    state, team = "%state" if interface.streams else "null", "%team" if interface.threads > 1 else "null"
    pointers = ["%sizes", "null", state, "@rnnc.weights", "%aligned", team, *tensors]
    arguments = [f"ptr {pointer}" for pointer in pointers] + ["i64 %room"]
    return _function(f"{interface.name}_run", parameters, needed, lines, arguments, target)


def _function(
    name: str,
    parameters: list[str],
    needed: list[str],
    lines: list[str],
    arguments: list[str],
    target: Target,
) -> str:
    """`arguments` follow `entry.FIXED_POINTERS`, after the status."""
    body = ["%status = alloca i64", *lines]
    for index, pointer in enumerate(needed):
        body += [
            f"%missing{index} = icmp eq ptr {pointer}, null",
            f"br i1 %missing{index}, label %refused, label %present{index}",
            f"present{index}:",
        ]
    body += [
        f"call void @{ENTRY}(ptr %status, {', '.join(arguments)})",
        "%wide = load i64, ptr %status",
        "%code = trunc i64 %wide to i32",
        "ret i32 %code",
        "refused:",
        f"ret i32 {Status.NULL_POINTER.value}",
    ]
    return "\n".join([f"define i32 @{name}({', '.join(parameters)}) {target.attributes} {{", *body, "}\n"])
