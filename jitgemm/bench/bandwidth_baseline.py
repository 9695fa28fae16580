"""A kernel that only reads the weight. Its time is a lower bound for a GEMM with small M."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from jitgemm.problem.arguments import make_operand_struct
from jitgemm.problem.gemm import VECTOR_BYTES, ceil_div
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.runtime import loader
from jitgemm.tensors.devices import DeviceContext

_THREADS, _VECTORS_PER_THREAD = 1024, 4  # other values are up to 1% slower on an H100


class ReadOnlyOperands(NamedTuple):
    """The pointers of `struct Arguments` in kernel_src/read_only.cpp. Each call passes a plain tuple in this order."""

    vectors: int
    sink: int


class ReadOnlyIntegers(NamedTuple):
    """The int64 fields of `struct Arguments` in kernel_src/read_only.cpp."""

    vector_count: int
    sentinel: int  # outside the range of the 32-bit checksum, so the kernel never writes to `sink`


def bind_read_kernel(device_context: DeviceContext, byte_count: int) -> Callable[[torch.Tensor], None]:
    """Return a function that reads the first `byte_count` bytes of a contiguous tensor, rounded down to a vector."""
    integers = ReadOnlyIntegers(vector_count=byte_count // VECTOR_BYTES, sentinel=1 << 32)
    constants = (("THREADS", _THREADS), ("VECTORS_PER_THREAD", _VECTORS_PER_THREAD))
    kernel = KernelSpec(device_context.gpu_spec.target, "read_only", "read_only.cpp", constants)
    grid = (ceil_div(integers.vector_count, _THREADS * _VECTORS_PER_THREAD), 1, 1)
    launch_kernel = loader.bind_launches(
        device_context,
        [LaunchConfig(kernel, grid, _THREADS, integers)],
        make_operand_struct(ReadOnlyOperands),
        [loader.MemoryAccess(byte_count)],
    )
    get_stream = device_context.make_stream_getter()
    return lambda weight: launch_kernel(get_stream(), (weight.data_ptr(), 0))
