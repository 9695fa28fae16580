"""Loading and launching kernels through the CUDA driver API."""

import ctypes
import struct
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from jitgemm.backends import Launcher
from jitgemm.backends.hopper.tiles import MAX_SHARED_BYTES
from jitgemm.errors import DeviceError
from jitgemm.problem.argument_buffer import (
    MAX_IDLE_BUFFERS,
    TENSOR_MAP_BYTES,
    ArgumentBuffer,
    ThreadBuffer,
    make_packers,
    round_floats_to_fp32,
)
from jitgemm.problem.kernel import KernelSpec, LaunchConfig, TensorMap

try:
    from cuda.bindings import driver
except ImportError as error:
    _install_command = f"pip install 'cuda-bindings=={str(torch.version.cuda).partition('.')[0]}.*'"
    raise DeviceError(f"cuda-bindings cannot be imported ({error}); run `{_install_command}`") from error

_ELEMENT_TYPES = {
    1: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8.value,
    2: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16.value,
}
_SWIZZLES = {
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B.value,
    128: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B.value,
}
_L2_PROMOTION = driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B.value
_NO_INTERLEAVE = driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value
_ZERO_FILL = driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value

# The driver only reads these, so they are passed as bytes, which are immutable and faster to build than ctypes objects.
# `CUlaunchConfig`: the grid, the block, the shared memory size, the stream, and the attributes' address and count.
_LAUNCH_CONFIG = struct.Struct("7I2NI0N")
_MAX_RANK = 5
_pack_sizes = [struct.Struct(f"{count}Q").pack for count in range(_MAX_RANK + 1)]
_pack_box = [struct.Struct(f"{count}I").pack for count in range(_MAX_RANK + 1)]
_UNIT_ELEMENT_STRIDES = _pack_box[_MAX_RANK](*[1] * _MAX_RANK)

_attribute_owners: list[Any] = []


def load(binary: bytes, kernel: KernelSpec) -> Any:
    _ensure_context()
    # Module loads are not recorded in a graph, so they are safe during stream capture.
    relaxed_mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous_mode = _check_result(driver.cuThreadExchangeStreamCaptureMode(relaxed_mode), "setting the capture mode")
    try:
        module = _check_result(driver.cuModuleLoadData(binary), f"loading {kernel.name}")
        return _check_result(driver.cuModuleGetFunction(module, kernel.name.encode()), f"looking up {kernel.name}")
    finally:
        driver.cuThreadExchangeStreamCaptureMode(previous_mode)


def bind(function: Any, launch: LaunchConfig, operands: struct.Struct) -> Launcher:
    kernel, grid, threads, integers, shared_bytes, cluster, tensor_maps = launch
    binding = _prepare_function(function, shared_bytes > 0, cluster, operands, len(integers), len(tensor_maps))
    constants, launch_state = binding.pack_constants(*integers), binding.launch_state
    # Threads replace each of these tuples in one assignment.
    # The constants, the values that their maps point to, and each map's operand and slot; at first, the maps to encode.
    encoded: tuple[bytes, tuple[Any, ...], Any] = constants, (), tensor_maps
    config = -1, b""  # the stream and its CUlaunchConfig

    def launch_kernel(stream: int, values: tuple[Any, ...]) -> None:
        nonlocal encoded, config
        thread_state, function_pointer, cu_launch_kernel, replace_address, pack_arguments, span, attributes = (
            launch_state
        )
        memory, kernel_params, map_pointers, operand_pointers = thread_state.buffer
        constants, encoded_values, used_maps = encoded
        try:
            pack_arguments(memory, 0, *values, constants)
        except OverflowError:
            pack_arguments(memory, 0, *round_floats_to_fp32(values), constants)
        if is_modified := not encoded_values:
            first_slot = span.stop // TENSOR_MAP_BYTES - len(used_maps)
            used_maps = _encode_tensor_maps(used_maps, first_slot, map_pointers, operand_pointers)
        else:
            for operand, slot in used_maps:
                if values[operand] != encoded_values[operand]:
                    is_modified = True
                    if status := replace_address(map_pointers[slot], operand_pointers[operand]):
                        _check_result((status,), f"updating a tensor map of {kernel.name}")
        if is_modified:
            encoded = memory[span].tobytes(), values, used_maps
        config_stream, config_bytes = config
        if stream != config_stream:
            config_bytes = _LAUNCH_CONFIG.pack(*grid, threads, 1, 1, shared_bytes, stream, *attributes)
            config = stream, config_bytes
        if status := cu_launch_kernel(config_bytes, function_pointer, kernel_params, None):
            _check_result((status,), f"launching {kernel.name}")

    return launch_kernel


class _PointerTable(dict[int, Any]):
    """Creates each ctypes argument at its first use, so that a launch converts none and a new thread few."""

    def __init__(self, make_pointer: Any) -> None:
        self._make_pointer = make_pointer

    def __missing__(self, index: int) -> Any:
        return self.setdefault(index, self._make_pointer(index))


def _make_buffer() -> tuple[memoryview, Any, _PointerTable, _PointerTable]:
    buffer = ArgumentBuffer()
    return (
        buffer.memory,
        ctypes.byref(buffer.kernel_params),
        _PointerTable(lambda slot: ctypes.c_void_p.from_param(buffer.address + TENSOR_MAP_BYTES * slot)),
        _PointerTable(lambda operand: ctypes.c_void_p.from_buffer(buffer.memory, 8 * operand)),  # aliases the operand
    )


class _ThreadState(ThreadBuffer):
    """Initialized at a thread's first launch, when the kernel's device is current."""

    def __init__(self, idle_buffers: deque[Any]) -> None:
        _ensure_context()
        super().__init__(idle_buffers, _make_buffer)


@cache
def _get_thread_state() -> _ThreadState:
    return _ThreadState(deque(maxlen=MAX_IDLE_BUFFERS))


class _FunctionBinding(NamedTuple):
    """What all launches of a kernel share, so that binding one at a new M takes a single lookup."""

    pack_constants: Callable[..., bytes]
    launch_state: tuple[Any, ...]  # unpacked at each launch, which is faster for a plain tuple


@cache
def _prepare_function(
    function: Any,
    uses_dynamic_shared_memory: bool,
    cluster: tuple[int, int, int],
    operands: struct.Struct,
    integer_count: int,
    tensor_map_count: int,
) -> _FunctionBinding:
    _ensure_context()
    if uses_dynamic_shared_memory:
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check_result(
            driver.cuFuncSetAttribute(function, attribute, MAX_SHARED_BYTES), "raising the shared memory limit"
        )
    pack_constants, pack_arguments = make_packers(operands, integer_count, tensor_map_count)
    launch_state = (
        _get_thread_state(),
        ctypes.c_void_p.from_param(int(function)),
        _load_driver_library(ctypes.CDLL).cuLaunchKernelEx,  # may block, so it releases the GIL
        _load_driver_library(ctypes.PyDLL).cuTensorMapReplaceAddress,
        pack_arguments,
        slice(operands.size, operands.size + len(pack_constants(*[0] * integer_count))),  # the constants in the buffer
        _make_launch_attributes(cluster),
    )
    return _FunctionBinding(pack_constants, launch_state)


@cache
def _make_launch_attributes(cluster: tuple[int, int, int]) -> tuple[int, int]:
    """Return the address and length of a `CUlaunchAttribute` array, which is never freed."""
    # Programmatic dependent launch: each kernel waits for the prior grid before its first dependent access.
    dependent_launch = driver.CUlaunchAttribute()
    dependent_launch.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    dependent_launch.value.programmaticStreamSerializationAllowed = 1
    attributes = [dependent_launch]
    if cluster != (1, 1, 1):
        dimensions = driver.CUlaunchAttribute()
        dimensions.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dimensions.value.clusterDim.x, dimensions.value.clusterDim.y, dimensions.value.clusterDim.z = cluster
        attributes.append(dimensions)
    config = driver.CUlaunchConfig()
    config.attrs = attributes
    _attribute_owners.append(config)
    return _LAUNCH_CONFIG.unpack(ctypes.string_at(config.getPtr(), _LAUNCH_CONFIG.size))[-2], len(attributes)


def _encode_tensor_maps(
    tensor_maps: tuple[TensorMap, ...], first_slot: int, map_pointers: Any, operand_pointers: Any
) -> list[tuple[int, int]]:
    """Encode the maps in the thread's buffer, whose operands are packed. Return each used map's operand and slot."""
    encode_map, used_maps = _load_driver_library(ctypes.PyDLL).cuTensorMapEncodeTiled, []
    for slot, (operand, element_bytes, shape, strides, box, swizzle_bytes) in enumerate(tensor_maps, first_slot):
        if not (rank := len(shape)):  # UNUSED_MAP
            continue
        status = encode_map(
            map_pointers[slot],
            _ELEMENT_TYPES[element_bytes],
            rank,
            operand_pointers[operand],
            _pack_sizes[rank](*shape),
            _pack_sizes[rank - 1](*strides),
            _pack_box[rank](*box),
            _UNIT_ELEMENT_STRIDES,
            _NO_INTERLEAVE,
            _SWIZZLES[swizzle_bytes],
            _L2_PROMOTION,
            _ZERO_FILL,
        )
        if status:
            _check_result((status,), f"encoding {tensor_maps[slot - first_slot]}")
        used_maps.append((operand, slot))
    return used_maps


def _ensure_context() -> None:
    """A thread has no CUDA context before its first CUDA call, even if torch reports a current device."""
    current = ctypes.c_void_p()  # through ctypes, as the launch is: cuda-bindings would slow a thread's first call
    if _load_driver_library(ctypes.PyDLL).cuCtxGetCurrent(ctypes.byref(current)) or not current:
        device = _check_result(driver.cuDeviceGet(torch.cuda.current_device()), "getting the CUDA device")
        context = _check_result(driver.cuDevicePrimaryCtxRetain(device), "retaining the primary context")
        _check_result(driver.cuCtxSetCurrent(context), "setting the current CUDA context")


@cache
def _load_driver_library(library_type: type[ctypes.CDLL]) -> ctypes.CDLL:
    """Open the library that cuda-bindings has loaded, for the calls that access the argument buffer directly."""
    return library_type("libcuda.so.1")


def _check_result(result: tuple[Any, ...], operation: str) -> Any:
    """Return the last value of a cuda-bindings result, or raise DeviceError if its status is nonzero."""
    if result[0]:
        status = driver.CUresult(result[0])
        raise DeviceError(f"{operation} failed with {status.name}: {driver.cuGetErrorString(status)[1].decode()}")
    return result[-1]
