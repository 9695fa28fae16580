"""The 8-bit matrix instructions: D = A·B + C, with each matrix distributed over a wave's lanes.

With tiles of `size` rows, lane l is in group g = l // size, and holds row l % size of A and that column of B, C and D.
Register r of C and D is row 4g + r for size 16, and 8(r // 4) + 4g + r % 4 for size 32.
"""

from collections.abc import Callable

import numpy as np

from jitgemm.emulator.errors import InstructionError
from jitgemm.emulator.isa import floats
from jitgemm.emulator.isa.instruction import Decoder, Instruction, Step
from jitgemm.emulator.isa.operands import (
    F32,
    U16,
    Reader,
    make_vector_reader,
    parse_constant,
    parse_vector_registers,
    try_parse_vector_registers,
)
from jitgemm.emulator.waves import LANES, Waves

_FORMATS = ("fp8", "bf8")
_SCALES = np.append(2.0 ** (np.arange(255) - 127), np.nan).astype(F32)  # by E8M0 code
_SCALE_BLOCK = 32


def _make_matrix_reader(instruction: Instruction, text: str, float8_format: str, size: int) -> Reader:
    """Read A, or B transposed, as [wave, row, k]. Each group holds up to 16 bytes of k, then the groups repeat."""
    pairs, registers = (
        floats.FLOAT8_FORMATS[instruction.code.target][float8_format].pairs,
        parse_vector_registers(instruction, text),
    )
    registers_per_run = min(registers.stop - registers.start, 4)

    def read_matrix(waves: Waves) -> np.ndarray:
        words = (
            waves.v[registers].reshape(-1, registers_per_run, waves.count, LANES // size, size).transpose(2, 4, 0, 3, 1)
        )
        return pairs.take(np.ascontiguousarray(words).view(U16)).view(F32).reshape(waves.count, size, -1)

    return read_matrix


def _apply_block_scales(read_matrix: Reader, scales: Reader, byte: int, size: int) -> Reader:
    """Group g holds each row's scale for the g-th block of k."""

    def read_scaled(waves: Waves) -> np.ndarray:
        codes = np.broadcast_to(scales(waves) >> 8 * byte & 255, (waves.count, LANES))
        factors = _SCALES[codes].reshape(waves.count, -1, size).transpose(0, 2, 1)
        return read_matrix(waves) * np.repeat(factors.astype(floats.F64), _SCALE_BLOCK, axis=2)

    return read_scaled


def _get_operand_formats(instruction: Instruction) -> list[str]:
    if not instruction.name.endswith("f8f6f4"):
        return instruction.name.split("_")[-2:]
    codes = instruction.pop_integer("cbsz"), instruction.pop_integer("blgp")
    if max(codes) >= len(_FORMATS):
        raise InstructionError("unknown modifier: 6-bit and 4-bit formats are not modeled")
    return [_FORMATS[code] for code in codes]


def _decode_mfma(instruction: Instruction) -> Step:
    destination, a_text, b_text, addend, *scales = instruction.operands
    size = 32 if "32x32" in instruction.name else 16
    texts = zip((a_text, b_text), _get_operand_formats(instruction), strict=True)
    operand_readers = [_make_matrix_reader(instruction, text, float8_format, size) for text, float8_format in texts]
    if scales:
        low, high = instruction.pop_integer_list("op_sel"), instruction.pop_integer_list("op_sel_hi")
        for index, text in enumerate(scales):
            operand_readers[index] = _apply_block_scales(
                operand_readers[index], make_vector_reader(instruction, text), low[index] + 2 * high[index], size
            )
    (read_a, read_b), output, groups = operand_readers, parse_vector_registers(instruction, destination), LANES // size

    def view_by_row(waves: Waves, registers: slice) -> np.ndarray:
        return waves.v[registers].view(F32).reshape(-1, 4, waves.count, groups, size)

    read_c: Callable[[Waves], np.ndarray]
    if addend_rows := try_parse_vector_registers(instruction, addend):
        read_c = lambda waves: view_by_row(waves, addend_rows)  # noqa: E731
    else:
        read_c = lambda waves: parse_constant(addend, F32).view(F32)  # noqa: E731

    def execute_instruction(waves: Waves) -> None:
        # Each matrix is too small for BLAS to start threads.
        # Sums of e4m3 products are exact in float64. In fp32, BLAS would round a row according to its position.
        product = read_a(waves).astype(floats.F64) @ read_b(waves).astype(floats.F64).transpose(0, 2, 1)
        product = product.reshape(waves.count, -1, groups, 4, size).transpose(1, 3, 0, 2, 4)
        # Matrix instructions ignore EXEC.
        where = True if waves.write_mask is True else waves.active[:, None, None]
        np.add(product, read_c(waves), out=view_by_row(waves, output), where=where)

    return execute_instruction


DECODERS: dict[str, Decoder] = {
    **{
        f"v_mfma_f32_{tile}_{a}_{b}": _decode_mfma
        for tile in ("16x16x32", "32x32x16")
        for a in _FORMATS
        for b in _FORMATS
    },
    **{
        f"v_mfma{scale}_f32_{tile}_f8f6f4": _decode_mfma
        for tile in ("16x16x128", "32x32x64")
        for scale in ("", "_scale")
    },
}
