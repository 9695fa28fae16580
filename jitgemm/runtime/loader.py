"""Loads kernels onto a device and binds their launches."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import cachetools

from jitgemm import backends, counters, settings
from jitgemm.errors import CacheMissError
from jitgemm.jit import binaries
from jitgemm.problem.gemm import GemmProblem
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.tensors.devices import DeviceContext

if TYPE_CHECKING:
    from jitgemm.problem.moe import MoeProblem

# Unbounded, because a captured graph may use a kernel long after any eviction. Modules belong to one device.
_loaded_kernels: cachetools.Cache[tuple[Any, ...], Any] = cachetools.Cache(maxsize=math.inf)


class MemoryAccess(NamedTuple):
    """The access that a launch is allowed through one pointer argument. The emulator enforces it."""

    extent: int  # in bytes
    writes: bool = False


MemoryAccesses = Sequence[tuple[int, bool]]  # `MemoryAccess`, or plain tuples, which are faster to create at a new M


class LoadedKernels(NamedTuple):
    driver: backends.Driver
    functions: dict[str, Any]  # by kernel name
    emulator: Any  # the module, or None on a GPU


def make_kernel_key(device_context: DeviceContext, kernel: KernelSpec) -> tuple[Any, ...]:
    """Identify a loaded binary. It includes the settings that can change which binary a kernel resolves to."""
    current_settings = settings.get_settings()
    return kernel, device_context.device, current_settings.cache_dir, current_settings.hipcc, current_settings.ck_dir


def is_loaded(device_context: DeviceContext, kernel: KernelSpec) -> bool:
    return make_kernel_key(device_context, kernel) in _loaded_kernels


def load_kernel(
    device_context: DeviceContext, kernel: KernelSpec, problem: "GemmProblem | MoeProblem | None" = None
) -> Any:
    """Return the kernel's function handle on the current device. A cache miss error suggests warming `problem`."""
    key = make_kernel_key(device_context, kernel)
    if key not in _loaded_kernels:
        try:
            binary = binaries.get_or_compile_binary(kernel)
        except CacheMissError as miss:
            from jitgemm.runtime.warm_hint import format_warm_command

            command = format_warm_command(problem, kernel.target)
            raise CacheMissError(f"{miss}\nTo build it, run:\n  {command}") from None
        _load_binary(device_context, kernel, binary)
    return _loaded_kernels[key]


def load_kernel_async(device_context: DeviceContext, kernel: KernelSpec) -> Callable[[], bool] | None:
    """Load a cached kernel and return None, or start its compile and return a predicate for its success."""
    if is_loaded(device_context, kernel):
        return None
    if (binary := binaries.get_cached_binary(kernel)) is None:
        future = binaries.compile_in_background(kernel)
        if not _has_succeeded(future):
            return lambda: _has_succeeded(future)
        binary = future.result()
    _load_binary(device_context, kernel, binary)
    return None


def load_kernels(
    device_context: DeviceContext, kernels: Iterable[KernelSpec], problem: "GemmProblem | MoeProblem | None" = None
) -> LoadedKernels:
    functions = {kernel.name: load_kernel(device_context, kernel, problem) for kernel in kernels}
    emulator = import_module("jitgemm.emulator") if device_context.emulated else None
    return LoadedKernels(_get_driver(device_context), functions, emulator)


def bind_launches(
    device_context: DeviceContext,
    launches: Sequence[LaunchConfig],
    operands: struct.Struct,
    accesses: MemoryAccesses,
    problem: "GemmProblem | MoeProblem | None" = None,
    kernels: LoadedKernels | None = None,
) -> backends.Launcher:
    """With `kernels`, this reads no setting and needs no current device."""
    kernels = kernels or load_kernels(device_context, [launch.kernel for launch in launches], problem)
    driver, functions, emulator = kernels
    if len(launches) == 1:
        launch_kernel = driver.bind(functions[launches[0].kernel.name], launches[0], operands)
    else:
        launch_kernel = _chain_launchers(
            [driver.bind(functions[launch.kernel.name], launch, operands) for launch in launches]
        )
    return _restrict_memory_access(emulator, accesses, launch_kernel) if emulator else launch_kernel


def _chain_launchers(launchers: Sequence[backends.Launcher]) -> backends.Launcher:
    def launch_sequence(stream: int, values: tuple[Any, ...]) -> None:
        for launch_kernel in launchers:
            launch_kernel(stream, values)

    return launch_sequence


def _restrict_memory_access(
    emulator: Any, accesses: MemoryAccesses, launch_kernel: backends.Launcher
) -> backends.Launcher:
    def launch_emulated(stream: int, values: tuple[Any, ...]) -> None:
        if emulator.is_skipping_launches():
            return launch_kernel(stream, values)
        spans = [(pointer, *access) for pointer, access in zip(values, accesses, strict=False) if pointer and access[0]]
        with emulator.memory(
            readable=[(pointer, extent) for pointer, extent, writes in spans if not writes],
            writable=[(pointer, extent) for pointer, extent, writes in spans if writes],
        ):
            launch_kernel(stream, values)

    return launch_emulated


def _load_binary(device_context: DeviceContext, kernel: KernelSpec, binary: bytes) -> None:
    _loaded_kernels[make_kernel_key(device_context, kernel)] = _get_driver(device_context).load(binary, kernel)
    counters.increment_counters(loads=1)


def _has_succeeded(future: Any) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def _get_driver(device_context: DeviceContext) -> backends.Driver:
    if not device_context.emulated:
        return backends.get_driver(device_context.gpu_spec.target)
    from jitgemm import emulator

    return emulator.runtime(device_context.gpu_spec.target)
