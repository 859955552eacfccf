"""LLVM text for conversions between floats and narrow types, and for integer dot products."""

from collections.abc import Callable

from rnnc._backends.cpu.codegen.instructions import vector_type
from rnnc._backends.cpu.targets import Target
from rnnc._ir.types import FLOAT
from rnnc._schedule.narrow import Element, Narrow

_PAIRWISE = {
    4: ("sse2", "sse2.pmadd.wd"),
    8: ("avx2", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddw.d.512"),
}


def convert(emit: Callable[[str], str], value: str, source: Element, result: Element, lanes: int) -> str:
    before, after, words = (vector_type(dtype, lanes) for dtype in (source, result, Narrow.INT32))
    if result == FLOAT:
        return emit(f"{'fpext' if source == Narrow.HALF else 'sitofp'} {before} {value} to {after}")
    # A NaN becomes any integer at all. Its row's scale is NaN too, so the result still is.
    whole = emit(f"freeze {words} {emit(f'fptosi {before} {value} to {words}')}")
    return emit(f"trunc {words} {whole} to {after}")


def dot(emit: Callable[[str], str], target: Target, codes: str, weights: str, total: str, lanes: int) -> str:
    """Adds to each lane of `total` the product of one word of `codes` with that lane's few `weights`."""
    group, words = target.machine.dot_depth, vector_type(Narrow.INT32, lanes)
    code_type = Narrow.INT8 if group == 4 else Narrow.INT16
    spread, narrow = vector_type(code_type, lanes * group), vector_type(Narrow.INT8, lanes * group)

    def shuffle(vector: str, type: str, chosen: str, count: int) -> str:
        return emit(f"shufflevector {type} {vector}, {type} poison, <{count} x i32> {chosen}")

    word = emit(f"bitcast {vector_type(code_type, group)} {codes} to <1 x i32>")
    codes = emit(f"bitcast {words} {shuffle(word, '<1 x i32>', 'zeroinitializer', lanes)} to {spread}")
    if group == 4:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"  # AVX-VNNI goes by the same name
        if target.architecture == "aarch64":
            name = f"llvm.aarch64.neon.sdot.v{lanes}i32.v{4 * lanes}i8"
        return emit(f"call {words} @{name}({words} {total}, {narrow} {codes}, {narrow} {weights})")
    weights = emit(f"sext {narrow} {weights} to {spread}")
    feature, name = _PAIRWISE[lanes]
    if target.has(feature):
        sums = emit(f"call {words} @llvm.x86.{name}({spread} {codes}, {spread} {weights})")
    else:
        wide = vector_type(Narrow.INT32, 2 * lanes)
        a, b = (emit(f"sext {spread} {operand} to {wide}") for operand in (codes, weights))
        products = emit(f"mul {wide} {a}, {b}")
        masks = (", ".join(f"i32 {lane}" for lane in range(first, 2 * lanes, 2)) for first in (0, 1))
        even, odd = (shuffle(products, wide, f"<{mask}>", lanes) for mask in masks)
        sums = emit(f"add {words} {even}, {odd}")
    return emit(f"add {words} {total}, {sums}")
