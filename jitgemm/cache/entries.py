"""Cache entries. An entry holds one kernel's binary from one toolchain, and a manifest with its checksums."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jitgemm import backends
from jitgemm.cache import layout
from jitgemm.compiler import source
from jitgemm.compiler.files import COMMAND, LOG, SOURCE
from jitgemm.problem.kernel import KernelSpec

MANIFEST = "entry.json"
BINARY = "kernel.bin"
FILES = (BINARY, SOURCE, COMMAND, LOG, MANIFEST)  # a repair replaces them in this order, the manifest last
REQUIRED_FILES = (BINARY, MANIFEST)  # the others are for debugging
FAILURE = "failure.json"
FAILURE_FILES = (SOURCE, COMMAND, LOG, FAILURE)

ID_PATTERN = "[0-9a-f]{32}-[0-9a-f]{32}"
ENTRY_PATH_PATTERN = f"[a-z0-9]{{1,32}}/[A-Za-z0-9_]{{1,250}}/{ID_PATTERN}"

Manifest = dict[str, Any]

_MANIFEST_FIELD_TYPES: dict[str, Any] = {
    **dict.fromkeys(("target", "kernel", "template"), str),
    **dict.fromkeys(("constants", "toolchain", "sha256"), dict),
    **dict.fromkeys(("created", "compile_seconds"), (int, float)),
    "flags": list,
}


class CompileRequest:
    """Every input that determines a kernel's binary, except the toolchain."""

    def __init__(self, kernel: KernelSpec) -> None:
        self.kernel = kernel
        self.source = source.render_source(kernel)
        self.source_sha256 = layout.compute_sha256(self.source.encode())
        self.flags = list(backends.get_toolchain(kernel.target).get_compiler_flags(kernel))
        self.key = _compute_key(kernel.target, self.flags, self.source_sha256)

    def get_kernel_directory(self, cache_dir: Path) -> Path:
        """Return the parent directory of all entries with this kernel's target and name."""
        return layout.get_subdirectory(cache_dir, f"{layout.KERNELS}/{self.kernel.target}/{self.kernel.name}")

    def make_entry_id(self, identity: Mapping[str, str]) -> str:
        return f"{self.key}-{layout.hash_json(identity)}"

    def make_manifest(
        self, identity: Mapping[str, str], files: Mapping[str, bytes], created: float, compile_seconds: float
    ) -> Manifest:
        return {
            "target": self.kernel.target,
            "kernel": self.kernel.name,
            "template": self.kernel.template,
            "constants": {name: int(value) for name, value in self.kernel.constants},
            "flags": self.flags,
            "toolchain": dict(identity),
            "sha256": {name: layout.compute_sha256(content) for name, content in files.items()},
            "created": created,
            "compile_seconds": round(compile_seconds, 3),
        }


def compute_entry_path(manifest: Manifest) -> str:
    """Return the path, relative to `kernels/`, of the entry that `manifest` describes."""
    key = _compute_key(manifest["target"], manifest["flags"], manifest["sha256"].get(SOURCE))
    return f"{manifest['target']}/{manifest['kernel']}/{key}-{layout.hash_json(manifest['toolchain'])}"


def get_entry_path(entry: Path) -> str:
    """Return the path of `entry` relative to `kernels/`."""
    return "/".join(entry.parts[-3:])


def read_manifest(entry: Path) -> Manifest | None:
    return _parse_manifest(layout.read_file(f"{entry}/{MANIFEST}"), get_entry_path(entry))


def read_files(entry: Path, names: Sequence[str] = FILES) -> dict[str, bytes]:
    contents = {name: layout.read_file(f"{entry}/{name}") for name in names}
    return {name: content for name, content in contents.items() if content is not None}


def read_binary(entry: Path, required_files: Sequence[str] = FILES) -> bytes | None:
    """Return None if any of `required_files` is missing or corrupt."""
    files = read_files(entry, required_files)
    return None if find_corrupt_files(files, get_entry_path(entry), required_files) else files[BINARY]


def list_corrupt_files(entry: Path) -> list[str]:
    return find_corrupt_files(read_files(entry), get_entry_path(entry))


def find_corrupt_files(files: Mapping[str, bytes], entry_path: str, required_files: Sequence[str] = FILES) -> list[str]:
    """Return the names in `required_files` that are missing from `files` or do not match their checksum."""
    manifest = _parse_manifest(files.get(MANIFEST), entry_path)
    if manifest is None:
        return [MANIFEST]
    valid_names = {
        name for name, content in files.items() if layout.compute_sha256(content) == manifest["sha256"].get(name)
    }
    return [name for name in required_files if name != MANIFEST and name not in valid_names]


def list_entries(cache_dir: Path) -> Iterator[Path]:
    kernels_directory = layout.get_subdirectory(cache_dir, layout.KERNELS)
    for target in layout.list_directory(kernels_directory):
        for kernel_name in layout.list_directory(kernels_directory / target):
            for entry_id in layout.list_directory(kernels_directory / target / kernel_name):
                entry_path = f"{target}/{kernel_name}/{entry_id}"
                entry = kernels_directory / entry_path
                if re.fullmatch(ENTRY_PATH_PATTERN, entry_path) and set(FILES) & set(layout.list_directory(entry)):
                    yield entry


def publish_entries(cache_dir: Path, entries: Iterable[tuple[str, Mapping[str, bytes]]]) -> None:
    """Add `entries`, which are (entry path, files) pairs. All are staged before the first is renamed atomically."""
    import shutil

    staging_directories = {}
    try:
        for entry_path, files in entries:
            directory = staging_directories[entry_path] = layout.create_staging_path(cache_dir)
            directory.mkdir()
            for name, content in files.items():
                (directory / name).write_bytes(content)
        for entry_path, directory in staging_directories.items():
            _commit_entry(directory, layout.get_subdirectory(cache_dir, layout.KERNELS) / entry_path)
    finally:
        for directory in staging_directories.values():
            shutil.rmtree(directory, ignore_errors=True)


def _commit_entry(staging_directory: Path, entry: Path) -> None:
    """Rename `staging_directory` to `entry`. If `entry` exists, keep it when valid and repair it when corrupt."""
    for remaining_retries in reversed(range(3)):
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            if not entry.is_dir():
                staging_directory.rename(entry)
            elif list_corrupt_files(entry):
                for name in filter(lambda name: (staging_directory / name).exists(), FILES):
                    (staging_directory / name).replace(entry / name)
            return
        except OSError:  # a race with another builder, or with `prune` removing the empty parent directory
            if not remaining_retries:
                raise


def _parse_manifest(content: bytes | None, entry_path: str) -> Manifest | None:
    """Return None if `content` is corrupt or describes an entry other than the one at `entry_path`."""
    manifest = layout.decode_checksummed_json(content or b"")
    if manifest is None:
        return None
    if not all(isinstance(manifest.get(name), field_type) for name, field_type in _MANIFEST_FIELD_TYPES.items()):
        return None
    return manifest if compute_entry_path(manifest) == entry_path else None


def _compute_key(target: str, flags: list[str], source_sha256: str) -> str:
    return layout.hash_json([target, flags, source_sha256])
