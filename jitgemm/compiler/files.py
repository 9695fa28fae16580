"""Names of a compile's output files, file fingerprints, and error extraction from compiler logs."""

import os
from collections.abc import Iterable

SOURCE = "source.txt"
COMMAND = "command.txt"
LOG = "log.txt"

_MAX_ERROR_LINES = 12
_MAX_LINE_LENGTH = 300


def fingerprint_files(paths: Iterable[str | os.PathLike[str]]) -> str:
    """Return a string that changes when any file in `paths` does. The ctime detects edits that preserve the mtime."""
    lines = []
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116  (constructing a Path for each CK header would double the time)
        except OSError:
            continue
        lines.append(f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return "\n".join(lines)


def extract_errors(log: str) -> str:
    """Return a truncated excerpt of `log` that starts at its first error."""
    lines = log.strip().splitlines()
    start = next((index for index, line in enumerate(lines) if "error" in line.lower()), 0)
    return "\n".join(line[:_MAX_LINE_LENGTH] for line in lines[start : start + _MAX_ERROR_LINES])
