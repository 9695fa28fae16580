"""Loads and launches code objects through hip-python."""

import ctypes
import struct
from collections import deque
from functools import cache, lru_cache
from typing import Any

from jitgemm.backends import Launcher
from jitgemm.backends.amd.hip_binding import get_binding
from jitgemm.errors import DeviceError
from jitgemm.problem.argument_buffer import (
    MAX_IDLE_BUFFERS,
    ArgumentBuffer,
    ThreadBuffer,
    make_packers,
    round_floats_to_fp32,
)
from jitgemm.problem.kernel import KernelSpec, LaunchConfig

# Modules are never unloaded, because a captured graph may outlive any cache. The binary is kept because HIP may
# read a module's image long after loading it.
_modules: list[tuple[Any, bytes]] = []


def load(binary: bytes, kernel: KernelSpec) -> Any:
    api = get_binding().api
    status, module = api.hipModuleLoadData(binary)
    if status:
        raise _make_device_error(status, f"load {kernel.name}, built for {kernel.target}")
    _modules.append((module, binary))
    status, function = api.hipModuleGetFunction(module, kernel.name.encode())
    if status:
        raise _make_device_error(status, f"find {kernel.name} in its code object")
    return function


def bind(function: Any, launch: LaunchConfig, operands: struct.Struct) -> Launcher:
    thread_state, hip_launch, no_extra = _get_launch_context()
    pack_constants, pack_arguments = make_packers(operands, len(launch.integers))
    constants = pack_constants(*launch.integers)
    (x, y, z), threads, shared_bytes = launch.grid, launch.threads, launch.shared_bytes
    name = launch.kernel.name

    def launch_kernel(stream: int, values: tuple[Any, ...]) -> None:
        memory, kernel_params, _ = thread_state.buffer
        try:
            pack_arguments(memory, 0, *values, constants)
        except OverflowError:
            pack_arguments(memory, 0, *round_floats_to_fp32(values), constants)
        (status,) = hip_launch(
            function, x, y, z, threads, 1, 1, shared_bytes, _wrap_stream(stream), kernel_params, no_extra
        )
        if status:
            raise _make_device_error(status, f"launch {name} on a grid of {(x, y, z)} × {threads} threads")

    return launch_kernel


def _make_buffer() -> tuple[memoryview, Any, ArgumentBuffer]:
    buffer = ArgumentBuffer()
    return buffer.memory, get_binding().kernel_params(ctypes.addressof(buffer.kernel_params)), buffer


@cache
def _get_launch_context() -> tuple[ThreadBuffer, Any, Any]:
    hip = get_binding()
    return ThreadBuffer(deque(maxlen=MAX_IDLE_BUFFERS), _make_buffer), hip.api.hipModuleLaunchKernel, hip.no_extra


@lru_cache(maxsize=1024)
def _wrap_stream(handle: int) -> Any:
    """Cached, because hip-python's wrapping of a raw handle is slow."""
    return get_binding().api.ihipStream_t.fromObj(handle)


def _make_device_error(status: Any, action: str) -> DeviceError:
    get_binding().api.hipGetLastError()  # clears the error, which torch would otherwise report again
    return DeviceError(f"HIP could not {action}: {status.name}. `jitgemm doctor` checks the GPU and its runtime")
