"""The processors that code can be generated for."""

import ctypes
import os
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from llvmlite import binding

from rnnc._backends.cpu.machine import Machine
from rnnc._errors import UnsupportedError


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str  # tunes the scheduling
    features: str  # "+avx2,+fma,-sse4a": every feature that generated code may test for is spelled out
    machine: Machine

    @property
    def architecture(self) -> str:
        """One of "x86_64", "aarch64" and "wasm32"."""
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def attributes(self) -> str:
        """The attributes that every generated function must carry.

        "no-builtins" stops LLVM from turning loops into calls of memset and memcpy. Without the vector
        widths, it splits 512-bit vectors in two on Intel processors.
        """
        common = 'nounwind "no-builtins"'
        if self.architecture != "x86_64":
            return common
        bits = 32 * self.machine.lanes
        return f'{common} "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'

    @property
    def fuses_multiply_add(self) -> bool:
        return self.architecture == "aarch64" or self.has("fma")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


_BASELINE = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+cx16"
_AVX2 = f"{_BASELINE},+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+movbe"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

# Widest first.
_TARGETS = (
    Target(
        "avx512-vnni",
        _X86,
        "x86-64-v4",
        f"{_AVX512},+avx512vnni",
        Machine(lanes=16, registers=32, l2=1 << 20, dot_depth=4, dot_offset=128),
    ),
    Target("avx512", _X86, "x86-64-v4", _AVX512, Machine(lanes=16, registers=32, l2=1 << 20)),
    Target(
        "avx2-vnni",
        _X86,
        "x86-64-v3",
        f"{_AVX2},+avxvnni",
        Machine(lanes=8, registers=16, dot_depth=4, dot_offset=128),
    ),
    Target("avx2", _X86, "x86-64-v3", _AVX2, Machine(lanes=8, registers=16)),
    Target(
        "baseline",
        _X86,
        "x86-64-v2",
        _BASELINE,
        Machine(lanes=4, registers=16, l2=256 << 10, loads_halves=False),
    ),
    Target("neon-dot", _ARM, "generic", "+neon,+dotprod", Machine(lanes=4, registers=32, dot_depth=4)),
    Target("neon", _ARM, "generic", "+neon", Machine(lanes=4, registers=32)),
    Target("wasm32", "wasm32-unknown-unknown", "generic", "+simd128", Machine(4, 16, loads_halves=False)),
)


def named(name: str) -> Target:
    """A generic processor. It has the host's operating system if it has its architecture, or else Linux."""
    for target in _TARGETS:
        if target.name == name:
            if target.architecture == _host_architecture():
                return replace(target, triple=binding.get_process_triple())
            return target
    known = ", ".join(target.name for target in _TARGETS)
    raise UnsupportedError(f"There is no CPU target called {name!r}. Choose one of {known}.")


@cache
def host() -> Target:
    """This processor, or the narrower one that the environment variable RNNC_TARGET names."""
    runnable = runnable_names()
    if not runnable:
        raise UnsupportedError(
            f"rnnc generates no code for this processor ({binding.get_process_triple()}, "
            f"{binding.get_host_cpu_name()}). Run it on x86-64 with SSE4.2, or on AArch64."
        )
    name = os.environ.get("RNNC_TARGET") or runnable[0]
    if name not in runnable:
        raise UnsupportedError(
            f"RNNC_TARGET is {name!r}, which is not a target that this processor can run. "
            f"Unset it, or choose one of {', '.join(runnable)}."
        )
    target = named(name)
    sizes = _cache_sizes()
    machine = replace(target.machine, l1=sizes.get(1, target.machine.l1), l2=sizes.get(2, target.machine.l2))
    if name != runnable[0]:
        return replace(target, machine=machine)
    features = _host_features() or target.features
    return replace(target, cpu=binding.get_host_cpu_name(), features=features, machine=machine)


def runnable_names() -> list[str]:
    """The named targets whose code runs here, widest first."""
    if _host_architecture() == "aarch64":
        return ["neon-dot"] * ("+dotprod" in _host_features().split(",")) + ["neon"]
    present = set(_host_features().split(","))
    return [target.name for target in _TARGETS if present.issuperset(target.features.split(","))]


def _host_architecture() -> str:
    architecture = binding.get_process_triple().split("-")[0]
    return "aarch64" if architecture == "arm64" else architecture


def _host_features() -> str:
    try:
        return binding.get_host_cpu_features().flatten()
    except RuntimeError:  # not every system tells
        return ""


def _cache_sizes() -> dict[int, int]:
    """Bytes of data cache by level, for the levels that the operating system reports."""
    sizes = _darwin_cache_sizes() if sys.platform == "darwin" else _linux_cache_sizes()
    return {level: size for level, size in sizes.items() if size > 0}


def _linux_cache_sizes() -> dict[int, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return sizes


def _darwin_cache_sizes() -> dict[int, int]:
    def query(name: bytes) -> int:
        value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
        return value.value

    return {1: query(b"hw.l1dcachesize"), 2: query(b"hw.l2cachesize")}
