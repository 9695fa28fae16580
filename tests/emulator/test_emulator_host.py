"""The launch path to the emulator: hip-python, the HIP runtime stub, threads and processes."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from probe_kernels import TARGETS, bind_probe, compile_probe, run_probe

import jitgemm
from jitgemm import emulator
from jitgemm.emulator import disassembly, hip_stub
from jitgemm.errors import DeviceError, ToolchainError

ADD_BODY = "out[thread] = thread + n;"
# The start of each subprocess script. `launch_add()` runs ADD_BODY on the emulator.
SCRIPT_PRELUDE = """
import ctypes, os, struct, sys, types
from jitgemm.backends.amd.hip_binding import get_binding, list_mapped_runtimes
from jitgemm.errors import DeviceError
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
KERNEL, BINARY = KernelSpec("gfx942", "probe", ""), open(sys.argv[1], "rb").read()
def bind_add(driver, workgroup_count=5):
    config = LaunchConfig(KERNEL, (workgroup_count, 1, 1), 1, (7,))
    return driver.bind(driver.load(BINARY, KERNEL), config, struct.Struct("2Q"))
def launch_add():
    from jitgemm import emulator
    out, launch_kernel = ctypes.c_int(), bind_add(emulator.runtime("gfx942"), 1)
    with emulator.memory(writable=[(ctypes.addressof(out), 4)]):
        launch_kernel(0, (0, ctypes.addressof(out)))
    return out.value
"""


@pytest.fixture
def run_in_subprocess(tmp_path):
    def run_script(script, **environment):
        (tmp_path / "probe.co").write_bytes(compile_probe(ADD_BODY)[0])
        command = [sys.executable, "-c", SCRIPT_PRELUDE + script, tmp_path / "probe.co"]
        string_environment = {name: str(value) for name, value in environment.items()}
        process = subprocess.run(
            command, env=os.environ | string_environment, capture_output=True, text=True, timeout=120
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.strip()

    return run_script


@pytest.fixture(scope="module")
def two_runtimes(tmp_path_factory):
    """Environment variables under which hip-python and torch would find different HIP runtimes."""
    root = tmp_path_factory.mktemp("two runtimes").resolve()
    torch_runtime, system_runtime = root / "torch/libamdhip64.so.7", root / "rocm/lib/libamdhip64.so"
    for library in (torch_runtime, system_runtime):
        library.parent.mkdir(parents=True)
        hip_stub.build_library(hip_stub.find_c_compiler(), library)
    return {
        "TORCH_RUNTIME": torch_runtime,
        "SYSTEM_RUNTIME": system_runtime,
        "ROCM_PATH": root / "rocm",
        "LD_LIBRARY_PATH": system_runtime.parent,
    }


def test_driver_uses_runtime_mapped_by_torch(run_in_subprocess, two_runtimes):
    script = """
from jitgemm.backends.amd import driver
from jitgemm.emulator.hip_stub import QueuedLaunch
torch_runtime = ctypes.CDLL(os.environ["TORCH_RUNTIME"])
bind_add(driver)(0, (0, 0))
torch_runtime.get_queued_launch.restype = ctypes.POINTER(QueuedLaunch)
print(torch_runtime.get_queued_launch().contents.grid[0], *list_mapped_runtimes())"""
    assert run_in_subprocess(script, **two_runtimes) == f"5 {two_runtimes['TORCH_RUNTIME']}"


def test_driver_rejects_two_mapped_runtimes(run_in_subprocess, two_runtimes):
    script = """
from jitgemm.backends.amd import driver
ctypes.CDLL(os.environ["TORCH_RUNTIME"]), ctypes.CDLL(os.environ["SYSTEM_RUNTIME"])
try: bind_add(driver)
except DeviceError as error: print(error)"""
    message = run_in_subprocess(script, **two_runtimes)
    assert all(part in message for part in ("2 HIP runtimes", str(two_runtimes["TORCH_RUNTIME"]), "Import torch first"))


@pytest.mark.parametrize("imported", [True, False])
def test_runtime_bypasses_hip_python_under_rocm_torch(run_in_subprocess, tmp_path, imported):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("from . import version")
    (tmp_path / "torch/version.py").write_text("hip = '7.0'")
    script = f"sys.path.insert(0, {str(tmp_path)!r})\n{'import torch' if imported else ''}\n"
    assert (
        run_in_subprocess(script + "print(launch_add(), 'hip' in sys.modules, list_mapped_runtimes())") == "7 False []"
    )


@pytest.mark.skipif(Path("/opt/rocm").exists(), reason="with ROCm installed, hip-python finds a real runtime")
def test_runtime_works_without_home_or_hipcc_and_after_fork(run_in_subprocess, tmp_path):
    script = """
try: get_binding()
except DeviceError: print("no runtime;", end=" ")
print(launch_add(), len(list_mapped_runtimes()), "hip" in sys.modules, end=" ", flush=True)
if not os.fork(): os._exit(launch_add())
print(os.waitstatus_to_exitcode(os.wait()[1]))"""
    (temporary_directory := tmp_path / "temporary").mkdir()
    objdump_directory = next(disassembly._find_objdump_paths()).parent
    environment = {
        "HOME": "/nonexistent",
        "JITGEMM_HIPCC": "/nonexistent",
        "PATH": objdump_directory,
        "TMPDIR": temporary_directory,
    }
    assert run_in_subprocess(script, **environment) == "no runtime; 7 1 True 7"
    assert list(temporary_directory.iterdir()) == []


def test_launch_is_thread_safe_across_targets():
    def count_mismatches(n):
        return sum((run_probe(ADD_BODY, target=TARGETS[n % 2], n=n) != np.arange(64) + n).any() for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_mismatches, range(4))) == [0] * 4


def test_launch_recovers_from_keyboard_interrupt(request):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    gc.disable()  # Python discards an interrupt raised in a finalizer, which earlier tests' objects may have
    request.addfinalizer(gc.enable)
    spin_loop_body = "while (*(volatile const u32*)in) {}"
    run_probe(spin_loop_body, [0])
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        run_probe(spin_loop_body, [1])
    assert run_probe(ADD_BODY, n=3)[0] == 3


def test_skip_launches_accesses_no_memory():
    out = np.zeros(64, np.uint32)
    with emulator.skip_launches():
        assert emulator.is_skipping_launches()
        bind_probe(ADD_BODY, n=1)(0, (0, out.ctypes.data))
    assert not emulator.is_skipping_launches()
    assert not out.any()


def test_driver_raises_device_error_for_hip_status():
    runtime = emulator.runtime("gfx942")
    if not isinstance(runtime, emulator.host.HipStubDriver):
        pytest.skip("emulation bypasses hip-python here")
    with pytest.raises(DeviceError, match=r"could not load probe.* hipErrorInvalidImage"):
        runtime.load(b"not a code object", compile_probe(ADD_BODY)[1])
    with pytest.raises(DeviceError, match=r"could not launch probe .* hipErrorInvalidValue"):
        run_probe(ADD_BODY, blocks=2**26)


def test_disassemble_skips_outdated_objdump(tmp_path, monkeypatch):
    outdated_objdump = tmp_path / "llvm-objdump"
    outdated_objdump.write_text("#!/bin/sh\necho \"'gfx942' is not a recognized processor for this target\" >&2\n")
    outdated_objdump.chmod(0o755)
    binary, installed_objdumps = compile_probe(ADD_BODY)[0], list(disassembly._find_objdump_paths())
    monkeypatch.setattr(disassembly, "_find_objdump_paths", lambda: [outdated_objdump, *installed_objdumps])
    assert "s_endpgm" in [line.text for line in disassembly.disassemble(binary, "gfx942")]
    monkeypatch.setattr(disassembly, "_find_objdump_paths", lambda: [outdated_objdump])
    with pytest.raises(ToolchainError, match=f"supports gfx942(.|\n)*{outdated_objdump}"):
        disassembly.disassemble(binary, "gfx942")


def test_runtime_rejects_non_amd_target():
    with pytest.raises(ValueError, match="gfx942, gfx950"):
        jitgemm.emulator.runtime("sm90")
