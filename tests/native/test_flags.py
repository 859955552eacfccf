import ctypes

import emulation
import numpy as np
import pytest
from native_code import POINTER, load

from rnnc._backends.cpu import targets
from rnnc._backends.cpu.codegen import flags, llvm

# A denormal result, a denormal operand, and a product whose nearest float lies above it.
LEFT = np.float32([1e-30, 1e-40, 0.1, 0])
RIGHT = np.float32([1e-10, 1e30, 3, 0])
FLUSHED = [0, 0, np.float32(0.1) * np.float32(3), 0]

DRIVER = """
#include <stdio.h>
void multiply_twice(float *);
int main(void) {
    float data[4][4];
    if (fread(data, sizeof data, 1, stdin) != 1) return 1;
    multiply_twice(data[0]);
    return fwrite(data, sizeof data, 1, stdout) != 1;
}
"""


def multiply_twice(target):
    """Rows 2 and 3 become row 0 times row 1: flushed, then back in a caller's mode of rounding to zero."""
    towards_zero = 0x7F80 if target.architecture == "x86_64" else 3 << 22
    return f"""{flags.definitions(target)}
define internal void @multiply(ptr %data, i64 %row) alwaysinline {{
  %right.at = getelementptr <4 x float>, ptr %data, i64 1
  %product.at = getelementptr <4 x float>, ptr %data, i64 %row
  %left = load <4 x float>, ptr %data, align 4
  %right = load <4 x float>, ptr %right.at, align 4
  %product = fmul <4 x float> %left, %right
  store <4 x float> %product, ptr %product.at, align 4
  ret void
}}
define void @multiply_twice(ptr %data) {target.attributes} {{
  %original = call i64 @rnnc.flush_denormals()
  call void @rnnc.restore_flags(i64 {towards_zero})
  %callers = call i64 @rnnc.flush_denormals()
  call void @multiply(ptr %data, i64 2)
  call void @rnnc.restore_flags(i64 %callers)
  call void @multiply(ptr %data, i64 3)
  call void @rnnc.restore_flags(i64 %original)
  ret void
}}
"""


@pytest.mark.parametrize("emulated", [False, True])
def test_flushing_overrides_the_callers_mode_and_restoring_brings_it_back(emulated, tmp_path):
    data = np.stack([LEFT, RIGHT, LEFT, LEFT])
    if emulated:
        target = targets.named("neon")
        program = emulation.link(llvm.compile_object(multiply_twice(target), target), DRIVER, tmp_path)
        data = np.frombuffer(emulation.run(program, stdin=data.tobytes()), np.float32).reshape(4, 4)
    else:
        library = load(multiply_twice(targets.host()))
        ctypes.CFUNCTYPE(None, POINTER)(library.address("multiply_twice"))(data.ctypes.data)
    assert data[2].tolist() == FLUSHED
    assert np.all(data[3, :2] > 0)
    assert data[3, 2] == np.nextafter(FLUSHED[2], np.float32(0))
    assert np.all((LEFT * RIGHT)[:2] > 0)
