"""Builds and loads the libamdhip64.so stub."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from jitgemm.errors import ToolchainError

SOURCE = Path(__file__).with_name("hip_stub.c")


class Function(ctypes.Structure):
    _fields_ = (("image", ctypes.c_void_p), ("name", ctypes.c_char_p))


class QueuedLaunch(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("kernel_params", ctypes.POINTER(ctypes.c_void_p)),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
    )


def find_c_compiler() -> str | None:
    return next(filter(None, (shutil.which(name, path=_get_search_path()) for name in ("cc", "gcc", "clang"))), None)


def build_library(compiler: str, library: Path) -> None:
    # The SONAME is for a hip-python that found no runtime earlier and now loads the library by name.
    command = [compiler, "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library), str(SOURCE)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": _get_search_path()})
    if process.returncode:
        raise ToolchainError(f"{compiler} could not build the emulator's HIP runtime stub:\n{process.stderr}")


def load_library(compiler: str) -> ctypes.CDLL:
    # The dynamic loader identifies a loaded library by path, so hip-python can open it after the file is deleted.
    with tempfile.TemporaryDirectory(prefix="jitgemm-") as directory:
        path = Path(directory).resolve() / "libamdhip64.so"
        build_library(compiler, path)
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise ToolchainError(f"{error}; set TMPDIR to a directory that is not mounted noexec") from error
    library.get_queued_launch.restype = ctypes.POINTER(QueuedLaunch)
    return library


def _get_search_path() -> str:
    return os.pathsep.join(filter(None, (os.environ.get("PATH"), os.defpath)))
