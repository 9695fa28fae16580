"""Distributes compiles across the ranks of a torch.distributed job, with no shared file system."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from jitgemm import backends, settings
from jitgemm.cache import identities, layout
from jitgemm.deploy import precompile
from jitgemm.errors import JitGemmError, ToolchainError
from jitgemm.jit import binaries
from jitgemm.jit.progress import logger
from jitgemm.problem.kernel import KernelSpec

_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
_MAX_SERIAL_COMPILES = 64  # exceeds any rank's share, so that compile_timeout expires before the group's


@dataclass(frozen=True)
class _RankState:
    """One rank's cache state. Ranks may require different kernels, as in pipeline parallelism."""

    cached: list[KernelSpec]
    missing: list[KernelSpec]
    compilable: list[KernelSpec]


def share_compiles(kernels: Sequence[KernelSpec], jobs: int | None) -> tuple[set[KernelSpec], set[KernelSpec]]:
    """Every rank must call this. Returns the kernels that this rank compiled, and those it received."""
    missing = precompile.find_missing_kernels(kernels)
    cached = [kernel for kernel in kernels if kernel not in missing]
    state = _RankState(cached, missing, list(filter(_can_compile_kernel, missing)))
    with _create_gloo_group() as group:
        providers = _assign_providers(_gather_objects(state, group))
        assigned = [kernel for kernel, rank in providers.items() if rank == dist.get_rank()]
        payload: dict[KernelSpec, bytes] | str
        try:
            compiled = precompile.compile_missing_kernels(assigned, jobs)
            payload = {kernel: binaries.export_entry(kernel) for kernel in assigned}
        except (JitGemmError, ValueError, OSError) as error:  # send the error, or the other ranks would block
            payload = f"on rank {dist.get_rank()}: {error}"
        payloads = _gather_objects(payload, group)

    entries = {kernel: entry for payload in payloads if isinstance(payload, dict) for kernel, entry in payload.items()}
    received = {kernel for kernel in missing if kernel in entries and kernel not in assigned}
    for kernel in received:
        binaries.import_entry(entries[kernel])
    if failure := next((payload for payload in payloads if isinstance(payload, str)), None):
        raise JitGemmError(failure)
    return compiled, received


def _assign_providers(states: list[_RankState]) -> dict[KernelSpec, int]:
    """Assign each missing kernel to a rank that has it cached, or else to the least loaded rank that can compile it."""
    providers: dict[KernelSpec, int] = {}
    compile_counts: Counter[int] = Counter()
    for requesting_rank, state in enumerate(states):
        for kernel in (kernel for kernel in state.missing if kernel not in providers):
            cached_ranks = [rank for rank, other in enumerate(states) if kernel in other.cached]
            capable_ranks = [rank for rank, other in enumerate(states) if kernel in other.compilable]
            if cached_ranks:
                providers[kernel] = cached_ranks[0]
                continue
            # If no rank can compile it, the requesting rank tries, so that its error names the missing toolchain.
            providers[kernel] = min(capable_ranks or [requesting_rank], key=compile_counts.__getitem__)
            compile_counts[providers[kernel]] += 1
    return providers


def _can_compile_kernel(kernel: KernelSpec) -> bool:
    cache_directories = settings.get_settings().cache_dir
    try:
        identities.query_identity(backends.get_toolchain(kernel.target).find_compiler(kernel), cache_directories)
    except ToolchainError:
        return False
    return layout.is_writable(cache_directories[0])


@contextmanager
def _create_gloo_group() -> Iterator[Any]:
    """A separate CPU process group: the program's group may use GPUs and a timeout shorter than a compile."""
    timeout = timedelta(seconds=_MAX_SERIAL_COMPILES * settings.get_settings().compile_timeout)
    owns_default_group = not dist.is_initialized()
    try:
        if owns_default_group:
            logger.warning("jitgemm: waiting for the job's other ranks, to share the compiles")
            dist.init_process_group("gloo", timeout=_RENDEZVOUS_TIMEOUT)
        group = dist.new_group(backend="gloo", timeout=timeout)
    except (RuntimeError, ValueError) as error:
        raise JitGemmError(f"cannot reach the other ranks ({error}); run under torchrun, or disable sharing") from None
    try:
        yield group
    finally:
        dist.destroy_process_group(None if owns_default_group else group)


def _gather_objects[T](value: T, group: Any) -> list[T]:
    values = [value] * dist.get_world_size(group)
    try:
        dist.all_gather_object(values, value, group=group)
    except RuntimeError as error:
        raise JitGemmError(f"another rank exited ({error}); this rank's kernels are cached, so run again") from None
    return values
