import ctypes
import math
import re
from functools import cache

import emulation
import numpy as np
import pytest
from native_code import INTEGER, POINTER, load, map_kernel

from rnnc._backends.cpu import targets
from rnnc._backends.cpu.codegen import llvm

SMALLEST_NORMAL = 2.0**-126

# Each function in float64, and the units in the last place that docs/native.md promises.
REFERENCES = {
    "atan": (np.arctan, 2.5),
    "cos": (np.cos, 1),
    "erf": (np.vectorize(math.erf), 7.5),
    "erfc": (np.vectorize(math.erfc), 1),
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2),
    "log": (np.log, 1),
    "log1p": (np.log1p, 1.5),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 6),
    "sin": (np.sin, 1),
    "tanh": (np.tanh, 6),
}
FUNCTIONS = sorted(REFERENCES)

DRIVER = """
#include <stdio.h>
void %(prototypes)s;
static float x[%(count)d], y[%(count)d];
int main(void) {
    void (*maps[])(float *, float *, long) = {%(names)s};
    if (fread(x, sizeof x, 1, stdin) != 1) return 1;
    for (unsigned i = 0; i < sizeof maps / sizeof *maps; i++) {
        maps[i](x, y, %(count)d);
        fwrite(y, sizeof y, 1, stdout);
    }
    return 0;
}
"""


@cache
def arguments():
    """Floats of every exponent, dense sweeps where the functions bend, and the neighbours of each edge."""
    edges = [1, 0.5**0.5, 3.875, 8.5, 20, 87.33655, 88.37626, 88.72284, 103.97208, 2**24, SMALLEST_NORMAL]
    edges += [*(np.arange(1, 100) * np.pi / 2), *(np.arange(63600, 63700) * np.pi / 2)]
    near = (np.float32(edges).view(np.int32)[:, None] + np.arange(-8, 9, dtype=np.int32)).view(np.float32)
    positive = [
        np.float32([0, 1e-45, np.inf, np.nan, np.finfo(np.float32).max, 30]),
        np.arange(0, 0x7F800000, 40009, dtype=np.int32).view(np.float32),
        near.ravel(),
        *(np.linspace(0, end, 40001, dtype=np.float32) for end in (2, 10, 110, 1e5)),
    ]
    x = np.concatenate(positive + [-part for part in positive])
    return np.resize(x, len(x) + -len(x) % (64 * 3 * 5))  # a multiple of every number of lanes below


@cache
def expected(function):
    with np.errstate(all="ignore"):
        return REFERENCES[function][0](arguments().astype(np.float64))


def all_kernels(lanes, target):
    return "".join(map_kernel(function, lanes, target) for function in FUNCTIONS)


@cache
def run_here(lanes, target):
    library, x = load(all_kernels(lanes, target), target), arguments()
    results = {function: np.empty_like(x) for function in FUNCTIONS}
    for function, y in results.items():
        kernel = ctypes.CFUNCTYPE(None, POINTER, POINTER, INTEGER)(library.address(f"map_{function}"))
        kernel(x.ctypes.data, y.ctypes.data, len(x))
    return results


def run_emulated(lanes, folder):
    target, x = targets.named("neon"), arguments()
    driver = DRIVER % {
        "prototypes": ", ".join(f"map_{function}(float *, float *, long)" for function in FUNCTIONS),
        "names": ", ".join(f"map_{function}" for function in FUNCTIONS),
        "count": len(x),
    }
    program = emulation.link(llvm.compile_object(all_kernels(lanes, target), target), driver, folder)
    output = np.frombuffer(emulation.run(program, stdin=x.tobytes()), np.float32)
    return dict(zip(FUNCTIONS, output.reshape(len(FUNCTIONS), -1)))


@pytest.fixture(scope="module", params=["host", "narrowest", "16 lanes", "neon"])
def results(request, tmp_path_factory):
    if request.param == "neon":
        return run_emulated(4, tmp_path_factory.mktemp("neon"))
    target = targets.named(targets.runnable_names()[-1]) if request.param == "narrowest" else targets.host()
    return run_here(16 if request.param == "16 lanes" else target.machine.lanes, target)


def same_bits(a, b):
    return np.all((a.view(np.int32) == b.view(np.int32)) | (np.isnan(a) & np.isnan(b)))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_relative_error_is_a_few_units_in_the_last_place(function, results):
    exact = expected(function)
    finite = np.abs(exact) < np.finfo(np.float32).max
    exact, x, y = exact[finite], arguments()[finite], results[function][finite]
    error = np.abs(y - exact) / np.spacing(np.abs(exact).astype(np.float32))
    error[(np.abs(exact) < SMALLEST_NORMAL) & (np.abs(y) <= SMALLEST_NORMAL)] = 0  # calls flush these
    assert error.max() <= REFERENCES[function][1], f"at {x[error.argmax()]}"


@pytest.mark.parametrize("function", FUNCTIONS)
def test_nans_infinities_and_signed_zeros_are_exact(function, results):
    with np.errstate(over="ignore"):
        rounded = expected(function).astype(np.float32)
    x = arguments()
    special = ~np.isfinite(x) | (x == 0) | ~np.isfinite(rounded) | (expected(function) == 0)
    assert same_bits(results[function][special], rounded[special])


@pytest.mark.parametrize(
    ("function", "low", "low_from", "high_from"),
    [("tanh", -1, -8.6, 8.6), ("erf", -1, -3.9, 3.9), ("sigmoid", 0, -88.5, 17.5)],
)
def test_squashing_functions_keep_their_range_and_saturate(function, low, low_from, high_from, results):
    x, y = arguments(), results[function]
    assert (np.nanmin(y), np.nanmax(y)) == (low, 1)
    assert np.all(y[x <= low_from] == low)
    assert np.all(y[x >= high_from] == 1)


@pytest.mark.parametrize("lanes", [1, 2, 3, 5, 12, 32])
def test_results_do_not_depend_on_the_lanes(lanes):
    for target in (targets.host(), targets.named(targets.runnable_names()[-1])):
        usual, other = run_here(target.machine.lanes, target), run_here(lanes, target)
        assert [name for name in FUNCTIONS if not same_bits(usual[name], other[name])] == []


def test_neon_results_do_not_depend_on_the_lanes(tmp_path):
    one, odd = run_emulated(1, tmp_path), run_emulated(5, tmp_path)
    assert [name for name in FUNCTIONS if not same_bits(one[name], odd[name])] == []


@pytest.mark.parametrize("name", ["avx512", "avx2", "baseline", "neon-dot", "neon"])
@pytest.mark.parametrize("lanes", [1, 3, 16])
def test_nothing_is_called(name, lanes):
    target = targets.named(name)
    assert not re.findall(r"^\s+(?:callq?|bl)\s.*", llvm.assembly(all_kernels(lanes, target), target), re.M)
