"""The floating-point control word.

Denormals cost some processors a hundred cycles each, and the caller's rounding mode must not change results.
"""

from rnnc._backends.cpu.targets import Target

_MXCSR = 0x1F80  # all exceptions masked, and rounding to nearest
_MXCSR_FLUSH = 0x8000 | 0x0040  # of results, and of inputs
_FPCR_FLUSH = 1 << 24  # flush inputs and results to zero; clear bits mean round to nearest, and no traps


def definitions(target: Target) -> str:
    """`@rnnc.flush_denormals()` and `@rnnc.keep_denormals()` give the old word, for `@rnnc.restore_flags`.

    LLVM thinks that arithmetic ignores the control word. As calls that are never inlined, these at least
    stay on their side of the loads and stores that the arithmetic lies between.
    """
    if target.architecture == "x86_64":
        keep, flush = _MXCSR, _MXCSR | _MXCSR_FLUSH
        read = """%slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %narrow = load i32, ptr %slot
  %old = zext i32 %narrow to i64"""
        write = """%slot = alloca i32
  %narrow = trunc i64 %word to i32
  store i32 %narrow, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)"""
    elif target.architecture == "wasm32":  # it has no such word
        keep, flush, read, write = 0, 0, "%old = add i64 0, 0", ""
    else:
        keep, flush = 0, _FPCR_FLUSH
        read = "%old = call i64 @llvm.aarch64.get.fpcr()"
        write = "call void @llvm.aarch64.set.fpcr(i64 %word)"
    setters = (
        f"""
define internal i64 @rnnc.{action}_denormals() noinline {target.attributes} {{
  {read}
  call void @rnnc.restore_flags(i64 {word})
  ret i64 %old
}}
"""
        for action, word in (("flush", flush), ("keep", keep))
    )
    return f"""{"".join(setters)}
define internal void @rnnc.restore_flags(i64 %word) noinline {target.attributes} {{
  {write}
  ret void
}}
"""
