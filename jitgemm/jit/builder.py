"""Builds one kernel: acquire its lock, repeat the lookup, compile, validate the binary, publish the entry."""

import os
import shutil
import struct
import tempfile
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from jitgemm import backends, counters
from jitgemm.cache import entries, identities, layout, locks, lookup, misses
from jitgemm.cache.entries import FAILURE, CompileRequest
from jitgemm.compiler.files import COMMAND, LOG, SOURCE
from jitgemm.compiler.process import create_temporary_directory
from jitgemm.errors import CompileError, JitGemmError, ToolchainError
from jitgemm.jit import limits
from jitgemm.jit.progress import ProgressReporter, logger
from jitgemm.settings import Settings


class BuildResult(NamedTuple):
    binary: bytes
    was_compiled: bool  # False if the binary was read from the cache


def build_kernel(
    request: CompileRequest, settings: Settings, reporter: ProgressReporter, cancel_event: threading.Event
) -> BuildResult:
    """Raise Canceled on `cancel_event`. If the local toolchain is unusable, fall back to another toolchain's entry."""
    try:
        return _KernelBuilder(request, settings, reporter, cancel_event).build_binary()
    except ToolchainError as error:
        hit = lookup.find_entry_of_any_toolchain(request, settings.cache_dir)
        if hit is None:
            raise
        logger.warning("jitgemm: using another toolchain's build of %s. %s", request.kernel.name, error)
        lookup.unstored_binaries[request.key, settings] = hit.binary
        return _record_disk_hit(hit.binary)


class _KernelBuilder:
    def __init__(
        self, request: CompileRequest, settings: Settings, reporter: ProgressReporter, cancel_event: threading.Event
    ) -> None:
        self.request, self.settings, self.reporter, self.cancel_event = request, settings, reporter, cancel_event
        self.cache_dir = settings.cache_dir[0]
        self.is_writable = layout.is_writable(self.cache_dir)
        self.heartbeat_timeout = min(locks.HEARTBEAT_TIMEOUT_SECONDS, settings.compile_timeout)
        self.label = f"{request.kernel.name} for {request.kernel.target}"
        self.compiler = backends.get_toolchain(request.kernel.target).find_compiler(request.kernel)
        self.identity = identities.query_identity(self.compiler, settings.cache_dir, cancel_event)
        self.entry_id = request.make_entry_id(self.identity)
        self.failure_directory = layout.get_subdirectory(self.cache_dir, layout.FAILURES) / self.entry_id

    def build_binary(self) -> BuildResult:
        previous_failure = layout.read_record(self.failure_directory / FAILURE)
        with self._acquire_entry_lock() as lock:
            if binary := entries.read_binary(self.request.get_kernel_directory(self.cache_dir) / self.entry_id):
                return _record_disk_hit(binary)
            failure = layout.read_record(self.failure_directory / FAILURE)
            # The lock's previous owner failed, so a retry by each waiter would also fail.
            if failure and failure != previous_failure:
                raise (ToolchainError if failure["toolchain_unfit"] else CompileError)(failure["message"])
            reason = misses.explain_miss(self.request, self.settings.cache_dir, self.identity)
            # Reporting can block indefinitely on stderr, so it runs without heartbeats and the lock can expire.
            self.reporter.report_stage(f"compiling {self.label}", reason)
            with (
                locks.send_heartbeats(lock),
                limits.acquire_compile_slot(self.compiler.needs_high_memory, self.heartbeat_timeout, self.cancel_event),
            ):
                files, compile_seconds = self._run_compiler()
            counters.increment_counters(compiles=1, compile_seconds=compile_seconds)
            self._publish_entry(files, compile_seconds)
            return BuildResult(files[entries.BINARY], was_compiled=True)

    def _acquire_entry_lock(self) -> AbstractContextManager[locks.AdvisoryLock | None]:
        if not self.is_writable:
            return nullcontext()
        path = layout.get_subdirectory(self.cache_dir, layout.LOCKS) / f"{self.entry_id}.lock"
        return locks.acquire_any_lock([path], self.heartbeat_timeout, self.cancel_event, self._report_lock_wait)

    def _report_lock_wait(self, lock_path: Path) -> None:
        owner = locks.read_lock_owner(lock_path)
        self.reporter.report_stage(f"waiting for {owner} to compile {self.label}", f"it holds {lock_path}")

    def _run_compiler(self) -> tuple[dict[str, bytes], float]:
        """Return the entry's files, except the manifest, and the compile time in seconds."""
        with create_temporary_directory() as directory:
            start_time = time.monotonic()
            try:
                binary = self.compiler.compile(self.request.kernel, self.request.source, directory, self.cancel_event)
                if not _is_complete_elf(binary):
                    raise CompileError(
                        f"the compiler reported success, but its {len(binary)} bytes are not a complete ELF file"
                    )
            except JitGemmError as error:
                raise self._record_failure(error, directory) from None
            compile_seconds = time.monotonic() - start_time
            return {entries.BINARY: binary, **self._collect_debug_files(directory)}, compile_seconds

    def _collect_debug_files(self, build_directory: Path) -> dict[str, bytes]:
        compiler_files = {name: layout.read_file(build_directory / name) or b"" for name in (COMMAND, LOG)}
        return {SOURCE: self.request.source.encode(), **compiler_files}

    def _publish_entry(self, files: dict[str, bytes], compile_seconds: float) -> None:
        manifest = self.request.make_manifest(self.identity, files, time.time(), compile_seconds)
        entry_files = {**files, entries.MANIFEST: layout.encode_checksummed_json(manifest)}
        try:
            if not self.is_writable:
                raise OSError("the directory is read-only")
            entries.publish_entries(self.cache_dir, [(entries.compute_entry_path(manifest), entry_files)])
        except OSError as error:
            lookup.unstored_binaries[self.request.key, self.settings] = files[entries.BINARY]
            logger.warning(
                "jitgemm: %s could not be stored in %s (%s), so each process will compile it again. "
                "List a writable directory first in JITGEMM_CACHE_DIR.",
                *(self.label, self.cache_dir, error),
            )

    def _record_failure(self, error: JitGemmError, build_directory: Path) -> JitGemmError:
        """Save the debug files, and the message for waiting processes. Return an error that names their directory."""

        def format_message(directory: Path) -> str:
            return f"Compiling {self.label} failed: {error}\nThe source, command and log are in {directory}"

        files, message = self._collect_debug_files(build_directory), format_message(self.failure_directory)
        is_toolchain_error = isinstance(error, ToolchainError)
        record = {"message": message, "toolchain_unfit": is_toolchain_error, "attempt": os.urandom(8).hex()}
        try:
            if not self.is_writable:
                raise PermissionError
            for name, content in {**files, FAILURE: layout.encode_checksummed_json(record)}.items():
                layout.write_atomically(self.cache_dir, self.failure_directory / name, content)
            return type(error)(message)
        except OSError:
            fallback_directory = Path(tempfile.mkdtemp(prefix="jitgemm-failed-"))
            shutil.copytree(build_directory, fallback_directory, symlinks=True, dirs_exist_ok=True)
            (fallback_directory / SOURCE).write_bytes(files[SOURCE])
            return type(error)(format_message(fallback_directory))


def _record_disk_hit(binary: bytes) -> BuildResult:
    counters.increment_counters(disk_hits=1)
    return BuildResult(binary, was_compiled=False)


def _is_complete_elf(binary: bytes) -> bool:
    """Detect truncation. AMD code objects and cubins are ELF64 files that end with their header tables."""
    if len(binary) < 64 or not binary.startswith(b"\x7fELF"):
        return False
    e_phoff, e_shoff, e_phentsize, e_phnum, e_shentsize, e_shnum = struct.unpack_from("<2Q6x4H", binary, 32)
    return max(e_phoff + e_phentsize * e_phnum, e_shoff + e_shentsize * e_shnum) <= len(binary)
