"""The emulator as a backend driver: loads kernels, binds launches and executes them."""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from math import prod
from pathlib import Path
from runpy import run_path
from typing import Any

from jitgemm.backends import Driver, Launcher
from jitgemm.backends.amd import driver as hip_driver
from jitgemm.backends.amd.hip_binding import list_mapped_runtimes
from jitgemm.emulator import hip_stub
from jitgemm.emulator.address_spaces import DeclaredMemory, Span
from jitgemm.emulator.dispatch import Dispatch
from jitgemm.emulator.errors import EmulatorError
from jitgemm.emulator.program import Program
from jitgemm.emulator.scheduler import execute_dispatch
from jitgemm.emulator.trace import LaunchTrace
from jitgemm.problem.argument_buffer import ArgumentBuffer, make_packers, round_floats_to_fp32
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.targets import AMD_TARGETS


class _ThreadState(threading.local):
    declared_memory: DeclaredMemory | None = None
    is_skipping = False
    traces: list[LaunchTrace] | None = None


_thread_state = _ThreadState()
_stub_lock = threading.Lock()
os.register_at_fork(before=_stub_lock.acquire, after_in_parent=_stub_lock.release, after_in_child=_stub_lock.release)


def runtime(target: str) -> Driver:
    """Return a driver for an emulated `target`. It uses hip-python unless a real HIP runtime may need that."""
    if target not in AMD_TARGETS:
        raise ValueError(f"cannot emulate {target!r}; use one of {', '.join(AMD_TARGETS)}")
    with _stub_lock:
        library = _load_hip_stub()
    return HipStubDriver(target, library) if library else DirectDriver(target)


@contextmanager
def memory(readable: Iterable[Span] = (), writable: Iterable[Span] = ()) -> Iterator[None]:
    """Declare the (address, size in bytes) ranges that this thread's launches may access inside the block."""
    previous, _thread_state.declared_memory = (
        _thread_state.declared_memory,
        DeclaredMemory(tuple(readable), tuple(writable)),
    )
    try:
        yield
    finally:
        _thread_state.declared_memory = previous


@contextmanager
def skip_launches() -> Iterator[None]:
    """Queue this thread's launches without executing them, to measure host overhead."""
    previous, _thread_state.is_skipping = _thread_state.is_skipping, True
    try:
        yield
    finally:
        _thread_state.is_skipping = previous


@contextmanager
def record_traces() -> Iterator[list[LaunchTrace]]:
    """Yield a list that receives the executed trace of each launch that this thread makes inside the block."""
    traces: list[LaunchTrace] = []
    previous, _thread_state.traces = _thread_state.traces, traces
    try:
        yield traces
    finally:
        _thread_state.traces = previous


def is_skipping_launches() -> bool:
    return _thread_state.is_skipping


class HipStubDriver:
    """Launches through jitgemm's AMD driver and the real hip-python, bound to the HIP runtime stub."""

    def __init__(self, target: str, library: ctypes.CDLL) -> None:
        self._target, self._library = target, library

    def load(self, binary: bytes, kernel: KernelSpec) -> Any:
        function = hip_driver.load(binary, kernel)
        stub_function = hip_stub.Function.from_address(int(function))
        return function, Program(
            ctypes.string_at(stub_function.image, len(binary)), stub_function.name.decode(), self._target
        )

    def bind(self, function: Any, launch: LaunchConfig, operands: struct.Struct) -> Launcher:
        handle, program = function
        _check_arguments(program, launch, operands)
        enqueue = hip_driver.bind(handle, launch, operands)

        def launch_kernel(stream: int, values: tuple[Any, ...]) -> None:
            enqueue(stream, values)
            if not _thread_state.is_skipping:
                queued = self._library.get_queued_launch().contents
                if queued.function != int(handle):
                    raise EmulatorError(f"the launch of {program.name} did not reach the HIP runtime stub")
                _execute_launch(
                    program, tuple(queued.grid), tuple(queued.block), queued.shared_bytes, queued.kernel_params
                )

        return launch_kernel


class DirectDriver:
    """Launches on the emulator without HIP."""

    def __init__(self, target: str) -> None:
        self._target = target

    def load(self, binary: bytes, kernel: KernelSpec) -> Any:
        return Program(binary, kernel.name, self._target)

    def bind(self, function: Any, launch: LaunchConfig, operands: struct.Struct) -> Launcher:
        _check_arguments(function, launch, operands)
        pack_constants, pack_arguments = make_packers(operands, len(launch.integers))
        constants = pack_constants(*launch.integers)

        def launch_kernel(stream: int, values: tuple[Any, ...]) -> None:
            arguments = ArgumentBuffer()
            pack_arguments(arguments.memory, 0, *round_floats_to_fp32(values), constants)
            if not _thread_state.is_skipping:
                _execute_launch(
                    function, launch.grid, (launch.threads, 1, 1), launch.shared_bytes, arguments.kernel_params
                )

        return launch_kernel


@cache
def _load_hip_stub() -> ctypes.CDLL | None:
    """Load the stub, or return None. hip-python binds one runtime per process, and a real one has priority."""
    if _is_rocm_torch() or list_mapped_runtimes():
        return None
    compiler = hip_stub.find_c_compiler()
    return hip_stub.load_library(compiler) if compiler else None


def _is_rocm_torch() -> bool:
    if torch := sys.modules.get("torch"):
        return bool(torch.version.hip)
    torch_spec = find_spec("torch")  # torch may be imported later
    return bool(
        torch_spec and torch_spec.origin and run_path(str(Path(torch_spec.origin).with_name("version.py")))["hip"]
    )


def _check_arguments(program: Program, launch: LaunchConfig, operands: struct.Struct) -> None:
    expected_sizes = program.explicit_argument_sizes
    actual_size = (operands.size + 7) // 8 * 8 + 8 * len(launch.integers)
    if len(expected_sizes) != 1 or expected_sizes[0] > actual_size:
        raise EmulatorError(
            f"{program.name} takes arguments of {expected_sizes} bytes; the launch passes {actual_size}"
        )


def _execute_launch(
    program: Program, grid: tuple[int, ...], block: tuple[int, ...], shared_bytes: int, params: Any
) -> None:
    if _thread_state.declared_memory is None:
        raise EmulatorError(
            f"{program.name} was launched outside `jitgemm.emulator.memory`, which declares its tensors"
        )
    explicit_arguments = [argument for argument in program.code.arguments if not argument.hidden]
    values = tuple(ctypes.string_at(params[index], argument.size) for index, argument in enumerate(explicit_arguments))
    dispatch, trace = Dispatch(grid, block, shared_bytes, values), None
    if _thread_state.traces is not None:
        trace = LaunchTrace(program, prod(grid) * dispatch.waves_per_workgroup)
        _thread_state.traces.append(trace)
    execute_dispatch(program, dispatch, _thread_state.declared_memory, trace)
