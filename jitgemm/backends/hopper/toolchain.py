"""Compiles Hopper kernels with NVRTC, which needs neither a GPU nor the CUDA toolkit."""

import os
import re
import sys
import threading
from pathlib import Path
from typing import Any

from jitgemm import settings
from jitgemm.compiler.files import COMMAND, LOG, extract_errors, fingerprint_files
from jitgemm.errors import CompileError, ToolchainError
from jitgemm.problem.kernel import KernelSpec

MIN_NVRTC_VERSION = (12, 4)  # introduced --minimal
_INSTALL_HINT = (
    "Run `pip install cuda-bindings nvidia-cuda-nvrtc`, or use a cache populated by `jitgemm warm` on another machine."
)


def get_compiler_flags(kernel: KernelSpec) -> tuple[str, ...]:
    # --minimal reduces compile time by 10%.
    language_flags = ("--std=c++20", "--device-as-default-execution-space", "--minimal")
    return ("--gpu-architecture=sm_90a", *language_flags, "--ptxas-options=-v")


def find_compiler(kernel: KernelSpec) -> "Nvrtc":
    """Loading NVRTC is too slow for a cache hit, so a missing library raises only in `get_identity`."""
    return _NVRTC


class Nvrtc:
    needs_high_memory = False

    def compute_fingerprint(self) -> str:
        wheel_directories = [f"{site}/nvidia/{name}/lib" for site in sys.path for name in ("cu13", "cuda_nvrtc")]
        toolkit_roots = filter(None, ("/usr/local/cuda", *map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))))
        directories = [*wheel_directories, *(f"{root}/lib64" for root in toolkit_roots), f"{sys.prefix}/lib"]
        directories += filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        libraries = [f"{directory}/libnvrtc.so.{major}" for directory in directories for major in (12, 13)]
        bindings = [f"{site}/cuda/bindings/__init__.py" for site in sys.path]
        fingerprint = fingerprint_files([*libraries, *bindings, "/etc/ld.so.cache"])
        installed_paths = {os.path.realpath(library) for library in libraries if os.path.exists(library)}  # noqa: PTH110
        if len(installed_paths) == 1 and installed_paths.issuperset(_list_mapped_libraries()):
            return fingerprint
        # Among several libraries, cuda-bindings prefers one that the process has loaded, such as torch's.
        try:
            return f"{fingerprint}\nloaded {fingerprint_files(self.get_locations().values())}"
        except ToolchainError:
            return f"{fingerprint}\nnot loadable"

    def get_identity(self, cancel_event: threading.Event | None = None) -> dict[str, str]:
        nvrtc = _load_nvrtc()
        # nvrtcVersion returns only the major and minor version; the header comment of any PTX has the full version.
        ptx, _ = _run_nvrtc(nvrtc, "", ("--gpu-architecture=compute_90",), "PTX")
        match = re.search(rb"release [\d.]+, V([\d.]+)", ptx or b"")
        return {"nvrtc": match[1].decode() if match else ".".join(map(str, nvrtc.nvrtcVersion()[1:]))}

    def get_locations(self) -> dict[str, str]:
        _, major, _ = _load_nvrtc().nvrtcVersion()
        paths = [path for path in _list_mapped_libraries() if Path(path).name.startswith(f"libnvrtc.so.{major}")]
        return {"nvrtc": paths[0]} if paths else {}

    def compile(
        self, kernel: KernelSpec, source: str, directory: Path, cancel_event: threading.Event | None = None
    ) -> bytes:
        from jitgemm.compiler.threads import call_with_timeout

        nvrtc, flags, timeout = _load_nvrtc(), get_compiler_flags(kernel), settings.get_settings().compile_timeout
        (directory / COMMAND).write_text(f"nvrtc {' '.join(flags)} kernel.cu\n", encoding="utf-8")
        try:
            cubin, log = call_with_timeout(lambda: _run_nvrtc(nvrtc, source, flags, "CUBIN"), timeout, cancel_event)
        except TimeoutError:
            raise CompileError(f"NVRTC timed out after {timeout:g} s (JITGEMM_COMPILE_TIMEOUT)") from None
        (directory / LOG).write_text(log, encoding="utf-8")
        if cubin is None:
            raise CompileError(f"NVRTC failed\n{extract_errors(log)}")
        return cubin


_NVRTC = Nvrtc()
_import_lock = threading.Lock()  # a fork must not copy a partially imported module
os.register_at_fork(
    before=_import_lock.acquire, after_in_parent=_import_lock.release, after_in_child=_import_lock.release
)


def _load_nvrtc() -> Any:
    with _import_lock:
        try:
            from cuda.bindings import nvrtc

            _, major, minor = nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise ToolchainError(f"NVRTC was not found, and sm90 kernels need it ({cause}). {_INSTALL_HINT}") from None
    if (major, minor) < MIN_NVRTC_VERSION:
        minimum = ".".join(map(str, MIN_NVRTC_VERSION))
        raise ToolchainError(f"NVRTC {major}.{minor} is too old: sm90 needs {minimum} or newer. {_INSTALL_HINT}")
    return nvrtc


def _list_mapped_libraries() -> list[str]:
    """Return the path of each NVRTC library that this process has loaded."""
    return re.findall(r"/.*/libnvrtc\.so.*", os.fsdecode(Path("/proc/self/maps").read_bytes()))


def _run_nvrtc(nvrtc: Any, source: str, flags: tuple[str, ...], output_format: str) -> tuple[bytes | None, str]:
    """Compile `source` to "PTX" or "CUBIN". Return the output (None on failure) and the log."""
    status, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    if status:
        return None, f"error: {status!r}"

    def read_output(name: str) -> bytes:
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{name}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = read_output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        return (None, log or f"error: {status!r}") if status else (read_output(output_format), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
