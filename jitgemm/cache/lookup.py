"""Selects the cache entry for a compile request. This is the code path of a cache hit."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jitgemm import backends, settings
from jitgemm.cache import entries, identities, layout
from jitgemm.cache.entries import CompileRequest
from jitgemm.cache.identities import Identity
from jitgemm.errors import ToolchainError

# Build results that `find_entry` cannot return, by request key and settings, so that a process builds each only once.
unstored_binaries: dict[tuple[str, settings.Settings], bytes] = {}
settings.register_invalidation_callback(unstored_binaries.clear)


class CacheHit(NamedTuple):
    entry: Path
    binary: bytes


def find_entry(request: CompileRequest, cache_dirs: Sequence[Path], may_compile: bool) -> CacheHit | None:
    """Return the local toolchain's entry. Fall back to another toolchain's if a rebuild is forbidden or impossible."""
    # A read-only cache disables rebuilding, because every process would repeat it.
    if may_compile and layout.is_writable(cache_dirs[0]):
        identity = _get_local_identity(request, cache_dirs, identities.get_cached_identity)
        if identity is None and _list_candidates(request, cache_dirs):
            identity = _get_local_identity(request, cache_dirs, identities.try_query_identity)
        if identity is not None:
            return _read_first_valid(_list_toolchain_entries(request, cache_dirs, identity), entries.FILES)
    candidates = _list_candidates(request, cache_dirs)
    identity = _get_local_identity(request, cache_dirs, identities.get_cached_identity) if len(candidates) > 1 else None
    local_entries = _list_toolchain_entries(request, cache_dirs, identity) if identity else []
    return _read_first_valid(local_entries, entries.REQUIRED_FILES) or _read_newest_valid(candidates)


def find_entry_of_any_toolchain(request: CompileRequest, cache_dirs: Sequence[Path]) -> CacheHit | None:
    return _read_newest_valid(_list_candidates(request, cache_dirs))


def _get_local_identity(
    request: CompileRequest,
    cache_dirs: Sequence[Path],
    get_identity: Callable[[backends.Compiler, Sequence[Path]], Identity | None],
) -> Identity | None:
    try:
        return get_identity(backends.get_toolchain(request.kernel.target).find_compiler(request.kernel), cache_dirs)
    except ToolchainError:
        return None


def _list_toolchain_entries(request: CompileRequest, cache_dirs: Sequence[Path], identity: Identity) -> list[Path]:
    return [request.get_kernel_directory(cache_dir) / request.make_entry_id(identity) for cache_dir in cache_dirs]


def _list_candidates(request: CompileRequest, cache_dirs: Sequence[Path]) -> list[Path]:
    """Return the entries with the key of `request`, from all toolchains."""
    directories = map(request.get_kernel_directory, cache_dirs)
    return [directory / name for directory in directories for name in layout.list_directory(directory, request.key)]


def _read_newest_valid(candidates: list[Path]) -> CacheHit | None:
    if len(candidates) > 1:
        candidates = sorted(candidates, key=lambda entry: -(entries.read_manifest(entry) or {"created": 0})["created"])
    return _read_first_valid(candidates, entries.REQUIRED_FILES)


def _read_first_valid(candidates: list[Path], required_files: Sequence[str]) -> CacheHit | None:
    for entry in candidates:
        if binary := entries.read_binary(entry, required_files):
            return CacheHit(entry, binary)
    return None
