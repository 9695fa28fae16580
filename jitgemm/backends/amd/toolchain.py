"""Compiles AMD kernels with hipcc or amdclang++, using Composable Kernel's headers if a kernel includes them."""

import hashlib
import os
import re
from pathlib import Path
from threading import Event

from jitgemm import settings
from jitgemm.backends.amd import discovery
from jitgemm.backends.amd.flags import COERCION_OPTION, get_compiler_flags, needs_ck, render_ck_config
from jitgemm.compiler.files import COMMAND, LOG, extract_errors, fingerprint_files
from jitgemm.errors import CompileError, ToolchainError
from jitgemm.problem.kernel import KernelSpec

__all__ = ["Hipcc", "find_compiler", "get_compiler_flags"]

MIN_HIP_MAJOR_VERSION = 6  # the first to support MI300; the kernels' own #error rejects a clang without their builtins
TESTED_CLANG_VERSIONS = (19, 20, 22, 23)  # by `make test-compilers`
_VERSION_TIMEOUT_SECONDS = 60

# These would add options or headers that the cache key does not cover, so they are removed from hipcc's environment.
_REMOVED_VARIABLES = (
    *("HIPCC_COMPILE_FLAGS_APPEND", "HIPCC_LINK_FLAGS_APPEND", "HIPCC_VERBOSE", "HCC_AMDGPU_TARGET"),
    *("HIP_CLANG_HCC_COMPAT_MODE", "HIP_COMPILE_CXX_AS_HIP", "HIP_COMPILER", "HIP_RUNTIME"),
    *("CCC_OVERRIDE_OPTIONS", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"),
)
# These select the installation that hipcc uses, so they are kept, and the identity describes that installation.
_DEVICE_LIBRARY_VARIABLES = ("DEVICE_LIB_PATH", "HIP_DEVICE_LIB_PATH")
_INSTALLATION_VARIABLES = ("ROCM_PATH", "HIP_PATH", "HIP_CLANG_PATH", *_DEVICE_LIBRARY_VARIABLES)


def find_compiler(kernel: KernelSpec) -> "Hipcc":
    current_settings = settings.get_settings()
    program = discovery.find_hipcc(current_settings.hipcc)
    return Hipcc(
        program, discovery.find_ck(current_settings.ck_dir, program) if needs_ck(kernel) else None, kernel.target
    )


class Hipcc:
    """`program` is hipcc, or the clang driver that hipcc would invoke."""

    def __init__(self, program: Path, ck: Path | None, target: str) -> None:
        self.program, self.ck, self.target = program, ck, target
        self.needs_high_memory = ck is not None
        self.is_clang_driver = "clang" in program.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hipcc) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.program, self.ck, self.target))

    def compute_fingerprint(self) -> str:
        # hipcc is only a driver: the clang that it invokes can be upgraded separately.
        roots = (self.program.resolve().parent.parent, os.environ.get("ROCM_PATH"))
        clang_paths = [
            f"{root}/{directory}/clang" for root in roots if root for directory in discovery.LLVM_DIRECTORIES
        ]
        clang_paths.append(f"{os.environ.get('HIP_CLANG_PATH')}/clang")
        if self.is_clang_driver:  # amdclang++ is a launcher for the clang in its directory
            clang_paths.append(str(self.program.resolve().with_name("clang")))
        variable_values = [os.environ.get(name) for name in _INSTALLATION_VARIABLES]
        files = fingerprint_files([self.program, *clang_paths, *_list_device_libraries(), *self._list_ck_headers()])
        return f"{variable_values}\n{files}\n{render_ck_config(self.target) if self.ck else ''}"

    def get_identity(self, cancel_event: Event | None = None) -> dict[str, str]:
        identity = {"hipcc": self.query_version(cancel_event)}
        if libraries := _list_device_libraries():
            identity["device libraries"] = _hash_contents({path.name: path.read_bytes() for path in libraries})
        if self.ck:
            identity["ck"] = self.compute_ck_version()
        return identity

    def get_locations(self) -> dict[str, str]:
        return {"hipcc": str(self.program)} | ({"ck": str(self.ck)} if self.ck else {})

    def query_version(self, cancel_event: Event | None = None) -> str:
        """Return the HIP and clang versions. Raise ToolchainError if the compiler is too old or fails to run."""
        from jitgemm.compiler.process import create_temporary_directory

        with create_temporary_directory() as directory:
            # Without an architecture, hipcc would first enumerate the machine's GPUs.
            arguments = ["-v"] if self.is_clang_driver else ["--version", "--offload-arch=gfx900"]
            status, output = self._run_compiler(arguments, directory, _VERSION_TIMEOUT_SECONDS, cancel_event)
        hip_match = re.search(r"(?:HIP version:|Found HIP installation: .*, version) *((\d+)\S*)", output)
        if status == 0 and self.is_clang_driver and not hip_match:
            raise ToolchainError(
                f"{self.program} finds no HIP headers. Install them and set ROCM_PATH, "
                "or point JITGEMM_HIPCC at another compiler."
            )
        if hip_match and int(hip_match[2]) < MIN_HIP_MAJOR_VERSION:
            raise ToolchainError(
                f"{self.program} is too old: it is HIP {hip_match[1]}, and {self.target} needs ROCm 6.4 or newer. "
                "Upgrade ROCm, or point JITGEMM_HIPCC at a newer hipcc."
            )
        if status != 0 or not hip_match:
            hint = "Repair the ROCm installation"
            if re.search(r"[\s$'\"`()&;<>|\\]", str(self.program.resolve())):  # hipcc does not quote its path
                hint = "Install it under a path with no spaces or shell characters"
            raise ToolchainError(
                f"{self.program} is unusable: the version query {_describe_exit_status(status)}. {hint}, "
                f"or point JITGEMM_HIPCC at another hipcc. Its output:\n{extract_errors(output)}"
            )
        clang_match = re.search(r"clang version.*", output)
        return f"HIP {hip_match[1]}, {clang_match[0].strip()}" if clang_match else f"HIP {hip_match[1]}"

    def compute_ck_version(self) -> str:
        """Return a hash of CK's headers, prefixed with the release number if version.h defines one."""
        prefix_length = len(f"{self.ck}/include/ck/")
        contents = {header[prefix_length:]: Path(header).read_bytes() for header in self._list_ck_headers()}
        contents.setdefault("config.h", render_ck_config(self.target).encode())
        release = re.search(rb"#define CK_VERSION +([\w.]+)", contents.get("version.h", b""))
        return f"{release[1].decode() + ', ' if release else ''}headers {_hash_contents(contents)}"

    def compile(self, kernel: KernelSpec, source: str, directory: Path, cancel_event: Event | None = None) -> bytes:
        # hipcc interpolates its arguments into a shell command, so it receives only fixed relative paths.
        (directory / "kernel.hip").write_text(source, encoding="utf-8")
        arguments = [*get_compiler_flags(kernel), *self._link_headers(directory), "kernel.hip", "-o", "kernel.co"]
        if self.is_clang_driver:  # translate the one option that only hipcc accepts
            arguments = [
                "-x",
                "hip",
                *("--cuda-device-only" if argument == "--genco" else argument for argument in arguments),
            ]
        timeout = settings.get_settings().compile_timeout
        optional_arguments = ["-mllvm", COERCION_OPTION] if self.ck else []
        status, log = self._record_and_run_command([*optional_arguments, *arguments], directory, timeout, cancel_event)
        if status and f"Unknown command line argument '{COERCION_OPTION}'" in log:  # before any source is parsed
            status, log = self._record_and_run_command(arguments, directory, timeout, cancel_event)
        if status is None:
            raise CompileError(f"hipcc timed out after {timeout:g} s (JITGEMM_COMPILE_TIMEOUT)")
        if status != 0:
            self._raise_if_unsupported(log)
            raise CompileError(f"hipcc {_describe_exit_status(status)}\n{extract_errors(log)}".strip())
        output = directory / "kernel.co"
        return output.read_bytes() if output.exists() else b""

    def _list_ck_headers(self) -> list[str]:
        if not self.ck:
            return []
        tree = os.walk(f"{self.ck}/include/ck", followlinks=True)
        return sorted(
            f"{directory}/{name}" for directory, _, names in tree for name in names if not name.startswith(".")
        )

    def _link_headers(self, directory: Path) -> list[str]:
        """Symlink only include/ck, because a ROCm tree's other headers may belong to another hipcc. Return -I flags."""
        if not self.ck:
            return []
        (directory / "include").mkdir()
        (directory / "include/ck").symlink_to(self.ck / "include/ck")
        (directory / "fallback/ck").mkdir(parents=True)
        (directory / "fallback/ck/config.h").write_text(render_ck_config(self.target), encoding="utf-8")
        return ["-Iinclude", "-Ifallback"]

    def _record_and_run_command(
        self, arguments: list[str], directory: Path, timeout: float, cancel_event: Event | None
    ) -> tuple[int | None, str]:
        import shlex

        (directory / COMMAND).write_bytes(os.fsencode(shlex.join([str(self.program), *arguments]) + "\n"))
        return self._run_compiler(arguments, directory, timeout, cancel_event)

    def _run_compiler(
        self, arguments: list[str], directory: Path, timeout: float, cancel_event: Event | None
    ) -> tuple[int | None, str]:
        from jitgemm.compiler import process

        environment = {name: value for name, value in os.environ.items() if name not in _REMOVED_VARIABLES}
        environment |= {"HIP_PLATFORM": "amd", "TMPDIR": "."}
        status = process.run_process(
            [str(self.program), *arguments], directory, environment, directory / LOG, timeout, cancel_event
        )
        return status, (directory / LOG).read_text(encoding="utf-8", errors="replace")

    def _raise_if_unsupported(self, log: str) -> None:
        """Raise ToolchainError if `log` shows that this toolchain cannot build the kernel at all."""
        if error_directive := re.search(r'error: (?:#error )?"?jitgemm: ([^"\n]*)', log):
            reason = error_directive[1]
        elif re.search(r"error: (invalid target ID|unsupported HIP gpu architecture)", log):
            reason = f"this hipcc is too old to support {self.target}"
        elif missing_header := re.search(r"error: '(ck/[^']*)' file not found", log):
            reason = f"this CK has no {missing_header[1]}"
        else:
            return
        toolchain_description, hint = (
            f"{self.program} ({self.query_version()})",
            "Upgrade ROCm, or point JITGEMM_HIPCC at another hipcc.",
        )
        if self.ck:
            toolchain_description += f" with the CK in {self.ck} ({self.compute_ck_version()})"
            hint += " For a CK that is known to work, run `jitgemm fetch-ck` and leave JITGEMM_CK_DIR unset."
        raise ToolchainError(f"{toolchain_description} cannot build it: {reason.rstrip('.')}. {hint}")


def _describe_exit_status(status: int | None) -> str:
    if status is None:
        return "timed out"
    if status in (-9, 128 + 9):
        return "was killed, probably because the machine ran out of memory"
    return f"was terminated by signal {-status}" if status < 0 else f"exited with status {status}"


def _list_device_libraries() -> list[Path]:
    directories = filter(None, map(os.environ.get, _DEVICE_LIBRARY_VARIABLES))
    return [library for directory in directories for library in sorted(Path(directory).glob("*.bc"))]


def _hash_contents(contents: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, content in sorted(contents.items()):
        digest.update(os.fsencode(f"{name} {len(content)}\n") + content)
    return digest.hexdigest()[:16]
