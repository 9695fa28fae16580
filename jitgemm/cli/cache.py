"""`jitgemm cache`: inspect, verify, prune and transfer the kernel cache."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jitgemm.cache import layout, listing
from jitgemm.cache.listing import format_entry_count, format_size
from jitgemm.cli.options import JsonOption
from jitgemm.targets import get_target

if TYPE_CHECKING:
    from jitgemm.cache.bundles import BundleSummary
    from jitgemm.cache.cleanup import CleanupResult

app = typer.Typer(help="Inspect, verify, prune and transfer the kernel cache.", no_args_is_help=True)

TargetOption = Annotated[str | None, typer.Option(help="Only this target's entries.")]


@app.command("list")
def list_entries(target: TargetOption = None, as_json: JsonOption = False) -> None:
    """List the entries of every cache directory."""
    entries = listing.listing(target and get_target(target).name)
    _print_result([asdict(entry) for entry in entries], str(entries), as_json)


@app.command("verify")
def verify_cache(as_json: JsonOption = False) -> None:
    """Check every file against its checksum. Exits with 1 if any is corrupt."""
    result = listing.verify_cache()
    lines = [f"corrupt: {path}" for path in result.damaged]
    summary = "; ".join(dict.fromkeys(map(_describe_repair, result.damaged))) or "no corrupt files"
    _print_result(
        asdict(result), "\n".join([*lines, f"Checked {format_entry_count(result.entries)}: {summary}."]), as_json
    )
    if result.damaged:
        raise typer.Exit(1)


@app.command("prune")
def prune_cache(
    older_than: Annotated[
        float | None, typer.Option(metavar="DAYS", help="Also delete entries older than DAYS.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Also evict the oldest down to SIZE (500M).")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Delete corrupt entries and the files of failed or killed builds from the first cache directory."""
    from jitgemm.cache import cleanup

    removal = cleanup.prune_cache(older_than, None if max_size is None else _parse_byte_size(max_size))
    _print_result(asdict(removal), f"{_format_removal(removal)}; {removal.kept} kept.", as_json)


@app.command("clear")
def clear_cache(
    preferences: Annotated[bool, typer.Option("--preferences", help="Also tuning results and bans.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete every entry from the first cache directory."""
    from jitgemm.cache import cleanup

    removal = cleanup.clear_cache(with_preferences=preferences)
    records_status = "were deleted too" if preferences else "were kept"
    _print_result(asdict(removal), f"{_format_removal(removal)}. Tuning results and bans {records_status}.", as_json)


@app.command("export")
def export_bundle(bundle: Path, target: TargetOption = None, as_json: JsonOption = False) -> None:
    """Write the entries, tuning results and bans to one checksummed file."""
    from jitgemm.cache import bundles

    transfer = bundles.export_bundle(bundle, target and get_target(target).name)
    _print_result(asdict(transfer), f"Exported {_format_transfer(transfer)} to {bundle}.", as_json)


@app.command("import")
def import_bundle(bundle: Path, as_json: JsonOption = False) -> None:
    """Add a bundle to the first cache directory. A corrupt bundle leaves the cache unchanged."""
    from jitgemm.cache import bundles

    transfer = bundles.import_bundle(bundle)
    present_suffix = (
        f" ({format_entry_count(transfer.already_present)} already present)" if transfer.already_present else ""
    )
    _print_result(asdict(transfer), f"Imported {_format_transfer(transfer)}{present_suffix}.", as_json)


def _print_result(value: Any, text: str, as_json: bool) -> None:
    print(json.dumps(value, indent=2, default=str) if as_json else text)


def _describe_repair(corrupt_path: Path) -> str:
    if corrupt_path.parent.name == layout.PREFERENCES:
        return "restore the file of tuning results and bans, or delete it and recreate them"
    return "`jitgemm cache prune` deletes corrupt entries, and `jitgemm warm` rebuilds them"


def _format_removal(removal: "CleanupResult") -> str:
    return f"Deleted {format_entry_count(removal.entries)} ({format_size(removal.bytes)}) from {removal.folder}"


def _format_transfer(transfer: "BundleSummary") -> str:
    records_suffix = (
        f", tuning results: {transfer.tuned}, bans: {transfer.banned}" if transfer.tuned or transfer.banned else ""
    )
    return format_entry_count(transfer.entries) + records_suffix


def _parse_byte_size(size: str) -> int:
    # A number without a unit is rejected: read as bytes, `--max-size 500` would empty the cache.
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])(?:I?B)?|B)", size.strip().upper())
    if not match:
        raise ValueError(f"--max-size is {size!r}; use a number and a unit, such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))
