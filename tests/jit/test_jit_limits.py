"""Limits on concurrent compiles."""

import pytest
from cache_harness import make_kernel

from jitgemm.jit import binaries, limits

COUNT_CONCURRENCY_HOOK = """
mkdir "$stub_dir/active.$$"; sleep 0.03
set -- "$stub_dir"/active.*; echo $# >>"$stub_dir/overlaps"; rmdir "$stub_dir/active.$$"
"""


@pytest.mark.parametrize(
    "script",
    [
        "binaries.compile_kernels([make_kernel(n, ck=True) for n in range(32)], jobs=32)",
        "[f.result() for f in [binaries.compile_in_background(make_kernel(n, ck=True)) for n in range(32)]]",
        "run_concurrently(8, lambda i: binaries.compile_kernels([make_kernel(i * 4 + n, ck=True) for n in range(4)]))",
    ],
    ids=["compile_kernels", "background", "processes"],
)
def test_acquire_compile_slot_limits_32_compiles_by_memory(harness, script):
    (harness.root / "meminfo").write_text(f"MemAvailable: {5 * 2**20} kB\n")
    harness.set_hook(COUNT_CONCURRENCY_HOOK)
    low_memory_setup = "from jitgemm.jit import limits; limits.MEMINFO_PATH = harness.root / 'meminfo'\n"
    harness.run_script(low_memory_setup + "os.sched_getaffinity = lambda _: range(64)\n" + script)
    assert harness.compile_count == 32
    assert len(harness.read_stub_log("version_queries")) <= 8  # at most once per process
    assert max(map(int, harness.read_stub_log("overlaps"))) <= 2


def test_compile_kernels_runs_compilers_in_parallel(harness, monkeypatch):
    monkeypatch.setattr(limits, "get_job_limit", lambda high_memory: 2)
    monkeypatch.setattr(limits, "_semaphores", {})
    harness.set_hook('until [ "$(wc -l <"$stub_dir/compiles")" -ge 2 ]; do sleep 0.02; done')
    assert len(binaries.compile_kernels([make_kernel(1), make_kernel(2)])) == 2


GIB = 2**30


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000", "memory.max": "max", "memory.current": 5}, 16),
        ({"cpu.max": "300000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
        ({"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ({"memory.max": 10 * GIB, "memory.current": 6 * GIB}, 2),
        ({"memory.max": 10 * GIB, "memory.current": 10 * GIB, "memory.stat": f"anon 1\nfile {8 * GIB}"}, 4),
        ({"memory/memory.limit_in_bytes": GIB, "memory/memory.usage_in_bytes": GIB}, 1),
    ],
)
def test_get_job_limit_respects_cgroup_cpu_and_memory_limits(tmp_path, monkeypatch, files, limit):
    for name, content in {"meminfo": f"MemAvailable:   {2**30} kB", **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "MEMINFO_PATH", tmp_path / "meminfo")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    assert limits.get_job_limit() == limit
