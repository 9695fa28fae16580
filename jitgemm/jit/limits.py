"""Limits the number of concurrent compiles by the available cores and memory."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jitgemm.cache import layout, locks
from jitgemm.compiler.waiting import wait_until

HIGH_MEMORY_JOB_BYTES = 2 * 2**30  # the memory budget for compiling one CK instance
LOW_MEMORY_JOB_BYTES = 2**29
CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMINFO_PATH = Path("/proc/meminfo")

_semaphores: dict[bool, threading.Semaphore] = {}  # by `high_memory`
os.register_at_fork(after_in_child=_semaphores.clear)


def get_job_limit(high_memory: bool = True) -> int:
    job_bytes = HIGH_MEMORY_JOB_BYTES if high_memory else LOW_MEMORY_JOB_BYTES
    return max(1, int(min(_get_available_cores(), _get_available_bytes() / job_bytes)))


@contextmanager
def acquire_compile_slot(high_memory: bool, heartbeat_timeout: float, cancel_event: threading.Event) -> Iterator[None]:
    """Acquire one of the compile slots that this user's processes on this machine share.

    Low-memory compiles have separate slots, so that a fallback kernel is never queued behind a CK instance.
    """
    limit = get_job_limit(high_memory)
    semaphore = _semaphores.setdefault(high_memory, threading.Semaphore(limit))  # applies even if file locks fail
    wait_until(lambda: semaphore.acquire(blocking=False), cancel_event=cancel_event)
    prefix = f"jitgemm-{os.getuid()}-{'heavy' if high_memory else 'light'}"  # shared with other releases
    try:
        paths = [Path(tempfile.gettempdir(), f"{prefix}-{index}.lock") for index in range(limit)]
        with locks.acquire_any_lock(paths, heartbeat_timeout, cancel_event) as lock, locks.send_heartbeats(lock):
            yield
    finally:
        semaphore.release()


def _get_available_cores() -> float:
    core_count: float = len(os.sched_getaffinity(0))
    for file_names in (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")):  # cgroup v2, then v1
        with suppress(ValueError):  # the file is missing, or the quota is "max"
            quota, period = map(int, b" ".join(map(_read_cgroup_file, file_names)).split())
            core_count = min(core_count, quota / period) if quota > 0 else core_count
    return core_count


def _get_available_bytes() -> float:
    available_bytes = _parse_field(layout.read_file(MEMINFO_PATH) or b"", b"MemAvailable:", float("inf")) * 1024
    for prefix, limit_file, usage_file, page_cache_field in (
        ("", "memory.max", "memory.current", b"file"),
        ("memory/", "memory.limit_in_bytes", "memory.usage_in_bytes", b"total_cache"),
    ):
        with suppress(ValueError):
            limit, usage = (int(_read_cgroup_file(prefix + name)) for name in (limit_file, usage_file))
            # Usage includes the page cache, which grows when a model is loaded but is reclaimable.
            reclaimable = _parse_field(_read_cgroup_file(f"{prefix}memory.stat"), page_cache_field, 0)
            available_bytes = min(available_bytes, limit - usage + reclaimable)
    return available_bytes


def _read_cgroup_file(name: str) -> bytes:
    return layout.read_file(CGROUP_ROOT / name) or b""


def _parse_field(content: bytes, name: bytes, default: float) -> float:
    return next((int(line.split()[1]) for line in content.splitlines() if line.startswith(name + b" ")), default)
