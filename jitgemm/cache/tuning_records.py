"""Stores tuning results and bans in the cache.

Each record has a timestamp, and conflicts are resolved by last-write-wins. A writer merges the existing files into a
new file before it deletes them, so concurrent writers lose no record and need no lock.
"""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jitgemm import settings
from jitgemm.cache import layout

Records = dict[str, dict[str, list[Any]]]  # records[section][key] = [timestamp in nanoseconds, value]

_VALUE_TYPES = {"tuned": str, "banned": bool}  # by section


def store_tuning_results(instance_names: Mapping[str, str]) -> None:
    """Store tuning results. `instance_names` maps each tuning key to its fastest instance."""
    _store_values("tuned", instance_names)


def ban_instance(name: str) -> None:
    _store_values("banned", {name: True})


def unban_instance(name: str) -> None:
    """Store a record that overrides a ban in any cache directory, including a read-only one."""
    if name in settings.get_settings().ban:
        raise ValueError(f"{name} is banned by JITGEMM_BAN; remove it from that setting")
    _store_values("banned", {name: False})


def load_records(cache_dirs: Sequence[Path]) -> Records:
    return _merge_records(records for cache_dir in cache_dirs for records in _read_record_files(cache_dir).values())


def parse_records(content: bytes) -> Records | None:
    """Return None if `content` is corrupt."""
    records = layout.decode_checksummed_json(content)
    if records is None or not all(isinstance(records.get(section), dict) for section in _VALUE_TYPES):
        return None
    is_valid = all(
        isinstance(record, list) and list(map(type, record)) == [int, value_type]
        for section, value_type in _VALUE_TYPES.items()
        for record in records[section].values()
    )
    return records if is_valid else None


def add_records(cache_dir: Path, records: Records) -> None:
    layout.require_writable(cache_dir)
    existing_files = _read_record_files(cache_dir)
    merged = _merge_records([*existing_files.values(), records])
    # File names are never reused; otherwise a slow writer could delete a new file instead of the one that it merged.
    path = layout.get_subdirectory(cache_dir, layout.PREFERENCES) / f"{layout.create_staging_path(cache_dir).name}.json"
    layout.write_atomically(cache_dir, path, layout.encode_checksummed_json(merged))
    for superseded_path in existing_files:
        superseded_path.unlink(missing_ok=True)
    settings.invalidate_caches()


def list_record_files(cache_dir: Path) -> list[Path]:
    directory = layout.get_subdirectory(cache_dir, layout.PREFERENCES)
    return [directory / name for name in layout.list_directory(directory) if re.fullmatch(r"[0-9a-f]{32}\.json", name)]


def _store_values(section: str, values: Mapping[str, Any]) -> None:
    if not all(isinstance(key, str) and isinstance(value, _VALUE_TYPES[section]) for key, value in values.items()):
        raise TypeError(f"instance names and tuning keys must be strings; got {dict(values)!r}")
    cache_dirs = settings.get_settings().cache_dir
    # The timestamp must exceed every stored one, even under clock skew between machines.
    timestamp = max([time.time_ns(), *(stored + 1 for stored, _ in load_records(cache_dirs)[section].values())])
    add_records(cache_dirs[0], {section: {key: [timestamp, value] for key, value in values.items()}})


def _read_record_files(cache_dir: Path) -> dict[Path, Records]:
    contents: dict[Path, bytes | None] = {}
    # List again after reading, because a concurrent writer may have replaced a file.
    while unread_paths := [path for path in list_record_files(cache_dir) if path not in contents]:
        contents |= {path: layout.read_file(path) for path in unread_paths}
    records_by_path = {}
    for path, content in contents.items():
        if records := parse_records(content or b""):
            records_by_path[path] = records
        elif content is not None or path in list_record_files(cache_dir):
            import logging

            logging.getLogger("jitgemm").warning(
                "jitgemm: %s is corrupt or unreadable, so its tuning results and bans are ignored. "
                "Restore the file, or delete it and recreate them.",
                path,
            )
    return records_by_path


def _merge_records(record_sets: Iterable[Records]) -> Records:
    merged: Records = {section: {} for section in _VALUE_TYPES}
    for records in record_sets:
        for section, latest in merged.items():
            for key, record in records.get(section, {}).items():
                latest[key] = max(record, latest.get(key, record))
    return merged
