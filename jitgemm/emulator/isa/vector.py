"""Vector arithmetic in the 32-bit, VOP3, SDWA and DPP encodings."""

from functools import partial

import numpy as np

from jitgemm.emulator.isa import float_table, integer_table, modifiers
from jitgemm.emulator.isa.instruction import Decoder, Instruction, Step
from jitgemm.emulator.isa.lanes import Dpp
from jitgemm.emulator.isa.modifiers import FULL_DWORD, HIGH_HALF, LOW_HALF, BitField
from jitgemm.emulator.isa.operands import (
    MASK,
    Operation,
    Writer,
    convert_to_bits,
    make_mask_reader,
    make_mask_writer,
    parse_vector_registers,
    write_vector,
)
from jitgemm.emulator.waves import Waves

_OPERATIONS = integer_table.OPERATIONS | float_table.OPERATIONS
# Most 16-bit results clear the upper half. These write the half that op_sel selects and preserve the other.
_KEEPS_OTHER_HALF = (
    *("v_mad_u16", "v_mad_i16", "v_fma_f16", "v_add_i16", "v_sub_i16", "v_min3", "v_max3", "v_med3", "v_bitop3"),
    *("v_cvt_pk_fp8", "v_cvt_pk_bf8"),
)
_ZERO = np.zeros(1, np.uint32)


def _get_operation(instruction: Instruction) -> Operation:
    name = instruction.name.replace("v_cmpx_", "v_cmp_")
    return _OPERATIONS.get(name) or float_table.FLOAT8_OPERATIONS[instruction.code.target][name]


def _decode_arithmetic(instruction: Instruction) -> Step:
    name, operation = instruction.name, _get_operation(instruction)
    results, sources, function = operation.results, operation.sources, operation.function
    destinations, texts = instruction.operands[: len(results)], instruction.operands[len(results) :]
    texts += {"v_fmac_f32": destinations, "v_div_fmas_f32": ["vcc"]}.get(name, [])
    if name.startswith("v_bitop3"):
        function = partial(function, instruction.pop_integer("bitop3"))
    if len(results) == 1:
        clamps = (results[0].kind == "f" or name in integer_table.SATURATING) and instruction.pop_flag("clamp")
        function = modifiers.apply_output_modifiers(instruction, function, results[0], clamps)

    *source_fields, result_field = _get_operand_fields(instruction, operation)
    readers = [
        make_mask_reader(text) if dtype == MASK else modifiers.make_source_reader(instruction, text, dtype, field)
        for text, dtype, field in zip(texts, sources, source_fields, strict=True)
    ]
    writers = [
        make_mask_writer(text) if dtype == MASK else _make_vector_writer(instruction, text, dtype, result_field)
        for text, dtype in zip(destinations, results, strict=True)
    ]
    if name.startswith("v_cmpx_"):
        compare, writers = function, [*writers, make_mask_writer("exec")]
        function = lambda a, b: (compare(a, b),) * 2  # noqa: E731
    if instruction.encoding == "dpp":
        dpp = Dpp(instruction)
        readers[0], writers = dpp.wrap_reader(readers[0]), [dpp.wrap_writer(*writers)]

    def execute_instruction(waves: Waves) -> None:
        values = function(*[read(waves) for read in readers])
        if len(writers) == 1:
            writers[0](waves, values)
        else:
            for write, value in zip(writers, values, strict=True):
                write(waves, value)

    return execute_instruction


def _get_operand_fields(instruction: Instruction, operation: Operation) -> list[BitField]:
    """Return the register bit field of each source, followed by that of the result."""
    types = [*operation.sources, operation.results[0]]
    if instruction.encoding == "sdwa":
        names = [*(f"src{index}_sel" for index in range(len(types) - 1)), "dst_sel"]
        return [modifiers.pop_sdwa_field(instruction, name) for name in names]
    fields = [FULL_DWORD] * len(types)
    if any(dtype.itemsize == 2 for dtype in types):
        high = instruction.pop_integer_list("op_sel")
        fields = [HIGH_HALF if is_high else FULL_DWORD for is_high in high[: len(types)]]
        if types[-1].itemsize == 2 and instruction.name.startswith(_KEEPS_OTHER_HALF) and fields[-1] == FULL_DWORD:
            fields[-1] = LOW_HALF
    return fields


def _make_vector_writer(instruction: Instruction, text: str, dtype: np.dtype, field: BitField) -> Writer:
    row = parse_vector_registers(instruction, text).start
    dst_unused = instruction.modifiers.pop("dst_unused", "UNUSED_PRESERVE")
    if field == FULL_DWORD:
        return lambda waves, value: write_vector(waves, row, convert_to_bits(value, dtype))

    def write_field(waves: Waves, value: np.ndarray) -> None:
        bits = convert_to_bits(value, dtype)
        other_bits = waves.v[row] if dst_unused == "UNUSED_PRESERVE" else _ZERO
        if dst_unused == "UNUSED_SEXT":
            other_bits = -(bits >> field[1] - 1 & 1) << field[0]
        write_vector(waves, row, modifiers.insert_bit_field(bits, field, other_bits))

    return write_field


_NAMES = [*_OPERATIONS, *float_table.FLOAT8_OPERATIONS["gfx942"]]
DECODERS: dict[str, Decoder] = dict.fromkeys(
    [*_NAMES, *(name.replace("v_cmp_", "v_cmpx_") for name in _NAMES)], _decode_arithmetic
)
