"""Caches each compiler's identity under its fingerprint, so that a cache hit does not have to run the compiler."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jitgemm import settings
from jitgemm.backends import Compiler
from jitgemm.cache import layout
from jitgemm.errors import ToolchainError

Identity = dict[str, str]

_fingerprints: dict[Compiler, str] = {}
_identities: dict[str, Identity] = {}  # by fingerprint
_unusable_fingerprints: set[str] = set()
_query_lock = threading.Lock()  # concurrent builds share one query
settings.register_invalidation_callback(_fingerprints.clear)


def get_cached_identity(compiler: Compiler, cache_dirs: Sequence[Path]) -> Identity | None:
    """Return the identity from memory or disk. Starts no process, reads no header and writes no file."""
    fingerprint = _get_fingerprint(compiler)
    if fingerprint not in _identities:
        records = (layout.read_record(_get_record_path(cache_dir, fingerprint)) for cache_dir in cache_dirs)
        if record := next(filter(None, records), None):
            _identities[fingerprint] = record
    return _identities.get(fingerprint)


def query_identity(
    compiler: Compiler, cache_dirs: Sequence[Path], cancel_event: threading.Event | None = None
) -> Identity:
    """Query `compiler` unless its identity is cached, and store the result on disk. Raises ToolchainError."""
    with _query_lock:
        _fingerprints.pop(compiler, None)  # a stale fingerprint would store a new binary under the old identity
        fingerprint = _get_fingerprint(compiler)
        identity = get_cached_identity(compiler, cache_dirs) or compiler.get_identity(cancel_event)
        _identities[fingerprint] = identity
        record_path = _get_record_path(cache_dirs[0], fingerprint)
        if layout.read_record(record_path) != identity and layout.is_writable(cache_dirs[0]):
            with suppress(OSError):
                layout.write_atomically(cache_dirs[0], record_path, layout.encode_checksummed_json(identity))
    return identity


def try_query_identity(compiler: Compiler, cache_dirs: Sequence[Path]) -> Identity | None:
    """Return None if `compiler` is unusable. Failures are memoized, so lookups query each compiler at most once."""
    identity = get_cached_identity(compiler, cache_dirs)
    if identity is None and _get_fingerprint(compiler) not in _unusable_fingerprints:
        try:
            return query_identity(compiler, cache_dirs)
        except ToolchainError:
            _unusable_fingerprints.add(_get_fingerprint(compiler))
    return identity


def _reset_after_fork() -> None:
    global _query_lock
    _query_lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_after_fork)


def _get_fingerprint(compiler: Compiler) -> str:
    fingerprint = _fingerprints.get(compiler)
    if fingerprint is None:
        content = compiler.compute_fingerprint().encode(errors="surrogateescape")
        fingerprint = _fingerprints[compiler] = layout.compute_sha256(content)[:32]
    return fingerprint


def _get_record_path(cache_dir: Path, fingerprint: str) -> Path:
    return layout.get_subdirectory(cache_dir, layout.TOOLCHAINS) / f"{fingerprint}.json"
