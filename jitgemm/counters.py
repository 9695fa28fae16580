"""Per-process counters of compiles, cache hits, kernel loads and plans."""

import os
import threading
from collections import Counter
from typing import NamedTuple


class Stats(NamedTuple):
    compiles: int = 0  # kernels that this process compiled
    disk_hits: int = 0  # kernels read from the disk cache
    loads: int = 0  # kernels loaded onto a device
    plans: int = 0  # calls that ran the planner; a call that reuses a plan does not count
    cpu_calls: int = 0  # calls that ran the torch reference implementation
    compile_seconds: float = 0.0


_counts: Counter[str] = Counter()
_lock = threading.Lock()


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock)  # the lock's owner thread does not exist in the child


def increment_counters(**amounts: float) -> None:
    with _lock:
        _counts.update(amounts)


def stats() -> Stats:
    """A snapshot of this process's counters."""
    return Stats(**_counts)
