"""Advisory file locks with heartbeats. They only prevent duplicate work, so a caller proceeds if locking fails.

filelock.SoftFileLease also has a heartbeat, but it is a marker file and not an flock:
- The lease of a killed owner on another host or in another container lasts until it expires; an flock ends at once.
- It raises unless all processes use the same duration, and the timeout here depends on JITGEMM_COMPILE_TIMEOUT.
- It ignores the flock that other releases take on the same path, and never reclaims an empty file that they leave.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import filelock

from jitgemm.cache import layout
from jitgemm.compiler.threads import call_periodically
from jitgemm.compiler.waiting import wait_until

HEARTBEAT_INTERVAL_SECONDS = 0.25
HEARTBEAT_TIMEOUT_SECONDS = 90.0  # NFS attribute caching can hide a new mtime for 60 s
_MIN_HEARTBEAT_TIMEOUT_SECONDS = 8 * HEARTBEAT_INTERVAL_SECONDS
_POLL_INTERVAL_SECONDS = 0.05


class AdvisoryLock:
    """An flock that waiters break if the file's mtime does not change for `heartbeat_timeout` seconds."""

    def __init__(self, path: Path, heartbeat_timeout: float) -> None:
        self._path, self._heartbeat_timeout = path, heartbeat_timeout
        # filelock's fallback, a soft lock, would outlive a killed owner.
        self._lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False, on_acquired=self._write_owner)
        self._descriptor = -1
        self._last_heartbeat: tuple[int, int] | None = None  # inode and mtime
        self._last_heartbeat_time = time.monotonic()

    def try_acquire(self) -> bool:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            self._break_if_stale()
            return False
        return True

    def update_mtime(self) -> None:
        with suppress(OSError):
            os.utime(self._descriptor)

    def release(self) -> None:
        # Unlinking can let two processes acquire the lock. Each repeats the cache lookup before it compiles.
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), self._path.stat()):
                self._path.unlink()
        with suppress(OSError):
            self._lock.release()

    def _write_owner(self, descriptor: int) -> None:
        self._descriptor = descriptor
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())

    def _break_if_stale(self) -> None:
        """Measure the timeout with the local monotonic clock, since the owner's clock may be skewed."""
        with suppress(FileNotFoundError):
            status = self._path.stat()
            heartbeat = (status.st_ino, status.st_mtime_ns)
            if heartbeat != self._last_heartbeat:
                self._last_heartbeat, self._last_heartbeat_time = heartbeat, time.monotonic()
            elif time.monotonic() - self._last_heartbeat_time > self._heartbeat_timeout:
                self._path.unlink()


@contextmanager
def acquire_any_lock(
    paths: Sequence[Path],
    heartbeat_timeout: float,
    cancel_event: threading.Event,
    on_wait: Callable[[Path], None] | None = None,
) -> Iterator[AdvisoryLock | None]:
    """Acquire one of the locks at `paths` and yield it, or yield None if locking is unavailable.

    If all are held, call `on_wait(paths[0])` once and wait. Raise Canceled on `cancel_event`.
    """
    locks = [AdvisoryLock(path, max(heartbeat_timeout, _MIN_HEARTBEAT_TIMEOUT_SECONDS)) for path in paths]
    acquired_lock = None

    def poll_locks() -> bool:
        nonlocal acquired_lock
        with suppress(OSError, NotImplementedError):  # flock is unsupported, or the file cannot be created
            acquired_lock = next((lock for lock in locks if lock.try_acquire()), None)
            return acquired_lock is not None
        return True

    try:
        if not poll_locks():
            if on_wait:
                on_wait(paths[0])
            wait_until(poll_locks, cancel_event=cancel_event, poll_interval=_POLL_INTERVAL_SECONDS)
        yield acquired_lock
    finally:
        if acquired_lock:
            acquired_lock.release()


def send_heartbeats(lock: AdvisoryLock | None) -> AbstractContextManager[None]:
    """Keep `lock` from expiring during a block. The block must have a timeout, or waiters could wait indefinitely."""
    if lock is None:
        return nullcontext()
    return call_periodically(lock.update_mtime, HEARTBEAT_INTERVAL_SECONDS, "jitgemm-heartbeat")


def read_lock_owner(path: Path) -> str:
    return (layout.read_file(path) or b"").decode(errors="replace").strip() or "another process"


def remove_unheld_lock(path: Path) -> None:
    lock = AdvisoryLock(path, heartbeat_timeout=float("inf"))
    with suppress(OSError, NotImplementedError):
        if lock.try_acquire():
            lock.release()
