"""Format 1: the directory layout of a cache, checksummed JSON records and atomic writes."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from jitgemm.errors import JitGemmError

FORMAT = 1

KERNELS = "kernels"  # <target>/<kernel>/<key>-<toolchain>/: one directory per entry
TOOLCHAINS = "toolchains"  # <fingerprint>.json: the identity of the compiler with that fingerprint
PREFERENCES = "preferences"  # <random>.json: tuning results and bans
FAILURES = "failures"  # <key>-<toolchain>/: the output of the last failed compile
LOCKS = "locks"  # <key>-<toolchain>.lock: exists during a build
STAGING = "staging"  # <random>: files and directories not yet renamed to their destination


def get_subdirectory(cache_dir: Path, name: str) -> Path:
    return cache_dir / f"v{FORMAT}/{name}"


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def hash_json(value: Any) -> str:
    """Return the first 128 bits of the SHA-256 of the canonical JSON of `value`."""
    return compute_sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())[:32]


def encode_checksummed_json(record: dict[str, Any]) -> bytes:
    return json.dumps({**record, "checksum": hash_json(record)}, indent=1).encode() + b"\n"


def decode_checksummed_json(content: bytes) -> dict[str, Any] | None:
    """Return None if `content` is corrupt."""
    try:
        record = json.loads(content)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and record.pop("checksum", None) == hash_json(record) else None


def read_file(path: str | Path) -> bytes | None:
    """Return None on any OSError: an unreadable file is a cache miss."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (constructing a Path takes as long as the read)
            return file.read()
    except OSError:
        return None


def read_record(path: Path) -> dict[str, Any] | None:
    return decode_checksummed_json(read_file(path) or b"")


def list_directory(directory: Path, prefix: str = "") -> list[str]:
    try:
        names = os.listdir(directory)  # noqa: PTH208  (constructing thousands of Paths is slow)
    except OSError:
        return []
    return sorted([name for name in names if name.startswith(prefix)])


def is_writable(cache_dir: Path) -> bool:
    """Return whether entries can be added to `cache_dir`, without writing to it."""
    ancestor = get_subdirectory(cache_dir, KERNELS)
    while not os.access(ancestor, os.F_OK):
        ancestor = ancestor.parent
    # Root passes os.access regardless of the mode bits, but `chmod -w` must make a cache read-only for root too.
    return os.access(ancestor, os.W_OK | os.X_OK) and ancestor.is_dir() and bool(ancestor.stat().st_mode & 0o222)


def require_writable(cache_dir: Path) -> None:
    if not is_writable(cache_dir):
        raise JitGemmError(
            f"the cache {cache_dir} cannot be written; list a writable directory first in JITGEMM_CACHE_DIR"
        )


def create_staging_path(cache_dir: Path) -> Path:
    """Return an unused path on the cache's file system. tempfile is unsuitable because it ignores the umask."""
    staging_directory = get_subdirectory(cache_dir, STAGING)
    staging_directory.mkdir(parents=True, exist_ok=True)
    return staging_directory / os.urandom(16).hex()


def write_atomically(cache_dir: Path, path: Path, content: bytes) -> None:
    """Replace `path` by a rename, so that no reader sees a partial file."""
    staging_path = create_staging_path(cache_dir)
    try:
        with staging_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        path.parent.mkdir(parents=True, exist_ok=True)
        staging_path.replace(path)
    finally:
        staging_path.unlink(missing_ok=True)
