"""Straight-line vector arithmetic, written in Python and recorded as LLVM text."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

from rnnc._backends.cpu.targets import Target

_SUFFIXES = {"float": "f32", "double": "f64", "i1": "i1", "i32": "i32", "i64": "i64"}


@dataclass
class Body:
    """The instructions of one function, all of whose values have the same number of lanes."""

    lanes: int
    target: Target
    name: str
    lines: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)  # definitions of the constants that it looks things up in

    def emit(self, element: str, instruction: str) -> Vector:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return Vector(self, element, name)

    def repeat(self, step: Callable[..., Sequence[Vector]], *state: Vector) -> Sequence[Vector]:
        """Runs `step(*state) -> (again, *state)` until no lane asks for it again. At most once in a body."""
        self.lines += ["  br label %loop", "loop:"]
        first = len(self.lines)
        again, *following = step(*[self.emit(x.element, "") for x in state])
        for line, (old, new) in enumerate(zip(state, following), first):
            self.lines[line] += f"phi {old.type} [{old.name}, %start], [{new.name}, %loop]"
        some = self.emit("i1", f"call i1 @llvm.vector.reduce.or.v{self.lanes}i1({again})")
        self.lines += [f"  br i1 {some.name}, label %loop, label %done", "done:"]
        return following

    def look_up(self, table: Sequence[float], positions: Vector, count: int) -> list[Vector]:
        """The `count` doubles of `table` from each lane's position on."""
        name = f"@{self.name}.table{len(self.tables)}"
        items = ", ".join(f"double 0x{struct.pack('>d', value).hex()}" for value in table)
        self.tables.append(f"{name} = private constant [{len(table)} x double] [{items}]")
        found = [Vector(self, "double", "poison")] * count
        for lane in range(self.lanes):
            position = self.emit("i64", f"extractelement {positions}, i32 {lane}").name
            first = self.emit("ptr", f"getelementptr double, ptr {name}, i64 {position}").name
            for offset, vector in enumerate(found):
                place = self.emit("ptr", f"getelementptr double, ptr {first}, i64 {offset}").name
                item = self.emit("double", f"load double, ptr {place}").name
                found[offset] = self.emit("double", f"insertelement {vector}, double {item}, i32 {lane}")
        return found


@dataclass(frozen=True)
class Vector:
    """A value of floats, integers or flags. No operation is reordered or fused unless it says so."""

    body: Body
    element: str
    name: str

    @property
    def type(self) -> str:
        return f"<{self.body.lanes} x {self.element}>"

    @property
    def is_integer(self) -> bool:
        return self.element.startswith("i")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, value: Vector | float) -> Vector:
        """A number as a constant of this type; a vector as it is."""
        if isinstance(value, Vector):
            return value
        literal = str(value)
        if not self.is_integer:
            if self.element == "float":
                (value,) = struct.unpack("f", struct.pack("f", value))
            literal = "0x" + struct.pack(">d", value).hex()
        return Vector(self.body, self.element, f"splat ({self.element} {literal})")

    def binary(self, opcode: str, other: Vector | float) -> Vector:
        return self.body.emit(self.element, f"{opcode} {self}, {self.like(other).name}")

    def __add__(self, other: Vector | float) -> Vector:
        return self.binary("add" if self.is_integer else "fadd", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self.binary("sub" if self.is_integer else "fsub", other)

    def __rsub__(self, other: float) -> Vector:
        return self.like(other) - self

    def __mul__(self, other: Vector | float) -> Vector:
        return self.binary("fmul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self.binary("fdiv", other)

    def __neg__(self) -> Vector:
        return self.body.emit(self.element, f"fneg {self}")

    def __abs__(self) -> Vector:
        return self.intrinsic("fabs")

    def __lshift__(self, bits: Vector | int) -> Vector:
        return self.binary("shl", bits)

    def __and__(self, other: Vector | int) -> Vector:
        return self.binary("and", other)

    def __or__(self, other: Vector | int) -> Vector:
        return self.binary("or", other)

    def __rshift__(self, bits: int) -> Vector:
        return self.binary("ashr", bits)

    def intrinsic(self, name: str, *others: Vector | float) -> Vector:
        suffix = _SUFFIXES[self.element]
        arguments = ", ".join(str(self.like(value)) for value in (self, *others))
        return self.body.emit(
            self.element, f"call {self.type} @llvm.{name}.v{self.body.lanes}{suffix}({arguments})"
        )

    def cast(self, opcode: str, element: str) -> Vector:
        return self.body.emit(element, f"{opcode} {self} to <{self.body.lanes} x {element}>")

    def compare(self, predicate: str, other: Vector | float) -> Vector:
        return self.body.emit(
            "i1", f"{'i' if self.is_integer else 'f'}cmp {predicate} {self}, {self.like(other).name}"
        )

    def replace(self, condition: Vector, value: Vector | float) -> Vector:
        """`value` where `condition` holds, and this elsewhere."""
        return self.body.emit(self.element, f"select {condition}, {self.like(value)}, {self}")

    def times_plus(self, factor: Vector | float, addend: Vector | float) -> Vector:
        """Rounded once on targets that can, whatever the number of lanes."""
        if self.body.target.fuses_multiply_add:
            return self.intrinsic("fma", factor, addend)
        return self * factor + addend

    def at_most(self, limit: float) -> Vector:
        """NaN passes on. Each form is one instruction on its architecture, and several on the other."""
        if self.body.target.architecture == "aarch64":
            return self.intrinsic("minimum", limit)
        return self.replace(self.compare("ogt", limit), limit)

    def at_least(self, limit: float) -> Vector:
        if self.body.target.architecture == "aarch64":
            return self.intrinsic("maximum", limit)
        return self.replace(self.compare("olt", limit), limit)

    def clamp(self, low: float, high: float) -> Vector:
        return self.at_least(low).at_most(high)

    def polynomial(self, coefficients: Sequence[float]) -> Vector:
        """Horner's rule, lowest power first: the fewest operations, and the least rounding."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.times_plus(self, coefficient)
        return total


Recipe: TypeAlias = Callable[..., Vector]


@cache
def definition(recipe: Recipe, function: str, element: str, lanes: int, target: Target) -> str:
    """The text that defines, say, `@rnnc.exp.v8f32`. It takes as many vectors as the recipe does."""
    body = Body(lanes, target, f"rnnc.{function}.v{lanes}{_SUFFIXES[element]}")
    operands = [Vector(body, element, f"%x{index}") for index in range(recipe.__code__.co_argcount)]
    result = recipe(*operands)
    parameters = ", ".join(map(str, operands))
    header = f"define internal {result.type} @{body.name}({parameters}) alwaysinline {target.attributes} {{"
    return "\n".join([*body.tables, header, "start:", *body.lines, f"  ret {result}", "}", ""])
