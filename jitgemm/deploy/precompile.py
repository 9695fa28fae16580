"""Finds the kernels that are missing from the cache, and compiles them."""

from collections.abc import Sequence

from jitgemm import settings
from jitgemm.cache import layout, lookup
from jitgemm.cache.entries import CompileRequest
from jitgemm.deploy.progress_bar import show_progress
from jitgemm.errors import JitGemmError
from jitgemm.jit import binaries
from jitgemm.problem.kernel import KernelSpec


def find_missing_kernels(kernels: Sequence[KernelSpec], may_compile: bool = True) -> list[KernelSpec]:
    """With `may_compile`, another toolchain's entry is a hit only if this machine cannot rebuild it."""
    cache_dirs = settings.get_settings().cache_dir
    return [kernel for kernel in kernels if not lookup.find_entry(CompileRequest(kernel), cache_dirs, may_compile)]


def compile_missing_kernels(kernels: Sequence[KernelSpec], jobs: int | None) -> set[KernelSpec]:
    """Ensure that all `kernels` are stored in the cache, or raise. Return those that this process compiled."""
    compiled_kernels: set[KernelSpec] = set()
    if not (missing_kernels := find_missing_kernels(kernels)):
        return compiled_kernels
    cache_dir = settings.get_settings().cache_dir[0]
    layout.require_writable(cache_dir)
    with show_progress(missing_kernels) as advance_progress:

        def record_result(kernel: KernelSpec, was_compiled: bool) -> None:
            advance_progress(kernel)
            if was_compiled:
                compiled_kernels.add(kernel)

        binaries.compile_kernels(missing_kernels, record_result, jobs)
    if unstored := find_missing_kernels(missing_kernels, may_compile=False):
        raise JitGemmError(
            f"{unstored[0].name} was compiled but could not be stored in {cache_dir}; check the free disk space"
        )
    return compiled_kernels
