"""Gets a kernel's binary from the cache, or from the compiler on a miss.

Modules that only a miss needs are imported lazily, to minimize the latency of a process's first cache hit.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import TYPE_CHECKING

from jitgemm import counters
from jitgemm.cache import lookup
from jitgemm.cache.entries import CompileRequest
from jitgemm.errors import CacheMissError
from jitgemm.problem.kernel import KernelSpec
from jitgemm.settings import Settings, get_settings

if TYPE_CHECKING:
    from concurrent.futures import Future

_COMPILE_FORBIDDEN = " and JITGEMM_ON_MISS is 'error'"


def get_or_compile_binary(kernel: KernelSpec) -> bytes:
    """On a miss, compile `kernel`, or raise CacheMissError if `on_miss` is "error"."""
    request, settings = CompileRequest(kernel), get_settings()
    if binary := _find_binary(request, settings):
        return binary
    if settings.on_miss == "error":
        raise _create_miss_error(request, settings, _COMPILE_FORBIDDEN)
    from jitgemm.jit import jobs, progress

    [(_, result)] = jobs.run_jobs([request], settings, 1, progress.create_reporter)
    return result.binary


def get_cached_binary(kernel: KernelSpec) -> bytes | None:
    """Return None on a miss, without compiling."""
    return _find_binary(CompileRequest(kernel), get_settings())


def compile_in_background(kernel: KernelSpec) -> "Future[bytes]":
    """Return without blocking. A failure is logged once and set on the future, which is invalid in a forked child."""
    from concurrent.futures import Future

    from jitgemm.jit import jobs

    request, settings = CompileRequest(kernel), get_settings()
    future: Future[bytes] = Future()
    if binary := _find_binary(request, settings):
        future.set_result(binary)
    elif settings.on_miss == "error":
        future.set_exception(_create_miss_error(request, settings, _COMPILE_FORBIDDEN))
    else:
        return jobs.start_background_job(request, settings)
    return future


def compile_kernels(
    kernels: Iterable[KernelSpec], on_done: Callable[[KernelSpec, bool], None] | None = None, jobs: int | None = None
) -> dict[KernelSpec, bytes]:
    """Compile the uncached `kernels` in parallel, regardless of `on_miss`. The first failure cancels the others.

    `on_done(kernel, was_compiled)` is called in this thread for each kernel, and disables the progress messages.
    `jobs` can lower the concurrency limit that cores and memory determine.
    """
    if jobs is not None and jobs < 1:
        raise ValueError(f"jobs is {jobs}; use 1 or more")
    settings = get_settings()
    requests = [CompileRequest(kernel) for kernel in dict.fromkeys(kernels)]
    binaries = {}

    def record_result(request: CompileRequest, binary: bytes, was_compiled: bool) -> None:
        binaries[request.kernel] = binary
        if on_done:
            on_done(request.kernel, was_compiled)

    for request in requests:
        if binary := _read_from_disk(request, settings, may_compile=True):
            record_result(request, binary, was_compiled=False)
    if missing := [request for request in requests if request.kernel not in binaries]:
        from jitgemm.jit import limits, progress
        from jitgemm.jit.jobs import run_jobs

        create_reporter = progress.ProgressReporter if on_done else progress.create_reporter
        max_concurrency = jobs or limits.get_job_limit(high_memory=False)
        with closing(run_jobs(missing, settings, max_concurrency, create_reporter)) as results:
            for request, result in results:
                record_result(request, *result)
    return {request.kernel: binaries[request.kernel] for request in requests}


def export_entry(kernel: KernelSpec) -> bytes:
    """Return a bundle that contains only the entry of `kernel`, for `import_entry` on another machine."""
    from jitgemm.cache import bundles

    request, settings = CompileRequest(kernel), get_settings()
    hit = lookup.find_entry(request, settings.cache_dir, may_compile=False)
    if hit is None:
        raise _create_miss_error(request, settings)
    return bundles.pack_entry(hit.entry)


def import_entry(data: bytes) -> None:
    from jitgemm.cache import bundles

    bundles.unpack_entry(data)


def _find_binary(request: CompileRequest, settings: Settings) -> bytes | None:
    binary = _read_from_disk(request, settings, may_compile=settings.on_miss != "error")
    return binary or lookup.unstored_binaries.get((request.key, settings))


def _read_from_disk(request: CompileRequest, settings: Settings, may_compile: bool) -> bytes | None:
    hit = lookup.find_entry(request, settings.cache_dir, may_compile)
    if hit is None:
        return None
    counters.increment_counters(disk_hits=1)
    return hit.binary


def _create_miss_error(request: CompileRequest, settings: Settings, context: str = "") -> CacheMissError:
    from jitgemm.cache import misses

    kernel, search_path = request.kernel, os.pathsep.join(map(str, settings.cache_dir))
    reason = misses.explain_miss(request, settings.cache_dir)
    return CacheMissError(f"{kernel.name} for {kernel.target} is not in the cache ({search_path}){context}: {reason}.")
