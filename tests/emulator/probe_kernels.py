"""Compiles short HIP probe kernels and runs them on the emulator."""

import struct
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from jitgemm import emulator
from jitgemm.jit import binaries
from jitgemm.problem.kernel import KernelSpec, LaunchConfig

TARGETS = ("gfx942", "gfx950")
POINTERS = struct.Struct("2Q")

# A test supplies the kernel body, which can use `in`, `out`, `n`, `thread` and `block`.
_SOURCE = """
#include "portable.h"
struct Arguments { const u32* in; u32* out; i64 n; };
extern "C" __attribute__((global)) void KERNEL_NAME(Arguments arguments) {
  const auto [in, out, n] = arguments;
  const int thread = get_thread_index(), block = get_block_index();
  %s
}
"""


@cache
def compile_probe(body: str, target: str = "gfx942") -> tuple[bytes, KernelSpec]:
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory) / "probe.hip"
        source.write_text(_SOURCE % body)
        kernel = KernelSpec(target, "probe", str(source))
        return binaries.get_or_compile_binary(kernel), kernel


@cache
def _load_probe(body: str, target: str):
    return emulator.runtime(target).load(*compile_probe(body, target))


def bind_probe(body, target="gfx942", *, grid=(1, 1, 1), threads=64, n=0, shared_bytes=0):
    launch = LaunchConfig(compile_probe(body, target)[1], grid, threads, (n,), shared_bytes)
    return emulator.runtime(target).bind(_load_probe(body, target), launch, POINTERS)


def get_span(array):
    return array.ctypes.data, array.nbytes


def run_probe(body, inputs=(0,), out_words=64, target="gfx942", *, blocks=1, **launch):
    """Run `body` and return its zero-initialized output buffer."""
    inputs = np.ascontiguousarray(inputs) if isinstance(inputs, np.ndarray) else np.array(inputs, np.uint32)
    out = np.zeros(out_words, np.uint32)
    launch_kernel = bind_probe(body, target, **{"grid": (blocks, 1, 1), **launch})
    with emulator.memory(readable=[get_span(inputs)], writable=[get_span(out)]):
        launch_kernel(0, (inputs.ctypes.data, out.ctypes.data))
    return out
