"""Prunes and clears the first cache directory. Deletes only names that jitgemm writes, and follows no symlink."""

import errno
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jitgemm import settings
from jitgemm.cache import entries, layout, listing, locks, tuning_records

STAGING_EXPIRY_SECONDS = 3600  # staging takes seconds at most, so an older path has no live writer

_HEX_NAME_PATTERN = "[0-9a-f]{32}"


@dataclass(frozen=True)
class CleanupResult:
    """The field names are the keys of `jitgemm cache prune --json` and `jitgemm cache clear --json`."""

    folder: Path
    entries: int
    bytes: int
    kept: int


def prune_cache(older_than_days: float | None = None, max_bytes: int | None = None) -> CleanupResult:
    """Delete corrupt entries, stale build files, entries over `older_than_days`, and the oldest beyond `max_bytes`."""
    for name, limit in (("age", older_than_days), ("size", max_bytes)):
        if limit is not None and not limit >= 0:
            raise ValueError(f"the {name} limit is {limit}; use 0 or more")
    cache_dir = settings.get_settings().cache_dir[0]
    min_created = time.time() - older_than_days * 86400 if older_than_days is not None else float("-inf")
    free_bytes = float("inf") if max_bytes is None else max_bytes
    newest_first = sorted(_list_removable_entries(cache_dir), key=lambda entry: entry.created or 0, reverse=True)
    evicted = []
    for entry in newest_first:
        if (
            _is_corrupt(entry.path)
            or (entry.created or 0) < min_created
            or (free_bytes := free_bytes - entry.bytes) < 0
        ):
            evicted.append(entry)
    return _evict_entries(cache_dir, evicted, kept_count=len(newest_first) - len(evicted))


def clear_cache(with_preferences: bool = False) -> CleanupResult:
    """Delete every entry. Tuning results and bans cannot be rebuilt, so they are deleted only `with_preferences`."""
    cache_dir = settings.get_settings().cache_dir[0]
    result = _evict_entries(cache_dir, _list_removable_entries(cache_dir), kept_count=0)
    for identity_path in _find_matching_paths(cache_dir, layout.TOOLCHAINS, rf"{_HEX_NAME_PATTERN}\.json"):
        identity_path.unlink(missing_ok=True)
    if with_preferences:
        for path in tuning_records.list_record_files(cache_dir):
            if not _traverses_symlink(cache_dir, path):
                path.unlink(missing_ok=True)
        settings.invalidate_caches()
    return result


def _list_removable_entries(cache_dir: Path) -> list[listing.Entry]:
    paths = entries.list_entries(cache_dir)
    return [listing.describe_entry(entry) for entry in paths if not _traverses_symlink(cache_dir, entry)]


def _is_corrupt(entry: Path) -> bool:
    """Raise OSError if a file exists but is unreadable, because its content may be valid."""
    corrupt_names = entries.list_corrupt_files(entry)
    for name in corrupt_names:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            (entry / name).read_bytes()
    return bool(corrupt_names)


def _evict_entries(cache_dir: Path, evicted: Sequence[listing.Entry], kept_count: int) -> CleanupResult:
    layout.require_writable(cache_dir)
    for entry in evicted:
        _remove_entry(cache_dir, entry.path)
    _remove_stale_build_files(cache_dir)
    return CleanupResult(cache_dir, len(evicted), sum(entry.bytes for entry in evicted), kept_count)


def _remove_stale_build_files(cache_dir: Path) -> None:
    for failure_directory in _find_matching_paths(cache_dir, layout.FAILURES, entries.ID_PATTERN):
        _remove_directory(failure_directory, entries.FAILURE_FILES)
    for lock_path in _find_matching_paths(cache_dir, layout.LOCKS, rf"{entries.ID_PATTERN}\.lock"):
        locks.remove_unheld_lock(lock_path)
    for staging_path in _find_matching_paths(cache_dir, layout.STAGING, _HEX_NAME_PATTERN):
        with suppress(FileNotFoundError):
            if time.time() - staging_path.stat().st_mtime > STAGING_EXPIRY_SECONDS:
                _remove_directory(staging_path, entries.FILES)
                if staging_path.is_file():
                    staging_path.unlink()


def _remove_entry(cache_dir: Path, entry: Path) -> None:
    directory = entry
    if entry.is_dir() and set(layout.list_directory(entry)) <= set(entries.FILES):
        with suppress(FileNotFoundError):  # the rename makes the removal atomic for readers
            directory = entry.rename(layout.create_staging_path(cache_dir))
    _remove_directory(directory, entries.FILES)
    _remove_directory(entry.parent, ())
    _remove_directory(entry.parent.parent, ())


def _remove_directory(directory: Path, file_names: Sequence[str]) -> None:
    """Delete `file_names` from `directory`, then `directory` if it is empty."""
    for name in file_names:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            (directory / name).unlink()
    try:
        directory.rmdir()
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ENOTDIR):
            raise


def _find_matching_paths(cache_dir: Path, subdirectory: str, pattern: str) -> Iterator[Path]:
    directory = layout.get_subdirectory(cache_dir, subdirectory)
    paths = (directory / name for name in layout.list_directory(directory) if re.fullmatch(pattern, name))
    return (path for path in paths if not _traverses_symlink(cache_dir, path))


def _traverses_symlink(cache_dir: Path, path: Path) -> bool:
    """Check only the components of `path` below `cache_dir`, which may itself be a symlink."""
    return path.resolve() != cache_dir.resolve() / path.relative_to(cache_dir)
