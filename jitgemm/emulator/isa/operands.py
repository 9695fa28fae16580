"""Reading and writing registers and constants.

Vector values have a row per wave and a column per lane, or broadcast to that. Scalar values have an entry per wave.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitgemm.emulator.errors import InstructionError
from jitgemm.emulator.isa.instruction import Instruction
from jitgemm.emulator.waves import EXEC, M0, SCC, VCC, Waves, pack_lanes

Reader = Callable[[Waves], np.ndarray]
Writer = Callable[[Waves, np.ndarray], None]

TYPES = {f"{kind}{bits}": np.dtype(f"{kind}{bits // 8}") for kind in "uif" for bits in (16, 32, 64)} | {
    "mask": np.dtype(bool)
}
U16, U32, U64, I32, I64, F16, F32, MASK = (TYPES[n] for n in ("u16", "u32", "u64", "i32", "i64", "f16", "f32", "mask"))

# The upper dwords of the flat addresses of LDS and scratch. No host pointer has these values.
SHARED_APERTURE, PRIVATE_APERTURE = 0x7100_0000, 0x7200_0000

_REGISTER_PATTERN = re.compile(r"([sva])\[?(\d+)(?::(\d+)\])?")
_NAMED_REGISTERS = {"vcc": VCC, "vcc_lo": VCC, "vcc_hi": VCC + 1, "m0": M0, "src_scc": SCC}
_NAMED_REGISTERS |= {"exec": EXEC, "exec_lo": EXEC, "exec_hi": EXEC + 1}
_APERTURES = {"src_shared_base": SHARED_APERTURE << 32, "src_private_base": PRIVATE_APERTURE << 32}


@dataclass(frozen=True)
class Operation:
    """A row of an arithmetic table: a function of arrays, with a signature such as "u32 mask = u32 u32"."""

    signature: str
    function: Callable[..., Any]

    @property
    def results(self) -> list[np.dtype]:
        return [TYPES[name] for name in self.signature.split("=")[0].split()]

    @property
    def sources(self) -> list[np.dtype]:
        return [TYPES[name] for name in self.signature.split("=")[1].split()]


def try_parse_vector_registers(instruction: Instruction, text: str) -> slice | None:
    """Return the rows of `Waves.v` for operand `text`, or None if it is not a vector register."""
    match = _REGISTER_PATTERN.fullmatch(text)
    if not match or match[1] == "s":
        return None
    code = instruction.code
    base, limit = (code.first_accumulator, code.vector_registers) if match[1] == "a" else (0, code.first_accumulator)
    registers = slice(base + int(match[2]), base + int(match[3] or match[2]) + 1)
    if registers.stop > limit:
        raise InstructionError(f"{text} is past the registers that the kernel's descriptor allocates")
    return registers


def parse_vector_registers(instruction: Instruction, text: str) -> slice:
    register_range = try_parse_vector_registers(instruction, text)
    if register_range is None:
        raise InstructionError(f"unknown operand {text}, expected vector registers")
    return register_range


def is_constant(text: str) -> bool:
    return text.lstrip("-")[0].isdigit() or text in _APERTURES


def parse_scalar_register(text: str) -> int:
    if text in _NAMED_REGISTERS:
        return _NAMED_REGISTERS[text]
    match = _REGISTER_PATTERN.fullmatch(text)
    if not match or match[1] != "s":
        raise InstructionError(f"unknown operand {text}")
    return int(match[2])


def parse_constant(text: str, dtype: np.dtype) -> np.ndarray:
    """Return the 32 or 64 bits that constant `text` supplies to an operand of type `dtype`."""
    width = max(dtype.itemsize, 4)
    if "." in text:
        float_bytes = 2 if dtype == F16 else width
        return np.array([float(text)], f"f{float_bytes}").view(f"u{float_bytes}").astype(f"u{width}")
    value = _APERTURES.get(text) or int(text, 0)
    if width == 8 and text.startswith("0x") and value < 2**32:  # a literal has 32 bits
        value = {"u": value, "i": (value ^ 2**31) - 2**31, "f": value << 32}[dtype.kind]
    return np.array([value % 2 ** (8 * width)], f"u{width}")


def make_scalar_reader(text: str, dtype: np.dtype) -> Reader:
    if is_constant(text):
        value = parse_constant(text, dtype)
        return lambda waves: value
    register = parse_scalar_register(text)
    if dtype.itemsize == 8:
        return lambda waves: waves.s64[:, register // 2]
    return lambda waves: waves.s[:, register]


def make_vector_reader(instruction: Instruction, text: str, dtype: np.dtype = U32) -> Reader:
    """Return a reader for any source operand of a vector instruction, as uint32 or uint64."""
    registers = try_parse_vector_registers(instruction, text)
    if registers is None:
        return map_reader(make_scalar_reader(text, dtype), lambda value: value[:, None])
    row = registers.start
    if dtype.itemsize == 8:
        return lambda waves: waves.v[row + 1].astype(U64) << 32 | waves.v[row]
    return lambda waves: waves.v[row]


def make_mask_reader(text: str) -> Reader:
    register = parse_scalar_register(text)
    return lambda waves: waves.unpack_lanes(register)


def map_reader(reader: Reader, transform: Callable[[np.ndarray], np.ndarray]) -> Reader:
    return lambda waves: transform(reader(waves))


def reinterpret_reader(reader: Reader, dtype: np.dtype) -> Reader:
    """Reinterpret the bits from `reader` as `dtype`. A 16-bit type uses the low half."""
    if dtype.itemsize == 2:
        return lambda waves: reader(waves).astype(U16).view(dtype)
    return reader if dtype.kind == "u" else lambda waves: reader(waves).view(dtype)


def convert_to_bits(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert `value` to `dtype`, and return its bits as uint32 or uint64."""
    if dtype.itemsize == 2:
        return value.astype(dtype, copy=False).view(U16).astype(U32)
    return value.astype(dtype, copy=False).view(U64 if dtype.itemsize == 8 else U32)


def make_scalar_writer(text: str, dtype: np.dtype) -> Writer:
    register, is_64_bit = parse_scalar_register(text), dtype.itemsize == 8

    def write_register(waves: Waves, value: np.ndarray) -> None:
        if is_64_bit:
            waves.s64[:, register // 2] = value
        else:
            waves.s[:, register] = value
        if register >= EXEC:
            waves.update_lane_masks()

    return write_register


def make_mask_writer(text: str) -> Writer:
    """Return a writer for a lane mask. Disabled lanes write zero."""
    write_register = make_scalar_writer(text, U64)
    return lambda waves, value: write_register(waves, pack_lanes(value & waves.lanes))


def write_vector(waves: Waves, row: int, bits: np.ndarray) -> None:
    if bits.dtype == U64:
        np.copyto(waves.v[row], bits, "unsafe", waves.write_mask)
        np.copyto(waves.v[row + 1], bits >> 32, "unsafe", waves.write_mask)
    else:
        np.copyto(waves.v[row], bits, "no", waves.write_mask)
