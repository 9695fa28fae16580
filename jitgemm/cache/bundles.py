"""Exports and imports bundles. A bundle is a header line with a checksum, followed by a zip archive."""

import hashlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from jitgemm import settings
from jitgemm.cache import entries, layout, tuning_records
from jitgemm.cache.tuning_records import Records
from jitgemm.errors import JitGemmError

MAX_FILE_BYTES = 2**27
MAX_TOTAL_BYTES = 2**35

_MAGIC = b"jitgemm-bundle"
_HEADER = re.compile(_MAGIC + rb" (\d+) ([0-9a-f]{64})\n")
_ENTRY_MEMBER = re.compile(
    f"{layout.KERNELS}/({entries.ENTRY_PATH_PATTERN})/({'|'.join(map(re.escape, entries.FILES))})"
)
_RECORDS_MEMBER = "preferences.json"


@dataclass(frozen=True)
class BundleSummary:
    """Counts for an export or import. The field names are the keys of those commands' `--json` output."""

    entries: int
    already_present: int  # included in `entries`; always 0 for an export
    tuned: int
    banned: int


class _InvalidBundleError(Exception):
    """A bundle failed validation."""


def export_bundle(path: str | os.PathLike[str], target: str | None = None) -> BundleSummary:
    """Write the entries and tuning records of every cache directory to `path`. Overwrites only another bundle."""
    path, cache_dirs = Path(path), settings.get_settings().cache_dir
    if path.exists() and not _is_bundle_or_empty(path):
        raise ValueError(f"{path} exists and is not a bundle; specify another path, or delete the file first")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path.name}: the directory {path.parent} does not exist")
    all_entries = (entry for cache_dir in reversed(cache_dirs) for entry in entries.list_entries(cache_dir))
    selected_entries = {
        entries.get_entry_path(entry): entry for entry in all_entries if target in (None, entry.parts[-3])
    }
    records = tuning_records.load_records(cache_dirs)
    if not selected_entries and not any(records.values()):
        raise JitGemmError(f"the cache has no entries{f' for {target}' if target else ''}; run `jitgemm warm` first")
    staging_path = path.with_name(f".jitgemm-{os.urandom(8).hex()}")
    try:
        with staging_path.open("w+b") as file:
            entry_count = _write_bundle(file, selected_entries.values(), records)
        staging_path.replace(path)
    finally:
        staging_path.unlink(missing_ok=True)
    return _summarize_transfer(entry_count, 0, records)


def import_bundle(path: str | os.PathLike[str]) -> BundleSummary:
    """Add the bundle at `path` to the first cache directory. An invalid bundle leaves the cache unchanged."""
    with Path(path).open("rb") as file:
        return _import_stream(file, str(path))


def pack_entry(entry: Path) -> bytes:
    file = io.BytesIO()
    _write_bundle(file, [entry], {})
    return file.getvalue()


def unpack_entry(data: bytes) -> None:
    _import_stream(io.BytesIO(data), "the received entry")


def _is_bundle_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) in (b"", _MAGIC)


def _write_bundle(file: BinaryIO, entry_directories: Iterable[Path], records: Records) -> int:
    """Return the number of entries written."""
    archive_offset = file.write(_encode_header("0" * 64))
    entry_count = 0
    with zipfile.ZipFile(file, "w") as archive:

        def add_member(name: str, content: bytes) -> None:
            member = zipfile.ZipInfo(name)  # has a constant timestamp, so that bundles are reproducible
            member.external_attr = 0o644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)

        for entry in sorted(entry_directories, key=entries.get_entry_path):
            files, entry_path = entries.read_files(entry), entries.get_entry_path(entry)
            if corrupt_names := entries.find_corrupt_files(files, entry_path):
                if not (entry / entries.MANIFEST).exists():  # deleted concurrently
                    continue
                raise JitGemmError(
                    f"{entry / corrupt_names[0]} is corrupt; run `jitgemm cache prune`, then `jitgemm warm`"
                )
            for name, content in files.items():
                add_member(f"{layout.KERNELS}/{entry_path}/{name}", content)
            entry_count += 1
        if any(records.values()):
            add_member(_RECORDS_MEMBER, layout.encode_checksummed_json(records))
    file.seek(archive_offset)
    header = _encode_header(_hash_remaining_bytes(file))
    file.seek(0)
    file.write(header)
    return entry_count


def _import_stream(file: BinaryIO, description: str) -> BundleSummary:
    cache_dir = settings.get_settings().cache_dir[0]
    try:
        _validate_header(file)
        archive = zipfile.ZipFile(file)
        entry_paths, records = _validate_archive(archive)
    except (_InvalidBundleError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise JitGemmError(f"{description} cannot be imported, and nothing was changed: {error}") from None
    layout.require_writable(cache_dir)
    kernels_directory = layout.get_subdirectory(cache_dir, layout.KERNELS)
    new_paths = [path for path in entry_paths if entries.list_corrupt_files(kernels_directory / path)]
    entries.publish_entries(cache_dir, ((path, _read_entry_files(archive, path)) for path in new_paths))
    if records:
        tuning_records.add_records(cache_dir, records)
    return _summarize_transfer(len(entry_paths), len(entry_paths) - len(new_paths), records)


def _validate_header(file: BinaryIO) -> None:
    header = _HEADER.fullmatch(file.readline(128))
    if header is None:
        raise _InvalidBundleError("it has no bundle header; create a bundle with `jitgemm cache export`")
    if int(header[1]) != layout.FORMAT:
        raise _InvalidBundleError(
            f"it is in format {int(header[1])} and this jitgemm reads format {layout.FORMAT}; "
            "use the same release on both machines"
        )
    if _hash_remaining_bytes(file) != header[2].decode():
        raise _InvalidBundleError("its checksum does not match, so it is corrupt or truncated; copy or export it again")


def _validate_archive(archive: zipfile.ZipFile) -> tuple[list[str], Records]:
    """Return the entry paths and the tuning records in `archive`."""
    members = archive.infolist()
    sizes = [member.file_size for member in members]
    if max(sizes, default=0) > MAX_FILE_BYTES or sum(sizes) > MAX_TOTAL_BYTES:
        raise _InvalidBundleError(
            f"its uncompressed size exceeds {MAX_FILE_BYTES >> 20} MiB per file or {MAX_TOTAL_BYTES >> 30} GiB in total"
        )
    entry_paths: dict[str, None] = {}
    records: Records | None = {}
    for member in members:
        if member.filename == _RECORDS_MEMBER:
            records = tuning_records.parse_records(archive.read(member))
        elif match := _ENTRY_MEMBER.fullmatch(member.filename):
            entry_paths[match[1]] = None
        else:
            raise _InvalidBundleError(f"its member {member.filename!r} is not a valid cache path")
    if records is None:
        raise _InvalidBundleError(f"its {_RECORDS_MEMBER} is corrupt")
    for entry_path in entry_paths:
        if corrupt_names := entries.find_corrupt_files(_read_entry_files(archive, entry_path), entry_path):
            raise _InvalidBundleError(f"its {entry_path}/{corrupt_names[0]} is missing or corrupt")
    return list(entry_paths), records


def _read_entry_files(archive: zipfile.ZipFile, entry_path: str) -> dict[str, bytes]:
    files = {}
    for name in entries.FILES:
        with suppress(KeyError):
            files[name] = archive.read(f"{layout.KERNELS}/{entry_path}/{name}")
    return files


def _encode_header(sha256: str) -> bytes:
    return _MAGIC + f" {layout.FORMAT} {sha256}\n".encode()


def _hash_remaining_bytes(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(2**20):
        digest.update(chunk)
    return digest.hexdigest()


def _summarize_transfer(entry_count: int, already_present: int, records: Records) -> BundleSummary:
    ban_count = sum(is_banned for _, is_banned in records.get("banned", {}).values())
    return BundleSummary(entry_count, already_present, len(records.get("tuned", {})), ban_count)
