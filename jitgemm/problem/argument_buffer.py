"""The host buffer for a kernel's single struct argument."""

import ctypes
import struct
import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

from jitgemm.problem.gemm import round_up

TENSOR_MAP_BYTES = 128  # also the alignment of `struct TensorMap`
MAX_IDLE_BUFFERS = 64
MAX_ARGUMENT_BYTES = 4096  # the limit of CUDA and HIP


class ArgumentBuffer:
    """The driver reads it during a launch, which releases the GIL. So each thread has one, and each launch fills it."""

    def __init__(self) -> None:
        storage = (ctypes.c_char * (MAX_ARGUMENT_BYTES + TENSOR_MAP_BYTES))()
        self.address = round_up(ctypes.addressof(storage), TENSOR_MAP_BYTES)
        self.memory = memoryview(storage).cast("B")[self.address - ctypes.addressof(storage) :]
        self.kernel_params = (ctypes.c_void_p * 1)(self.address)


class _BufferLease:
    """Takes a driver's buffer from `idle_buffers` or creates one, and returns it there when its thread exits."""

    __slots__ = ("buffer", "idle_buffers")

    def __init__(self, idle_buffers: deque[Any], make_buffer: Callable[[], Any]) -> None:
        try:
            self.buffer = idle_buffers.pop()
        except IndexError:
            self.buffer = make_buffer()
        self.idle_buffers = idle_buffers

    def __del__(self) -> None:
        if hasattr(self, "idle_buffers"):  # false if `make_buffer` raised
            self.idle_buffers.append(self.buffer)


class ThreadBuffer(threading.local):
    """`buffer` belongs to the current thread. A new thread reuses that of an exited thread, if there is one."""

    def __init__(self, idle_buffers: deque[Any], make_buffer: Callable[[], Any]) -> None:
        self._lease = _BufferLease(idle_buffers, make_buffer)
        self.buffer = self._lease.buffer


@cache
def make_packers(
    operands: struct.Struct, integer_count: int, tensor_map_count: int = 0
) -> tuple[Callable[..., bytes], Callable[..., None]]:
    """Return `pack_constants(*integers)` and `pack_arguments(memory, 0, *pointers_and_floats, constants)`.

    The constants are the bytes after the operands: the int64 fields, then zeroed tensor maps.
    """
    integers_end = operands.size + 8 * integer_count
    size = round_up(integers_end, TENSOR_MAP_BYTES) + TENSOR_MAP_BYTES * tensor_map_count
    constants = struct.Struct(f"{integer_count}q{size - integers_end}x")
    return constants.pack, struct.Struct(f"{operands.format}{constants.size}s").pack_into


def round_floats_to_fp32(values: tuple[Any, ...]) -> list[Any]:
    """Round each float as a C cast does. From Python 3.15, `struct` raises OverflowError where that gives infinity."""
    return [ctypes.c_float(value).value if isinstance(value, float) else value for value in values]
