"""Runs a subprocess whose process group is killed on timeout, on cancellation and when this process dies."""

import os
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from jitgemm.compiler.waiting import wait_until

# A watchdog in the subprocess's group reads a pipe whose write end only this process holds, and kills the group at EOF.
# This covers exits that run no Python code, such as SIGKILL. "$@" passes the arguments without shell expansion.
_WATCHDOG_SCRIPT = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) & exec "$@" 3<&-'

_watchdog_write_fds: set[int] = set()
_spawn_lock = threading.Lock()  # a fork during a spawn would inherit a pipe that is not yet in _watchdog_write_fds


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Unlike TemporaryDirectory, this registers no finalizer, so a forked child's exit does not delete it."""
    directory = tempfile.mkdtemp(prefix="jitgemm-")
    try:
        yield Path(directory)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def run_process(
    command: Sequence[str],
    working_directory: Path,
    environment: Mapping[str, str],
    log_path: Path,
    timeout: float,
    cancel_event: threading.Event | None = None,
) -> int | None:
    """Run `command` with stdout and stderr redirected to `log_path`.

    Return the exit status (negative for a signal), or None after `timeout` seconds. Raise Canceled on `cancel_event`.
    """
    with _spawn_lock, log_path.open("wb") as log_file:
        read_fd, write_fd = os.pipe()
        try:
            process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "jitgemm", *command],
                cwd=working_directory,
                env=environment,
                stdin=read_fd,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        except BaseException:
            os.close(write_fd)
            raise
        finally:
            os.close(read_fd)
        _watchdog_write_fds.add(write_fd)
    try:
        wait_until(lambda: process.poll() is not None, timeout=timeout, cancel_event=cancel_event)
        return process.returncode
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with _spawn_lock:
            _watchdog_write_fds.remove(write_fd)
            os.close(write_fd)
        process.wait()


def _reset_after_fork() -> None:
    while _watchdog_write_fds:
        os.close(_watchdog_write_fds.pop())
    _spawn_lock.release()


os.register_at_fork(before=_spawn_lock.acquire, after_in_parent=_spawn_lock.release, after_in_child=_reset_after_fork)
