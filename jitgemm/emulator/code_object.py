"""Parses a kernel's descriptor and argument layout from its ELF code object, as specified in LLVM's AMDGPUUsage."""

import struct
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from jitgemm.emulator.errors import EmulatorError

_PT_LOAD, _SHT_NOTE, _SHT_DYNSYM, _NT_AMDGPU_METADATA = 1, 7, 11, 32
# The user SGPRs as (name, register count), indexed by their enable bit in the kernel descriptor.
_USER_REGISTERS = (
    ("private_segment_buffer", 4),
    ("dispatch_ptr", 2),
    ("queue_ptr", 2),
    ("kernarg_segment_ptr", 2),
    ("dispatch_id", 2),
    ("flat_scratch_init", 2),
    ("private_segment_size", 1),
)


@dataclass(frozen=True)
class Argument:
    kind: str
    offset: int
    size: int

    @property
    def hidden(self) -> bool:
        return self.kind.startswith("hidden_")


class CodeObject:
    def __init__(self, binary: bytes, name: str) -> None:
        self.name = name
        try:
            self.image = _load_segments(binary)
            metadata, symbols = _read_sections(binary)
            self.target: str = metadata["amdhsa.target"].split(":")[0].rpartition("-")[2]
            kernels = {kernel[".name"]: kernel for kernel in metadata["amdhsa.kernels"]}
        except (struct.error, ValueError, LookupError) as error:
            raise EmulatorError(
                f"the binary of {name} is not an AMD code object ({error!r}); compile it again"
            ) from error
        if name not in kernels:
            raise EmulatorError(f"the code object has no kernel {name}, only {', '.join(kernels)}")
        kernel = kernels[name]
        self.arguments = [
            Argument(entry[".value_kind"], entry[".offset"], entry[".size"]) for entry in kernel.get(".args", ())
        ]
        self.argument_bytes: int = kernel[".kernarg_segment_size"]
        self.max_threads: int = kernel[".max_flat_workgroup_size"]
        self._read_descriptor(symbols[kernel[".symbol"]])

    def _read_descriptor(self, address: int) -> None:
        fields: tuple[int, ...] = struct.unpack_from("<II8xq20xIIIH", self.image.data, address)
        self.shared_bytes, self.scratch_bytes, entry_offset, rsrc3, rsrc1, rsrc2, properties = fields
        self.entry = address + entry_offset
        self.vector_registers = ((rsrc1 & 63) + 1) * 8
        self.first_accumulator = ((rsrc3 & 63) + 1) * 4
        self.flushes_inputs, self.flushes_outputs = not rsrc1 >> 16 & 1, not rsrc1 >> 17 & 1  # of fp32 denormals
        self.user_registers = [entry for bit, entry in enumerate(_USER_REGISTERS) if properties >> bit & 1]
        self.first_system_register = rsrc2 >> 1 & 31
        self.workgroup_axes = [axis for axis in range(3) if rsrc2 >> 7 + axis & 1]
        self.thread_axes = (rsrc2 >> 11 & 3) + 1
        unsupported_features = {
            "a rounding mode other than nearest-even": rsrc1 >> 12 & 15,
            "flushed fp16 denormals": rsrc1 >> 18 & 3 != 3,
            "non-IEEE NaN handling": not (rsrc1 >> 21 & 1 and rsrc1 >> 23 & 1),
            "saturating fp16 overflow": rsrc1 >> 26 & 1,
            "workgroups split across compute units": rsrc3 >> 16 & 1,
            "a stack of unknown size": properties >> 11 & 1,
        }
        for feature, is_requested in unsupported_features.items():
            if is_requested:
                raise EmulatorError(f"{self.name} requires {feature}, which the emulator does not model")


def read_kernel_metadata(binary: bytes) -> list[dict[str, Any]]:
    """Return the `amdhsa.kernels` entries of `binary`, one per kernel."""
    return _read_sections(binary)[0]["amdhsa.kernels"]


def _load_segments(binary: bytes) -> np.ndarray:
    table_offset, count = struct.unpack_from("<32xQ16xH", binary)
    headers = [struct.unpack_from("<I4xQQ8xQQ", binary, table_offset + 56 * index) for index in range(count)]
    segments = [header[1:] for header in headers if header[0] == _PT_LOAD]
    image = np.zeros(max(address + size for _, address, _, size in segments), np.uint8)
    for offset, address, file_size, _ in segments:
        image[address : address + file_size] = np.frombuffer(binary, np.uint8, file_size, offset)
    return image


def _read_sections(binary: bytes) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the metadata note and the address of each exported symbol."""
    table_offset, count = struct.unpack_from("<40xQ12xH", binary)
    sections = [struct.unpack_from("<4xI16xQQI", binary, table_offset + 64 * index) for index in range(count)]
    metadata, symbols = {}, {}
    for kind, offset, size, link in sections:
        if kind == _SHT_DYNSYM:
            string_table_offset = sections[link][1]
            for name, address in struct.iter_unpack("<I4xQ8x", binary[offset : offset + size]):
                symbols[binary[string_table_offset + name : binary.index(0, string_table_offset + name)].decode()] = (
                    address
                )
        elif kind == _SHT_NOTE:
            owner_bytes, note_bytes, note = struct.unpack_from("<III", binary, offset)
            start = offset + 12 + (owner_bytes + 3 & ~3)
            if note == _NT_AMDGPU_METADATA:
                metadata = msgpack.unpackb(binary[start : start + note_bytes])
    return metadata, symbols
