"""The bytes that the Hopper launcher passes to the CUDA driver, checked against a mock of its library."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import SimpleNamespace

import pytest

from jitgemm.problem.arguments import OPERANDS
from jitgemm.problem.kernel import KernelSpec, LaunchConfig, TensorMap

pytest.importorskip("cuda.bindings")
from jitgemm.backends.hopper import driver
from jitgemm.backends.hopper.arguments import UNUSED_MAP

POINTER = ctypes.c_void_p
MAP_FIELDS = struct.Struct("4Q")  # the mock's tensor map: the address, then the shape


@pytest.fixture
def launches(monkeypatch):
    """Each launch's `CUlaunchConfig` bytes and argument bytes."""
    recorded_launches = []

    def encode_map(destination, element_type, rank, address, shape, *_):
        ctypes.memmove(destination, struct.pack("Q", address) + ctypes.string_at(shape, 8 * rank), MAP_FIELDS.size)
        return 0

    def replace_address(destination, address):
        ctypes.memmove(destination, struct.pack("Q", address), 8)
        return 0

    def record_launch(config, function, parameters, extra):
        arguments = ctypes.string_at(POINTER.from_address(parameters).value, 512)
        recorded_launches.append((ctypes.string_at(config, driver._LAUNCH_CONFIG.size), arguments))
        return 0

    def make_c_function(function, *argument_types):
        callback = ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(function)
        return ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))  # untyped, as a library's function is

    library = SimpleNamespace(
        cuTensorMapEncodeTiled=make_c_function(encode_map, POINTER, ctypes.c_int, ctypes.c_int, POINTER, POINTER),
        cuTensorMapReplaceAddress=make_c_function(replace_address, POINTER, POINTER),
        cuLaunchKernelEx=make_c_function(record_launch, POINTER, POINTER, POINTER, POINTER),
    )
    monkeypatch.setattr(driver, "_load_driver_library", lambda _: library)
    monkeypatch.setattr(driver, "_ensure_context", lambda: None)
    monkeypatch.setattr(driver, "_get_thread_state", cache(driver._get_thread_state.__wrapped__))
    monkeypatch.setattr(driver, "_prepare_function", driver._prepare_function.__wrapped__)
    return recorded_launches


def make_launcher(row_count):
    tensor_maps = (TensorMap(operand, 1, (256, row_count, 1), (256, 0), (128, 16, 1), 128) for operand in (0, 1))
    kernel = KernelSpec("sm90", "kernel", "kernel.cu")
    launch = LaunchConfig(kernel, (6, 2, 3), 192, (row_count, -1), 0, (2, 1, 3), (UNUSED_MAP, *tensor_maps))
    return driver.bind(1, launch, OPERANDS)


def test_bind_packs_config_as_cuda_bindings_does(launches):
    make_launcher(5)(77, (16, 32, 0, 0, 0, 0, 0, 0, 0.0, 0.0))
    config_bytes = ctypes.create_string_buffer(launches[0][0])
    config = driver.driver.CUlaunchConfig(ctypes.addressof(config_bytes))
    assert (config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimZ) == (6, 2, 3, 192, 1)
    assert (int(config.hStream), config.numAttrs) == (77, 2)
    address = driver._LAUNCH_CONFIG.unpack(launches[0][0])[-2]
    dependent_launch, cluster = (driver.driver.CUlaunchAttribute(address + 72 * index) for index in range(2))
    assert dependent_launch.value.programmaticStreamSerializationAllowed == 1
    assert (cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z) == (2, 1, 3)


def test_bind_updates_tensor_maps_across_launchers_and_threads(launches):
    launchers = {row_count: make_launcher(row_count) for row_count in (5, 9)}
    calls = [(5, 16, 32), (9, 48, 32), (5, 16, 64), (5, 80, 64), (9, 48, 32), (5, 80, 32)]
    for row_count, x, w in calls:
        launch_kernel = partial(launchers[row_count], 0, (x, w, 0, 0, 0, 0, 0, 0, 0.0, 0.0))
        with ThreadPoolExecutor(1) as executor:
            launch_kernel() if w == 32 else executor.submit(launch_kernel).result()
        arguments = launches[-1][1]
        assert struct.unpack_from("2q", arguments, OPERANDS.size) == (row_count, -1)
        maps = [MAP_FIELDS.unpack_from(arguments, offset) for offset in (128, 256, 384)]
        assert maps == [(0, 0, 0, 0), (x, 256, row_count, 1), (w, 256, row_count, 1)]
