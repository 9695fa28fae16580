"""Disassembles a code object with llvm-objdump."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jitgemm import settings
from jitgemm.backends.amd.discovery import LLVM_DIRECTORIES, list_rocm_roots
from jitgemm.errors import ToolchainError

_LINE_PATTERN = re.compile(r"^\t(.+?) *// ([0-9A-F]+): ([0-9A-F]+)", re.MULTILINE)


@dataclass(frozen=True)
class Line:
    text: str
    address: int
    first_word: int  # of the encoding

    @property
    def branch_target(self) -> int:
        """For `s_branch` and `s_cbranch_*`: the destination, a signed count of dwords past the next instruction."""
        return self.address + 4 + 4 * ((self.first_word & 0xFFFF ^ 0x8000) - 0x8000)

    def __str__(self) -> str:
        return f"`{self.text}` at {self.address:#x}"


def disassemble(binary: bytes, target: str) -> list[Line]:
    failures = []
    for objdump in _find_objdump_paths():
        command = [str(objdump), "--disassemble", "--disassemble-zeroes", f"--mcpu={target}", "-"]
        try:
            process = _run_with_stdin(binary, command)
        except OSError as error:
            failures.append(f"{objdump}: {error.strerror}")
            continue
        # An llvm-objdump that predates `target` only warns, then decodes for another processor.
        if process.returncode == 0 and b"not a recognized processor" not in process.stderr:
            matches = _LINE_PATTERN.findall(process.stdout.decode())
            return [Line(text, int(address, 16), int(word, 16)) for text, address, word in matches]
        failures.append(f"{objdump}: {process.stderr.decode(errors='replace').strip()[:200]}")
    raise ToolchainError(
        f"the emulator needs an llvm-objdump that supports {target}; install ROCm's or LLVM 20's and put it on PATH. "
        + ("Tried:\n  " + "\n  ".join(failures) if failures else "None was found beside Python, on PATH or in ROCm.")
    )


def _run_with_stdin(binary: bytes, command: list[str]) -> subprocess.CompletedProcess[bytes]:
    # A file instead of a pipe, because a child forked concurrently would keep the pipe open.
    with tempfile.TemporaryFile() as file:
        file.write(binary)
        file.seek(0)
        return subprocess.run(command, stdin=file, capture_output=True)


def _find_objdump_paths() -> Iterator[Path]:
    python_directory = Path(sys.executable).parent
    compilers = [Path(hipcc) for hipcc in (settings.get_settings().hipcc, shutil.which("hipcc")) if hipcc]
    hipcc_directories = [directory for hipcc in compilers for directory in (hipcc.parent, hipcc.resolve().parent)]
    roots = [*list_rocm_roots(), *(directory.parent for directory in hipcc_directories)]
    directories = [
        python_directory,
        *(Path(directory) for directory in os.get_exec_path() if directory),
        *hipcc_directories,
        *(root / subdirectory for root in roots for subdirectory in LLVM_DIRECTORIES),
        *sorted(Path("/usr/lib").glob("llvm-*/bin"), reverse=True),
    ]
    for directory in dict.fromkeys(directories):
        if os.access(directory / "llvm-objdump", os.X_OK):
            yield directory / "llvm-objdump"
