"""Cross-lane instructions and the DPP modifier."""

import numpy as np

from jitgemm.emulator.errors import InstructionError
from jitgemm.emulator.isa.instruction import Decoder, Instruction, Step
from jitgemm.emulator.isa.operands import (
    U32,
    Reader,
    Writer,
    make_scalar_reader,
    make_scalar_writer,
    parse_vector_registers,
    write_vector,
)
from jitgemm.emulator.waves import LANE, LANES, Waves

_ROW, _COLUMN = LANE & 48, LANE & 15
# Each lane's source lane, as a function of the modifier's value. A negative index means no source.
_DPP_PATTERNS = {
    "row_shl": lambda n: np.where(n + _COLUMN < 16, LANE + n, -1),
    "row_shr": lambda n: np.where(n <= _COLUMN, LANE - n, -1),
    "row_ror": lambda n: _ROW | LANE - n & 15,
    "wave_shl": lambda n: np.where(LANE < 63, LANE + 1, -1),
    "wave_shr": lambda n: LANE - 1,
    "wave_rol": lambda n: LANE + 1 & 63,
    "wave_ror": lambda n: LANE - 1 & 63,
    "row_mirror": lambda n: LANE ^ 15,
    "row_half_mirror": lambda n: LANE ^ 7,
    "row_bcast": lambda n: _ROW - 1 if n == 15 else (LANE & 32) - 1,
    "row_newbcast": lambda n: _ROW | n,
}


class Dpp:
    """Reads the first operand from another lane. If that lane is absent or disabled, reads zero or skips the write."""

    def __init__(self, instruction: Instruction) -> None:
        if "vcc" in instruction.operands[:2]:
            raise InstructionError("unknown instruction: DPP that writes VCC")
        if pattern := next((name for name in _DPP_PATTERNS if name in instruction.modifiers), None):
            self._sources = _DPP_PATTERNS[pattern](int(instruction.modifiers.pop(pattern) or 0))
        else:
            self._sources = LANE & 60 | np.array(instruction.pop_integer_list("quad_perm"))[LANE & 3]
        row_enabled = instruction.pop_integer("row_mask") >> (LANE >> 4) & 1
        self._enabled = row_enabled & instruction.pop_integer("bank_mask") >> (_COLUMN >> 2) == 1
        self._reads_zero = instruction.pop_flag("bound_ctrl")

    def _has_source(self, waves: Waves) -> np.ndarray:
        return waves.lanes[:, self._sources] & (self._sources >= 0)

    def wrap_reader(self, read: Reader) -> Reader:
        return lambda waves: np.where(self._has_source(waves), read(waves)[:, self._sources], 0)

    def wrap_writer(self, write: Writer) -> Writer:
        def write_masked(waves: Waves, value: np.ndarray) -> None:
            previous_mask = waves.write_mask
            waves.write_mask = waves.lanes & self._enabled & (self._reads_zero | self._has_source(waves))
            write(waves, value)
            waves.write_mask = previous_mask

        return write_masked


def _decode_read_lane(instruction: Instruction) -> Step:
    destination, source, *lane = instruction.operands
    write, row = make_scalar_writer(destination, U32), parse_vector_registers(instruction, source).start
    read_lane_index: Reader = make_scalar_reader(lane[0], U32) if lane else lambda waves: waves.lanes.argmax(axis=1)
    return lambda waves: write(waves, waves.v[row, np.arange(waves.count), read_lane_index(waves) & 63])


def _decode_write_lane(instruction: Instruction) -> Step:
    row = parse_vector_registers(instruction, instruction.operands[0]).start
    value, lane = (make_scalar_reader(text, U32) for text in instruction.operands[1:])

    def execute_instruction(waves: Waves) -> None:
        selected = (lane(waves)[:, None] & 63 == LANE) & waves.active[:, None]  # ignores EXEC
        np.copyto(waves.v[row], value(waves)[:, None], where=selected)

    return execute_instruction


def _gather_lanes(waves: Waves, destination: int, source: int, lanes: np.ndarray) -> None:
    """Copy `source` to `destination` from `lanes`. Disabled lanes supply zero."""
    write_vector(waves, destination, np.take_along_axis(waves.v[source] * waves.lanes, lanes, axis=1))


def _decode_permute(instruction: Instruction) -> Step:
    destination, address, source = (parse_vector_registers(instruction, text).start for text in instruction.operands)
    offset, is_gather = instruction.pop_integer("offset"), instruction.name == "ds_bpermute_b32"

    def execute_instruction(waves: Waves) -> None:
        lanes = waves.v[address] + offset >> 2 & 63
        if is_gather:
            _gather_lanes(waves, destination, source, lanes)
        else:
            received = np.zeros((waves.count, LANES), U32)
            received[np.nonzero(waves.lanes)[0], lanes[waves.lanes]] = waves.v[source][waves.lanes]
            write_vector(waves, destination, received)

    return execute_instruction


def _decode_swizzle(instruction: Instruction) -> Step:
    destination, source = (parse_vector_registers(instruction, text).start for text in instruction.operands)
    instruction.pop_flag("offset")  # llvm-objdump has many formats for it, so use the encoding
    pattern = instruction.line.first_word & 0xFFFF
    if pattern >= 0xC000:
        raise InstructionError("unknown modifier: a rotating or FFT swizzle")
    if pattern & 0x8000:
        lanes = LANE & 60 | pattern >> 2 * (LANE & 3) & 3
    else:
        lanes = LANE & 32 | ((LANE & pattern | pattern >> 5) ^ pattern >> 10) & 31
    return lambda waves: _gather_lanes(waves, destination, source, lanes[None])


def _decode_swap(instruction: Instruction) -> Step:
    first, second = (parse_vector_registers(instruction, text).start for text in instruction.operands)

    def execute_instruction(waves: Waves) -> None:
        first_values = waves.v[first].copy()
        write_vector(waves, first, waves.v[second])
        write_vector(waves, second, first_values)

    return execute_instruction


def _decode_row_swap(instruction: Instruction) -> Step:
    """Swap the upper rows of the first register with the lower rows of the second."""
    first, second = (parse_vector_registers(instruction, text).start for text in instruction.operands)
    distance = 16 if "16" in instruction.name else 32
    is_upper_row, swapped_lane = LANE & distance != 0, LANE ^ distance

    def execute_instruction(waves: Waves) -> None:
        if (waves.lanes != waves.lanes[:, swapped_lane]).any():
            raise InstructionError("it swaps with a disabled lane, which the emulator does not model")
        a, b = waves.v[first], waves.v[second]
        a, b = np.where(is_upper_row, b[:, swapped_lane], a), np.where(is_upper_row, b, a[:, swapped_lane])
        write_vector(waves, first, a)
        write_vector(waves, second, b)

    return execute_instruction


DECODERS: dict[str, Decoder] = {
    "v_readlane_b32": _decode_read_lane,
    "v_readfirstlane_b32": _decode_read_lane,
    "v_writelane_b32": _decode_write_lane,
    "ds_bpermute_b32": _decode_permute,
    "ds_permute_b32": _decode_permute,
    "ds_swizzle_b32": _decode_swizzle,
    "v_swap_b32": _decode_swap,
    "v_permlane16_swap_b32": _decode_row_swap,
    "v_permlane32_swap_b32": _decode_row_swap,
}
