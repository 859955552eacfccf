"""LLVM text for the types, constants and elementwise functions of the loop IR."""

import re
import struct
from collections.abc import Callable

from rnnc._backends.cpu.codegen import doubles, maths, vectors
from rnnc._backends.cpu.targets import Target
from rnnc._ir.types import BOOL, DOUBLE, FLOAT, FLOATS, INT, DType
from rnnc._schedule.narrow import Element, Narrow

SCALARS: dict[Element, str] = {FLOAT: "float", DOUBLE: "double", INT: "i64", BOOL: "i1"}
SCALARS |= {Narrow.HALF: "half", Narrow.INT8: "i8", Narrow.INT16: "i16", Narrow.INT32: "i32"}
SCALARS |= {Narrow.BFLOAT: "i16"}  # LLVM would call a library for some conversions of its own type
STORED = SCALARS | {BOOL: "i8"}

# Each rounds on its own, as in the frameworks. Fused, mean(x * x) - mean(x) * mean(x) could fall below zero.
_FLOAT_BINARY = {name: f"f{name}" for name in ("add", "sub", "mul", "div")}
_FLOAT_BINARY |= {"eq": "fcmp oeq", "ne": "fcmp une", "lt": "fcmp olt", "le": "fcmp ole"}
_INT_BINARY = {name: name for name in ("add", "sub", "mul", "and", "or", "xor")}
_INT_BINARY |= {"eq": "icmp eq", "ne": "icmp ne", "lt": "icmp slt", "le": "icmp sle"}
_FLOAT_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "nearbyint", "abs": "fabs"}
_FLOAT_INTRINSICS |= {"fma": "fmuladd"}
_RECIPES: dict[Element, dict[str, vectors.Recipe]] = {FLOAT: maths.RECIPES, DOUBLE: doubles.RECIPES}
_FLOAT_CASTS: dict[str, Element] = {"to_float": FLOAT, "to_double": DOUBLE}

FLOOR_DIVISION = """
define internal i64 @rnnc.floordiv(i64 %a, i64 %b) alwaysinline ATTRIBUTES {
  %zero = icmp eq i64 %b, 0
  %divisor = select i1 %zero, i64 1, i64 %b
  %quotient = sdiv i64 %a, %divisor
  %rest = srem i64 %a, %divisor
  %inexact = icmp ne i64 %rest, 0
  %signs = xor i64 %rest, %divisor
  %differ = icmp slt i64 %signs, 0
  %lower = and i1 %inexact, %differ
  %step = sext i1 %lower to i64
  %floor = add i64 %quotient, %step
  %result = select i1 %zero, i64 0, i64 %floor
  ret i64 %result
}
"""


def vector_type(dtype: Element, lanes: int) -> str:
    return f"<{lanes} x {SCALARS[dtype]}>"


def splat(value: float | int | bool, dtype: Element) -> str:
    if dtype not in FLOATS:
        return f"splat ({SCALARS[dtype]} {int(value)})"
    (bits,) = struct.unpack("<Q", struct.pack("<d", dtype.numpy.type(value)))  # LLVM spells floats as doubles
    return f"splat ({SCALARS[dtype]} 0x{bits:016X})"


def definitions(text: str, target: Target) -> list[str]:
    """Of the maths functions that `text` calls."""
    used = dict.fromkeys(re.findall(r"@rnnc\.(\w+)\.v(\d+)f(32|64)\(", text))
    return [
        vectors.definition(_RECIPES[dtype][name], name, SCALARS[dtype], int(lanes), target)
        for name, lanes, bits in used
        for dtype in [FLOAT if bits == "32" else DOUBLE]
    ]


def compute(
    emit: Callable[[str], str], function: str, operands: list[str], dtype: Element, lanes: int
) -> str:
    """`dtype` is that of the last operand. `emit` appends an instruction and gives its result's name."""
    type, flags = vector_type(dtype, lanes), vector_type(BOOL, lanes)
    a, b = operands[0], operands[-1]

    def call(name: str, result: str = type) -> str:
        return emit(f"call {result} @{name}({', '.join(f'{type} {operand}' for operand in operands)})")

    def select(condition: str, x: str, y: str) -> str:
        return emit(f"select {flags} {condition}, {type} {x}, {type} {y}")

    if function == "select":
        return select(*operands)
    if function in _FLOAT_CASTS:
        opcode = {BOOL: "uitofp", INT: "sitofp", FLOAT: "fpext", DOUBLE: "fptrunc"}[DType(dtype.value)]
        return emit(f"{opcode} {type} {a} to {vector_type(_FLOAT_CASTS[function], lanes)}")
    if dtype in FLOATS:
        suffix = f"v{lanes}f{8 * dtype.numpy.itemsize}"
        if function in _FLOAT_BINARY:
            return emit(f"{_FLOAT_BINARY[function]} {type} {a}, {b}")
        if function in _FLOAT_INTRINSICS:
            return call(f"llvm.{_FLOAT_INTRINSICS[function]}.{suffix}")
        if function in _RECIPES[dtype]:
            return call(f"rnnc.{function}.{suffix}")
        if function == "neg":
            return emit(f"fneg {type} {a}")
        if function == "to_int":
            return call(f"llvm.fptosi.sat.v{lanes}i64.{suffix}", vector_type(INT, lanes))
        # One instruction on x86, which gives its second operand when either is NaN.
        a, b = (b, a) if b.startswith("splat") else (a, b)
        best = select(emit(f"fcmp {'ogt' if function == 'max' else 'olt'} {type} {a}, {b}"), a, b)
        is_number = a.startswith("splat") and not re.search("0x[7F]FF8", a)
        return best if is_number else select(emit(f"fcmp uno {type} {a}, {a}"), a, best)
    match function:
        case "max" | "min":
            return call(f"llvm.s{function}.v{lanes}i64")
        case "neg":
            return emit(f"sub {type} zeroinitializer, {a}")
        case "abs":
            return emit(f"call {type} @llvm.abs.v{lanes}i64({type} {a}, i1 false)")
        case "not":
            return emit(f"xor {type} {a}, {splat(-1 if dtype == INT else 1, dtype)}")
        case "to_int":
            return emit(f"zext {type} {a} to {vector_type(INT, lanes)}")
        case "div":  # dividing by 0, or the least integer by -1, would trap; multiplying gives both answers
            traps = emit(f"icmp ult {type} {emit(f'add {type} {b}, {splat(1, INT)}')}, {splat(2, INT)}")
            quotient = emit(f"sdiv {type} {a}, {select(traps, splat(1, INT), b)}")
            return select(traps, emit(f"mul {type} {a}, {b}"), quotient)
    return emit(f"{_INT_BINARY[function]} {type} {a}, {b}")
