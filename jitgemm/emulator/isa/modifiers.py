"""The input and output modifiers of vector instructions."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jitgemm.emulator.errors import InstructionError
from jitgemm.emulator.isa import floats
from jitgemm.emulator.isa.instruction import Instruction
from jitgemm.emulator.isa.operands import (
    F32,
    I32,
    I64,
    U32,
    Reader,
    is_constant,
    make_vector_reader,
    map_reader,
    reinterpret_reader,
)

BitField = tuple[int, int]  # (bit offset, width) in a register
FULL_DWORD, LOW_HALF, HIGH_HALF = (0, 32), (0, 16), (16, 16)
_SDWA_FIELDS = {"DWORD": FULL_DWORD, "WORD_0": LOW_HALF, "WORD_1": HIGH_HALF} | {
    f"BYTE_{n}": (8 * n, 8) for n in range(4)
}
_INPUT_MODIFIER_PATTERN = re.compile(r"(?:neg|sext)\((.*)\)")


def pop_sdwa_field(instruction: Instruction, modifier: str) -> BitField:
    return _SDWA_FIELDS[instruction.modifiers.pop(modifier, "DWORD")]


def make_source_reader(instruction: Instruction, text: str, dtype: np.dtype, field: BitField = FULL_DWORD) -> Reader:
    """Return a reader for an operand such as -|v1| or sext(v2) that applies its input modifiers."""
    sign_extends, negated = text.startswith("sext("), text.startswith("neg(")
    if wrapped := _INPUT_MODIFIER_PATTERN.fullmatch(text):
        text = wrapped[1]
    elif text.startswith("-") and not is_constant(text):
        text, negated = text[1:], True
    read = make_vector_reader(instruction, text.strip("|"), dtype)

    if field != FULL_DWORD:
        bits_above, unused_bits, kind = 32 - sum(field), 32 - field[1], I32 if sign_extends else U32
        read = map_reader(read, lambda bits: (bits.view(kind) << bits_above >> unused_bits).view(U32))
    sign = 1 << 8 * dtype.itemsize - 1
    if text.startswith("|"):
        read = map_reader(read, lambda bits: bits & sign - 1)
    if negated:
        read = map_reader(read, lambda bits: bits ^ sign)
    read = reinterpret_reader(read, dtype)
    flushes = dtype == F32 and instruction.code.flushes_inputs and "class" not in instruction.name
    return map_reader(read, floats.flush_denormals) if flushes else read


def insert_bit_field(bits: np.ndarray, field: BitField, other_bits: np.ndarray) -> np.ndarray:
    """Return `other_bits` with `field` replaced by the low bits of `bits`."""
    mask = (1 << field[1]) - 1 << field[0]
    return bits << field[0] & mask | other_bits & (mask ^ 0xFFFFFFFF)


def apply_output_modifiers(
    instruction: Instruction, function: Callable[..., Any], dtype: np.dtype, clamps: bool
) -> Callable[..., Any]:
    """Wrap `function` to apply `clamp` and the kernel's denormal mode."""
    if clamps and dtype.kind == "f":
        return lambda *values: floats.clamp_to_unit_interval(
            apply_output_modifiers(instruction, function, dtype, False)(*values)
        )
    if clamps:
        if dtype.kind not in "iu":
            raise InstructionError("unknown modifier clamp")
        limits = np.iinfo(dtype)
        return lambda *values: np.clip(function(*(value.astype(I64) for value in values)), limits.min, limits.max)
    if dtype == F32 and instruction.code.flushes_outputs:
        return lambda *values: floats.flush_denormals(function(*values).astype(F32))
    return function
