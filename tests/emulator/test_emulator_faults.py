"""Invalid kernels raise an error that names the instruction, the workgroup and the cause."""

import struct

import numpy as np
import pytest
from probe_kernels import POINTERS, bind_probe, compile_probe, get_span, run_probe

from jitgemm import JitGemmError, emulator
from jitgemm.emulator import EmulatorError, races, scheduler
from jitgemm.problem.kernel import KernelSpec, LaunchConfig

FILL_BODY = "out[block * 64 + thread + n] = 1;"
LDS_EXCHANGE_BODY = """SHARED u32 slots[128];
  volatile u32* slot = slots;
  slot[thread] = thread;
  if (n != 1) sync_block();
  out[thread] = slot[127 - thread];
  if (n != 2) sync_block();
  slot[thread] = 0;"""


@pytest.mark.parametrize(("shift", "workgroup"), [(1, 2), (-1, 0)])
def test_launch_rejects_out_of_bounds_store_before_writing(shift, workgroup):
    guarded_buffer = np.zeros(194, np.uint32)
    out, launch_kernel = guarded_buffer[1:-1], bind_probe(FILL_BODY, grid=(3, 1, 1), n=shift)
    message = rf"`global_store_dword .* workgroup {workgroup}, .* writes 4 bytes .* outside the launch's tensors"
    with emulator.memory(writable=[get_span(out)]), pytest.raises(EmulatorError, match=message) as error_info:
        launch_kernel(0, (0, out.ctypes.data))
    assert isinstance(error_info.value, JitGemmError)
    assert not guarded_buffer.any()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[thread] = in[thread];", "global_load.* reads 4 bytes .* outside"),
        ("out[0] = in[n + 1];", "s_load.* reads 4 bytes .* outside"),
        ("((u32*)in)[thread / 64] = 1;", "in a read-only tensor"),
        ("SHARED u32 slots[63]; ((volatile u32*)slots)[thread] = 1;", "LDS address 252, past the 252 bytes"),
        ("volatile u32 local[4]; local[thread] = 1;", "scratch address 252, past"),
        ('asm volatile("v_sad_u8 v0, v0, v0, v0");', "v_sad_u8.* unknown instruction"),
        ('asm volatile(".long 0xffffffff");', "unknown instruction"),
        ("__atomic_fetch_add(out + thread, 1, __ATOMIC_RELAXED);", "global_atomic_add.* unknown instruction"),
        ('asm volatile("v_mul_f32_e64 v0, v0, v0 div:2");', "unknown modifier div"),
        ('asm volatile("v_mov_b32 v0, ttmp0");', "unknown operand ttmp0"),
        ('asm volatile("v_mov_b32 v200, 0");', "v200 is past the registers"),
        ("if (n == 0) __builtin_trap();", "trapped"),
        (
            "out[thread] = __builtin_amdgcn_raw_buffer_load_b32("
            "__builtin_amdgcn_make_buffer_rsrc(out, 0, 256, 0x20000), 4 * thread, 4, 0);",
            "only if the scalar offset does not count",
        ),
        (
            "out[thread] = __builtin_amdgcn_raw_buffer_load_b32("
            "__builtin_amdgcn_make_buffer_rsrc((void*)in, 0, 256, 0x20000), 4 * thread, 0, 0);",
            "buffer_load.* outside",
        ),
        (
            "out[thread] = __builtin_amdgcn_raw_buffer_load_b32("
            "__builtin_amdgcn_make_buffer_rsrc(out, 0, 256, 0x20000), 2 * thread, 0, 0);",
            "not a multiple of 4",
        ),
    ],
)
def test_launch_rejects_invalid_kernel(body, message):
    with pytest.raises(EmulatorError, match=message):
        run_probe(body)


def test_race_check_accepts_lds_exchange_with_barriers():
    assert run_probe(LDS_EXCHANGE_BODY, out_words=128, threads=128).tolist() == list(range(127, -1, -1))


@pytest.mark.parametrize("missing_barrier", [1, 2], ids=["read after write", "write after read"])
@pytest.mark.parametrize("compaction_threshold", [2**23, 100], ids=["full log", "compacted log"])
def test_race_check_detects_missing_barrier(missing_barrier, compaction_threshold, monkeypatch):
    monkeypatch.setattr(races, "_COMPACTION_THRESHOLD", compaction_threshold)
    with pytest.raises(EmulatorError, match=r"LDS race in workgroup 0, wave \d, which reads .* no barrier between"):
        run_probe(LDS_EXCHANGE_BODY, out_words=128, threads=128, n=missing_barrier)


ATOMIC_COUNT_BODY = """SHARED u32 counters[3];
  if (thread < 3) counters[thread] = 100;
  sync_block();
  out[thread] = __atomic_fetch_add(&counters[thread % 3], in[thread % 3], __ATOMIC_RELAXED);
  if (n != 1) sync_block();
  if (thread < 3) out[128 + thread] = ((volatile u32*)counters)[thread];"""


def test_lds_atomic_add_returns_each_previous_value_once():
    increments = [1, 2, 5]
    out = run_probe(ATOMIC_COUNT_BODY, increments, out_words=131, threads=128).tolist()
    for index, increment in enumerate(increments):
        previous_values = sorted(out[index:128:3])
        assert [*previous_values, out[128 + index]] == [100 + increment * i for i in range(len(previous_values) + 1)]


def test_race_check_detects_non_atomic_read_concurrent_with_lds_atomic():
    with pytest.raises(EmulatorError, match=r"LDS race .* between an atomic and a non-atomic access"):
        run_probe(ATOMIC_COUNT_BODY, [1, 1, 1], out_words=131, threads=128, n=1)


def test_race_check_detects_lds_write_conflict():
    with pytest.raises(EmulatorError, match=r"LDS race .* which writes"):
        run_probe("SHARED u32 slots[64]; ((volatile u32*)slots)[thread % 64] = thread;", threads=128)


@pytest.mark.parametrize(("writer", "reader"), [(0, 1), (1, 0), (0, 599), (599, 0)])
def test_race_check_detects_cross_workgroup_read_in_any_order(writer, reader):
    body = "if (block == in[0]) out[0] = 1; if (block == in[1]) out[1] = ((volatile u32*)out)[0];"
    with pytest.raises(EmulatorError, match=f"workgroup {reader} reads .* which workgroup {writer} writes"):
        run_probe(body, [writer, reader], blocks=600)
    assert run_probe(body, [writer, writer], blocks=600)[1] == 1


def test_race_check_detects_write_conflict_with_distant_tensors():
    first_tensor, distant_tensor = np.zeros(1, np.uint32), np.zeros(2**26, np.uint32)[-1:]
    launch_kernel = bind_probe("if (block == 0) *(u32*)in = 1; else out[0] = block;", grid=(3, 1, 1))
    with (
        emulator.memory(writable=[get_span(first_tensor), get_span(distant_tensor)]),
        pytest.raises(EmulatorError, match=r"workgroup . writes"),
    ):
        launch_kernel(0, (first_tensor.ctypes.data, distant_tensor.ctypes.data))


def test_launch_rejects_infinite_loop(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_BRANCHES", 100)
    with pytest.raises(EmulatorError, match="infinite loop"):
        run_probe("while (!*(volatile const u32*)in) {}")


@pytest.mark.parametrize(
    ("launch", "message"), [({"threads": 2048}, "allows 1024 threads"), ({"shared_bytes": 65540}, "gfx942 has 65536")]
)
def test_launch_rejects_config_above_target_limits(launch, message):
    with pytest.raises(EmulatorError, match=message):
        run_probe(FILL_BODY, **launch)


def test_launch_requires_declared_memory():
    with pytest.raises(EmulatorError, match=r"outside `jitgemm\.emulator\.memory`"):
        bind_probe(FILL_BODY)(0, (0, 0))


def test_bind_launch_rejects_missing_arguments():
    driver, (binary, kernel) = emulator.runtime("gfx942"), compile_probe(FILL_BODY)
    with pytest.raises(EmulatorError, match=r"takes arguments of \[24\] bytes; the launch passes 16"):
        driver.bind(driver.load(binary, kernel), LaunchConfig(kernel, (1, 1, 1), 64, ()), POINTERS)


def test_load_rejects_mismatched_binary():
    binary, kernel = compile_probe(FILL_BODY)
    with pytest.raises(EmulatorError, match="built for gfx942, and cannot run on gfx950"):
        emulator.runtime("gfx950").load(binary, kernel)
    with pytest.raises(EmulatorError, match="no kernel other, only probe"):
        emulator.runtime("gfx942").load(binary, KernelSpec("gfx942", "other", ""))
    with pytest.raises(EmulatorError, match="not an AMD code object"):
        emulator.runtime("gfx942").load(binary[:500], kernel)


def test_launch_uses_descriptor_denormal_mode():
    binary, kernel = compile_probe("out[0] = float_as_bits(bits_as_float(in[0]) * bits_as_float(in[1]));")
    # Find the descriptor by its sizes (no LDS, no scratch, the arguments), and clear the mode's two bits.
    mode_offset = binary.index(struct.pack("4I", 0, 0, 24, 0)) + 50
    flush_denormals_binary = binary[:mode_offset] + bytes([binary[mode_offset] & ~3]) + binary[mode_offset + 1 :]
    driver, results = emulator.runtime("gfx942"), []
    for image in (binary, flush_denormals_binary):
        launch_kernel = driver.bind(driver.load(image, kernel), LaunchConfig(kernel, (1, 1, 1), 1, (0,)), POINTERS)
        for factors in ([2.0**-130, 2.0**20], [2.0**-120, 2.0**-20]):
            values = np.array(factors, np.float32)
            with emulator.memory(writable=[get_span(values)]):
                launch_kernel(0, (values.ctypes.data,) * 2)
            results.append(float(values[0]))
    assert results == [2.0**-110, 2.0**-140, 0, 0]
