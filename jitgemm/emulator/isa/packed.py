"""Packed instructions (two values per lane) and mixed-precision FMA."""

import numpy as np

from jitgemm.emulator.errors import InstructionError
from jitgemm.emulator.isa import float_table, floats, integer_table, modifiers
from jitgemm.emulator.isa.instruction import Decoder, Instruction, Step
from jitgemm.emulator.isa.modifiers import HIGH_HALF, LOW_HALF
from jitgemm.emulator.isa.operands import (
    F16,
    F32,
    U32,
    Reader,
    convert_to_bits,
    is_constant,
    map_reader,
    parse_scalar_register,
    parse_vector_registers,
    try_parse_vector_registers,
    write_vector,
)
from jitgemm.emulator.waves import Waves

_UNPACKED_OPERATIONS = integer_table.OPERATIONS | float_table.OPERATIONS
_PACKED = (
    *("add_f32", "mul_f32", "fma_f32", "add_f16", "mul_f16", "fma_f16", "min_f16", "max_f16"),
    *(f"{name}_{t}" for name in ("add", "sub", "min", "max", "mad") for t in ("u16", "i16")),
    *("mul_lo_u16", "lshlrev_b16", "lshrrev_b16", "ashrrev_i16"),
)


def _make_half_reader(instruction: Instruction, text: str, dtype: np.dtype, high: int, wide: bool) -> Reader:
    """Return a reader for the low or high value of a register or, if `wide`, of a register pair."""
    if not wide:
        return modifiers.make_source_reader(instruction, text, dtype, HIGH_HALF if high else LOW_HALF)
    if is_constant(text):
        if high and text != "0":
            raise InstructionError(f"the upper half of the constant {text} is not defined")
    elif try_parse_vector_registers(instruction, text):
        text = f"{text[0]}{int(text[2:].split(':')[0]) + high}"
    else:
        text = f"s{parse_scalar_register(text) + high}"
    return modifiers.make_source_reader(instruction, text, dtype)


def _decode_packed_arithmetic(instruction: Instruction) -> Step:
    operation = _UNPACKED_OPERATIONS[instruction.name.replace("v_pk_", "v_")]
    dtype, row = operation.results[0], parse_vector_registers(instruction, instruction.operands[0]).start
    wide = dtype.itemsize == 4
    function = modifiers.apply_output_modifiers(instruction, operation.function, dtype, instruction.pop_flag("clamp"))

    def make_readers(select: list[int], negation: str) -> list[Reader]:
        negate = instruction.pop_integer_list(negation) if dtype.kind == "f" else [0] * 3
        sources = enumerate(zip(instruction.operands[1:], operation.sources, strict=True))
        half_readers = [
            _make_half_reader(instruction, text, source, select[index], wide) for index, (text, source) in sources
        ]
        return [map_reader(read, np.negative) if negate[index] else read for index, read in enumerate(half_readers)]

    readers_by_half = (
        make_readers(instruction.pop_integer_list("op_sel"), "neg_lo"),
        make_readers(instruction.pop_integer_list("op_sel_hi", 1), "neg_hi"),
    )

    def execute_instruction(waves: Waves) -> None:
        low, high = (
            convert_to_bits(function(*[read(waves) for read in readers]), dtype) for readers in readers_by_half
        )
        if wide:
            write_vector(waves, row, low)
            write_vector(waves, row + 1, high)
        else:
            write_vector(waves, row, low | high << 16)

    return execute_instruction


def _decode_packed_move(instruction: Instruction) -> Step:
    destination, *texts = instruction.operands
    row, select = parse_vector_registers(instruction, destination).start, instruction.pop_integer_list("op_sel")
    instruction.pop_integer_list("op_sel_hi")  # has no effect on this instruction
    low, high = (
        _make_half_reader(instruction, text, U32, select[index], wide=True) for index, text in enumerate(texts)
    )

    def execute_instruction(waves: Waves) -> None:
        high_value = high(waves).copy()
        write_vector(waves, row, low(waves))
        write_vector(waves, row + 1, high_value)

    return execute_instruction


def _decode_mixed_fma(instruction: Instruction) -> Step:
    destination, *texts = instruction.operands
    row, high, is_f16 = (
        parse_vector_registers(instruction, destination).start,
        *map(instruction.pop_integer_list, ("op_sel", "op_sel_hi")),
    )
    readers = [
        modifiers.make_source_reader(instruction, text, F16, HIGH_HALF if high[index] else LOW_HALF)
        if is_f16[index]
        else modifiers.make_source_reader(instruction, text, F32)
        for index, text in enumerate(texts)
    ]
    function = modifiers.apply_output_modifiers(instruction, floats.compute_fma, F32, instruction.pop_flag("clamp"))
    field = {"v_fma_mixlo_f16": LOW_HALF, "v_fma_mixhi_f16": HIGH_HALF}.get(instruction.name)

    def execute_instruction(waves: Waves) -> None:
        result = function(*[read(waves).astype(F32) for read in readers])
        if field is None:
            write_vector(waves, row, convert_to_bits(result, F32))
        else:
            write_vector(
                waves,
                row,
                modifiers.insert_bit_field(
                    convert_to_bits(floats.convert_to_float16(result), F16), field, waves.v[row]
                ),
            )

    return execute_instruction


DECODERS: dict[str, Decoder] = {
    **{f"v_pk_{name}": _decode_packed_arithmetic for name in _PACKED},
    "v_pk_mov_b32": _decode_packed_move,
    **dict.fromkeys(("v_fma_mix_f32", "v_fma_mixlo_f16", "v_fma_mixhi_f16"), _decode_mixed_fma),
}
