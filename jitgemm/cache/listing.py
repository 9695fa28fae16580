"""Read-only inspection of the cache: listing entries and verifying checksums."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from jitgemm import settings
from jitgemm.cache import entries, layout, tuning_records
from jitgemm.display import Table, TableDisplayMixin


@dataclass(frozen=True)
class Entry:
    target: str
    kernel: str
    path: Path
    bytes: int
    toolchain: dict[str, str] | None  # None if the manifest is corrupt
    created: float | None  # Unix time; None if the manifest is corrupt


class Listing(TableDisplayMixin, list[Entry]):
    def build_table(self) -> Table:
        rows = [
            (
                entry.target,
                entry.kernel,
                format_size(entry.bytes),
                f"{datetime.fromtimestamp(entry.created):%Y-%m-%d %H:%M}" if entry.created is not None else "",
                "; ".join(map(" ".join, entry.toolchain.items())) if entry.toolchain is not None else "(corrupt)",
            )
            for entry in self
        ]
        cache_dirs = dict.fromkeys(entry.path.parents[4] for entry in self) or settings.get_settings().cache_dir
        total_size = format_size(sum(entry.bytes for entry in self))
        title = f"{format_entry_count(len(self))}, {total_size}, in {', '.join(map(str, cache_dirs))}"
        return Table(title, ("target", "kernel", "size", "built", "toolchain"), rows)


@dataclass(frozen=True)
class VerificationResult:
    """The field names are the keys of `jitgemm cache verify --json`."""

    entries: int
    damaged: list[Path]  # files that are missing, unreadable or corrupt


def listing(target: str | None = None) -> Listing:
    """List the entries of every cache directory, optionally only those for `target`."""
    paths = (entry for cache_dir in settings.get_settings().cache_dir for entry in entries.list_entries(cache_dir))
    return Listing(describe_entry(entry) for entry in paths if target in (None, entry.parts[-3]))


def verify_cache() -> VerificationResult:
    """Check every stored file against its checksum."""
    entry_count, corrupt_paths = 0, []
    for cache_dir in settings.get_settings().cache_dir:
        for entry in entries.list_entries(cache_dir):
            entry_count += 1
            corrupt_paths += [entry / name for name in entries.list_corrupt_files(entry)]
        for path in tuning_records.list_record_files(cache_dir):
            if not tuning_records.parse_records(layout.read_file(path) or b""):
                corrupt_paths.append(path)
    return VerificationResult(entry_count, [path for path in corrupt_paths if not _was_deleted_concurrently(path)])


def describe_entry(entry: Path) -> Entry:
    manifest = entries.read_manifest(entry) or {}
    size = 0
    for name in entries.FILES:
        with suppress(OSError):
            size += (entry / name).stat().st_size
    return Entry(entry.parts[-3], entry.parts[-2], entry, size, manifest.get("toolchain"), manifest.get("created"))


def format_entry_count(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"


def format_size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"


def _was_deleted_concurrently(path: Path) -> bool:
    entry_or_record = path.parent if path.name in entries.FILES else path
    return entry_or_record.name not in layout.list_directory(entry_or_record.parent)
