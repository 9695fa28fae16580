"""Complete kernels: control flow, the three address spaces and the initial state of a launch."""

import numpy as np
import pytest
from probe_kernels import TARGETS, run_probe

from jitgemm.emulator.address_spaces import POISON


def count_collatz_steps(value):
    return 0 if value == 1 else 1 + count_collatz_steps(3 * value + 1 if value % 2 else value // 2)


@pytest.mark.parametrize("target", TARGETS)
def test_launch_supports_divergent_control_flow(target):
    body = """if (block % 3 == 1) return;
      u32 steps = 0;
      for (u32 value = block * 100 + thread + 1; value != 1; ++steps) value = value % 2 ? 3 * value + 1 : value / 2;
      out[block * 100 + thread] = steps + block;"""
    expected = [0 if i // 100 % 3 == 1 else count_collatz_steps(i + 1) + i // 100 for i in range(7000)]
    assert run_probe(body, out_words=7000, target=target, blocks=70, threads=100).tolist() == expected


def test_launch_supports_different_barrier_counts():
    body = """SHARED u32 ring[256];
      u32 value = thread;
      for (int pass = 0; pass < block; ++pass) {
        ring[thread] = value; sync_block();
        value = ring[(thread + 65) % 256]; sync_block();
      }
      out[block * 256 + thread] = value;"""
    expected = (np.arange(256) + 65 * np.arange(5)[:, None]) % 256
    assert run_probe(body, out_words=5 * 256, blocks=5, threads=256).tolist() == expected.ravel().tolist()


def test_lds_supports_adjacent_byte_writes_and_unaligned_reads():
    body = """SHARED u8 bytes[132];
      bytes[thread % 64 * 2 + thread / 64] = thread; sync_block();
      __builtin_memcpy(out + thread, bytes + thread, 4);"""
    stored = np.arange(128, dtype=np.uint8).reshape(2, 64).T.tobytes()
    assert run_probe(body, out_words=128, threads=128)[:125].tobytes() == b"".join(
        stored[i : i + 4] for i in range(125)
    )


def test_scratch_is_private_to_each_lane():
    body = """volatile u32 local[40];
      for (int i = 0; i < 40; ++i) local[i] = thread * i;
      out[thread] = local[in[0] + thread % 8];"""
    assert run_probe(body, [30], 128, threads=128).tolist() == [thread * (30 + thread % 8) for thread in range(128)]


def test_flat_load_reaches_each_address_space():
    body = """SHARED u32 shared[64]; u32 local[2] = {7, 8};
      shared[thread] = 9;
      const u32* pointer = thread % 3 == 0 ? in : thread % 3 == 1 ? local + n : shared + thread;
      asm volatile("" : "+v"(pointer) :: "memory");
      out[thread] = *pointer;"""
    assert run_probe(body, [5], n=1).tolist() == [(5, 8, 9)[thread % 3] for thread in range(64)]


def test_launch_supports_constant_tables_and_calls():
    body = """static constexpr u32 primes[] = {2, 3, 5, 7, 11, 13, 17, 19};
      const auto square = [](u32 value) __attribute__((noinline)) { return value * value; };
      out[thread] = square(primes[thread % 8]);"""
    assert run_probe(body).tolist() == [4, 9, 25, 49, 121, 169, 289, 361] * 8


def test_launch_provides_three_dimensional_grid_ids():
    body = """const int y = __builtin_amdgcn_workgroup_id_y(), z = __builtin_amdgcn_workgroup_id_z();
      out[(z * 3 + y) * 2 + block] = __builtin_amdgcn_grid_size_y() * 1000 + __builtin_amdgcn_workgroup_size_x() + z;"""
    assert run_probe(body, out_words=24, grid=(2, 3, 4), threads=10).tolist() == [3010 + i // 6 for i in range(24)]


def test_buffer_access_checks_range_per_dword():
    body = """const auto from = __builtin_amdgcn_make_buffer_rsrc((void*)in, 0, 4 * 6, 0x20000);
      const auto to = __builtin_amdgcn_make_buffer_rsrc(out, 0, 4 * 13, 0x20000);
      const auto values = __builtin_amdgcn_raw_buffer_load_b128(from, 16 * thread, 0, 0);
      __builtin_amdgcn_raw_buffer_store_b128(values + 10, to, 16 * thread, 0, 0);"""
    assert run_probe(body, range(6), 16).tolist() == [10, 11, 12, 13, 14, 15, *[10] * 7, 0, 0, 0]


def test_launch_poisons_registers_lds_and_scratch():
    body = """extern SHARED u32 shared[]; volatile u32 local[8];
      asm volatile("v_mov_b32 %0, v20\\nv_mov_b32 %1, s40" : "=v"(out[0]), "=v"(out[1]) :: "v20", "s40");
      out[2] = shared[n]; out[3] = local[n];"""
    out = run_probe(body, out_words=4, threads=1, shared_bytes=16)
    assert out.tolist() == [POISON] * 4
    assert np.isnan(out.view(np.float32)).all()
