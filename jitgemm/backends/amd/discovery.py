"""Locates hipcc and Composable Kernel's headers."""

import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from jitgemm.errors import ToolchainError

PINNED_CK = "2025-11"
CK_MARKER = "include/ck/ck.hpp"
OPT_ROCM = Path("/opt/rocm")
LLVM_DIRECTORIES = ("llvm/bin", "lib/llvm/bin")  # under a ROCm root
_SDK_PACKAGES = ("_rocm_sdk_devel", "_rocm_sdk_core")  # the trees inside the rocm-sdk wheels


def find_hipcc(setting: Path | None) -> Path:
    """Return `setting`, or else the first hipcc, or else the first amdclang++."""
    if setting:
        if not _is_executable(setting):
            raise ToolchainError(
                f"JITGEMM_HIPCC is {setting}, which is not an executable file. Point it at hipcc or amdclang++, "
                "or unset it to search."
            )
        return setting
    directories = list(_list_program_directories())
    clang_directories = [*directories, *(root / subpath for root in list_rocm_roots() for subpath in LLVM_DIRECTORIES)]
    for program in (*(path / "hipcc" for path in directories), *(path / "amdclang++" for path in clang_directories)):
        if _is_executable(program):
            return program.absolute()
    raise ToolchainError(
        "hipcc was not found, nor amdclang++, and AMD kernels require one of them. Install ROCm 6.4 or newer, set "
        "JITGEMM_HIPCC, or use a cache that `jitgemm warm` populated on another machine. "
        f"Searched: {_format_paths(clang_directories)}"
    )


def find_ck(setting: Path | None, hipcc: Path | None) -> Path:
    """Return the directory that contains include/ck."""
    if setting:
        if not os.access(setting / CK_MARKER, os.R_OK):
            raise ToolchainError(
                f"JITGEMM_CK_DIR is {setting}, which has no {CK_MARKER}. Point it at the directory that contains "
                "include/ck, or unset it and run `jitgemm fetch-ck` for Composable Kernel's headers."
            )
        return setting
    searched_roots = []
    for root in _list_ck_roots(hipcc):
        if os.access(root / CK_MARKER, os.R_OK):
            return root.absolute()
        searched_roots.append(root)
    raise ToolchainError(
        "Composable Kernel's headers were not found. Run `jitgemm fetch-ck`, or set JITGEMM_CK_DIR to the directory "
        f"that contains include/ck. Searched: {_format_paths(searched_roots)}"
    )


def list_fetched_ck_directories(version: str = PINNED_CK) -> Iterator[Path]:
    """Yield the install directories of `jitgemm fetch-ck`: the Python environment's, then the user's."""
    yield Path(sys.prefix, "share", "jitgemm", f"ck-{version}")
    try:
        yield Path(platformdirs.user_data_dir("jitgemm"), f"ck-{version}")
    except RuntimeError:  # a user with no home directory
        return


def _list_program_directories() -> Iterator[Path]:
    yield Path(sys.executable).parent
    yield from (Path(directory) for directory in os.get_exec_path() if directory)
    yield from (root / "bin" for root in list_rocm_roots())


def _list_ck_roots(hipcc: Path | None) -> Iterator[Path]:
    yield from list_fetched_ck_directories()  # first, so that a fetched CK overrides ROCm's incompatible one
    if hipcc:
        yield hipcc.resolve().parent.parent
    yield from list_rocm_roots()


def list_rocm_roots() -> Iterator[Path]:
    if rocm_path := os.environ.get("ROCM_PATH"):
        yield Path(rocm_path)
    yield OPT_ROCM
    for package in _SDK_PACKAGES:
        if spec := find_spec(package):
            yield from map(Path, spec.submodule_search_locations or ())


def _is_executable(path: Path) -> bool:
    return os.access(path, os.X_OK) and path.is_file()


def _format_paths(paths: list[Path]) -> str:
    return ", ".join(dict.fromkeys(map(str, paths)))
