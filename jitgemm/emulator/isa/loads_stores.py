"""Scalar, global, flat, scratch, buffer and LDS memory instructions."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from jitgemm.emulator.address_spaces import AddressSpace
from jitgemm.emulator.errors import InstructionError
from jitgemm.emulator.isa.instruction import Decoder, Instruction, Step
from jitgemm.emulator.isa.modifiers import HIGH_HALF, LOW_HALF, BitField, insert_bit_field
from jitgemm.emulator.isa.operands import (
    I64,
    PRIVATE_APERTURE,
    SHARED_APERTURE,
    U32,
    U64,
    Reader,
    make_scalar_reader,
    make_vector_reader,
    parse_scalar_register,
    parse_vector_registers,
)
from jitgemm.emulator.waves import LANES, Waves

Lanes = np.ndarray | slice  # an index into the batch's flattened lanes


@dataclass(frozen=True)
class Width:
    size: int  # in bytes
    signed: bool = False
    half: BitField | None = None  # the "d16" forms use one half of a register


class RegisterTransfer:
    """Transfers data between a range of vector registers and memory, for the selected lanes."""

    def __init__(self, instruction: Instruction, registers: slice, width: Width, stores: bool) -> None:
        self.line, self.registers, self.width, self.stores = instruction.line, registers, width, stores

    def __call__(self, waves: Waves, space: AddressSpace, lanes: Lanes, addresses: np.ndarray) -> None:
        if not len(addresses):
            return
        owners = np.arange(waves.count * LANES)[lanes] if space is waves.scratch else waves.wave_index_by_lane[lanes]
        registers, size, half = self._get_flat_registers(waves), self.width.size, self.width.half
        if self.stores:
            byte_offset = 2 if half == HIGH_HALF else 0
            data = np.ascontiguousarray(registers[:, lanes].T).view(np.uint8)
            space.store(self.line, addresses, owners, data[:, byte_offset : byte_offset + size])
        else:
            data = space.load(self.line, addresses, owners, size)
            words = data.view(U32) if size >= 4 else data.view(f"{'i' if self.width.signed else 'u'}{size}").astype(U32)
            self._write_registers(waves, lanes, words.T)

    def load_zeros(self, waves: Waves, lanes: Lanes) -> None:
        self._write_registers(waves, lanes, np.zeros((1, 1), U32))

    def _get_flat_registers(self, waves: Waves) -> np.ndarray:
        return waves.v[self.registers].reshape(-1, waves.count * LANES)

    def _write_registers(self, waves: Waves, lanes: Lanes, words: np.ndarray) -> None:
        registers = self._get_flat_registers(waves)
        if self.width.half:
            # With SRAM ECC enabled, as on these GPUs, the other half is not preserved.
            words = insert_bit_field(words, self.width.half, np.zeros(1, U32))
        registers[:, lanes] = words


def _select_running_lanes(waves: Waves, values: np.ndarray) -> np.ndarray:
    if values.shape != waves.lanes.shape:
        values = np.broadcast_to(values, waves.lanes.shape)
    return values.reshape(-1)[waves.running_lanes]


def _ignore_cache_hints(instruction: Instruction) -> None:
    for hint in ("sc0", "sc1", "nt", "glc"):
        instruction.pop_flag(hint)


def _decode_scalar_load(instruction: Instruction) -> Step:
    destination, base_text, offset_text = instruction.operands
    _ignore_cache_hints(instruction)
    first_register, word_count = parse_scalar_register(destination), int(instruction.name.partition("x")[2] or 1)
    base, immediate_offset = make_scalar_reader(base_text, U64), instruction.pop_integer("offset")
    if offset_text.lstrip("-")[0].isdigit():
        offset_text, immediate_offset = "0", immediate_offset + int(offset_text, 0)
    offset = make_scalar_reader(offset_text, U32)

    def execute_instruction(waves: Waves) -> None:
        active = np.flatnonzero(waves.active)
        addresses = (base(waves).view(I64) + offset(waves) + immediate_offset)[active]
        if (addresses & 3).any():
            raise InstructionError("its address is not a multiple of 4", int(active[(addresses & 3).argmax()]))
        data = waves.memory.load(instruction.line, addresses, active, 4 * word_count)
        waves.s[active, first_register : first_register + word_count] = data.view(U32)

    return execute_instruction


def _decode_pointer_access(width: Width, stores: bool, instruction: Instruction) -> Step:
    """Decode a global_, flat_ or scratch_ instruction, which has a scalar base, a vector address, or both."""
    segment, texts = instruction.name.split("_")[0], [*instruction.operands, "off"]
    data_text, vector_text, base_text = texts[1 if stores else 0], texts[0 if stores else 1], texts[2]
    transfer = RegisterTransfer(instruction, parse_vector_registers(instruction, data_text), width, stores)
    _ignore_cache_hints(instruction)
    offset, pointer = instruction.pop_integer("offset"), U32 if segment == "scratch" else U64
    terms = [(base_text, pointer), (vector_text, pointer if base_text == "off" else U32)]
    readers = [make_vector_reader(instruction, text, dtype) for text, dtype in terms if text != "off"]

    def execute_instruction(waves: Waves) -> None:
        total = sum((read(waves).astype(I64) for read in readers), np.full((1, 1), offset))
        addresses = _select_running_lanes(waves, total)
        if segment == "global":
            transfer(waves, waves.memory, waves.running_lanes, addresses)
        elif segment == "scratch":
            transfer(waves, waves.scratch, waves.running_lanes, addresses & 0xFFFFFFFF)
        else:
            lanes = np.arange(waves.count * LANES)[waves.running_lanes]
            shared, private = addresses >> 32 == SHARED_APERTURE, addresses >> 32 == PRIVATE_APERTURE
            transfer(waves, waves.shared, lanes[shared], addresses[shared] & 0xFFFFFFFF)
            transfer(waves, waves.scratch, lanes[private], addresses[private] & 0xFFFFFFFF)
            transfer(waves, waves.memory, lanes[~(shared | private)], addresses[~(shared | private)])

    return execute_instruction


def _decode_buffer_access(width: Width, stores: bool, instruction: Instruction) -> Step:
    """Decode a buffer access. Each dword past the descriptor's size loads as zero or is not stored."""
    data_text, vector_text, descriptor_text, scalar_text = instruction.operands
    registers, descriptor = parse_vector_registers(instruction, data_text), parse_scalar_register(descriptor_text)
    _ignore_cache_hints(instruction)
    vector = make_vector_reader(instruction, vector_text if instruction.pop_flag("offen") else "0")
    scalar, immediate_offset = make_vector_reader(instruction, scalar_text), instruction.pop_integer("offset")
    full_transfer, unit = RegisterTransfer(instruction, registers, width, stores), min(width.size, 4)
    dword_transfers = [
        RegisterTransfer(instruction, slice(row, row + 1), Width(4) if width.size > 4 else width, stores)
        for row in range(registers.start, registers.stop)
    ]

    def execute_instruction(waves: Waves) -> None:
        words = waves.s[:, descriptor : descriptor + 4].astype(I64)
        _check_descriptor(waves, words)
        offsets, scalar_offsets = vector(waves).astype(I64) + immediate_offset, scalar(waves)
        addresses = _select_running_lanes(waves, (words[:, :1] | words[:, 1:2] << 32) + scalar_offsets + offsets)
        bytes_in_range = _select_running_lanes(waves, words[:, 2:3] - offsets)
        if (misaligned := (addresses % unit != 0) & (bytes_in_range > 0)).any():
            lane = np.arange(waves.count * LANES)[waves.running_lanes][misaligned.argmax()]
            raise InstructionError(f"its address is not a multiple of {unit}", int(lane) // LANES)
        min_bytes_in_range = (
            bytes_in_range - _select_running_lanes(waves, scalar_offsets) if scalar_offsets.any() else bytes_in_range
        )
        if min_bytes_in_range.min(initial=width.size) >= width.size:
            return full_transfer(waves, waves.memory, waves.running_lanes, addresses)

        lanes = np.arange(waves.count * LANES)[waves.running_lanes]
        units_in_range = np.clip(bytes_in_range, 0, width.size) // unit
        ambiguous = units_in_range != np.clip(min_bytes_in_range, 0, width.size) // unit
        if ambiguous.any():
            cause = "it is in range only if the scalar offset does not count, on which AMD's documents disagree"
            raise InstructionError(cause, int(lanes[ambiguous][0]) // LANES)
        complete = units_in_range == len(dword_transfers)
        if not stores:
            full_transfer.load_zeros(waves, lanes[~complete])
        full_transfer(waves, waves.memory, lanes[complete], addresses[complete])
        partial_units = np.where(complete, 0, units_in_range)
        for index, transfer in enumerate(dword_transfers[: partial_units.max()]):
            transfer(waves, waves.memory, lanes[partial_units > index], addresses[partial_units > index] + 4 * index)

    return execute_instruction


def _check_descriptor(waves: Waves, words: np.ndarray) -> None:
    """Require a raw buffer: no stride, swizzle or added lane ID, and a data format other than "invalid"."""
    invalid = (words[:, 1] >> 16 != 0) | (words[:, 3] >> 23 != 0) | (words[:, 3] >> 15 & 15 == 0)
    if invalid.any() and (invalid := invalid & waves.lanes.any(axis=1)).any():
        raise InstructionError("its descriptor is not that of a raw buffer", int(invalid.argmax()))


def _make_lds_address_reader(instruction: Instruction, text: str, offset: int) -> Reader:
    row = parse_vector_registers(instruction, text).start
    return lambda waves: waves.v[row].reshape(-1)[waves.running_lanes] + offset


def _decode_lds_access(width: Width, stores: bool, instruction: Instruction) -> Step:
    address_text, data_text = instruction.operands if stores else instruction.operands[::-1]
    transfer = RegisterTransfer(instruction, parse_vector_registers(instruction, data_text), width, stores)
    addresses = _make_lds_address_reader(instruction, address_text, instruction.pop_integer("offset"))
    return lambda waves: transfer(waves, waves.shared, waves.running_lanes, addresses(waves))


def _decode_lds_pair_access(size: int, stride: int, stores: bool, instruction: Instruction) -> Step:
    if stores:
        address_text, *data_texts = instruction.operands
        halves = [parse_vector_registers(instruction, text) for text in data_texts]
    else:
        address_text, registers = instruction.operands[1], parse_vector_registers(instruction, instruction.operands[0])
        halves = [
            slice(registers.start, registers.start + size // 4),
            slice(registers.start + size // 4, registers.stop),
        ]
    transfers = [RegisterTransfer(instruction, registers, Width(size), stores) for registers in halves]
    offsets = [instruction.pop_integer(name) * size * stride for name in ("offset0", "offset1")]
    readers = [_make_lds_address_reader(instruction, address_text, offset) for offset in offsets]

    def execute_instruction(waves: Waves) -> None:
        # The first load may overwrite the address register.
        for transfer, addresses in zip(transfers, [read(waves) for read in readers], strict=True):
            transfer(waves, waves.shared, waves.running_lanes, addresses)

    return execute_instruction


def _decode_lds_atomic_add(returns_previous: bool, instruction: Instruction) -> Step:
    *destination_text, address_text, data_text = instruction.operands
    destination = parse_vector_registers(instruction, destination_text[0]).start if returns_previous else None
    data_register = parse_vector_registers(instruction, data_text).start
    read_addresses = _make_lds_address_reader(instruction, address_text, instruction.pop_integer("offset"))

    def execute_instruction(waves: Waves) -> None:
        lanes, addresses = waves.running_lanes, read_addresses(waves)
        if not len(addresses):
            return
        values = waves.v[data_register].reshape(-1)[lanes]
        previous = waves.shared.add_atomically(instruction.line, addresses, waves.wave_index_by_lane[lanes], values)
        if destination is not None:
            waves.v[destination].reshape(-1)[lanes] = previous

    return execute_instruction


def _add_d16_widths(widths: dict[str, Width]) -> dict[str, Width]:
    narrow = {name: width for name, width in widths.items() if width.size < 4}
    return widths | {
        f"{name}_{suffix}": Width(width.size, width.signed, half)
        for name, width in narrow.items()
        for suffix, half in (("d16", LOW_HALF), ("d16_hi", HIGH_HALF))
    }


_WIDTHS = _add_d16_widths(
    {"byte": Width(1), "ubyte": Width(1), "sbyte": Width(1, signed=True)}
    | {"short": Width(2), "ushort": Width(2), "sshort": Width(2, signed=True)}
    | {"dword": Width(4), "dwordx2": Width(8), "dwordx3": Width(12), "dwordx4": Width(16)}
)
_SHARED_WIDTHS = _add_d16_widths(
    {f"{kind}{8 * size}": Width(size, signed=kind == "i") for kind in "bui" for size in (1, 2, 4, 8, 12, 16)}
)

DECODERS: dict[str, Decoder] = {f"s_load_dword{count}": _decode_scalar_load for count in ("", "x2", "x4", "x8", "x16")}
for _stores, _verb, _shared_verb in ((False, "load", "read"), (True, "store", "write")):
    for _name, _width in _WIDTHS.items():
        DECODERS[f"buffer_{_verb}_{_name}"] = partial(_decode_buffer_access, _width, _stores)
        for _segment in ("global", "flat", "scratch"):
            DECODERS[f"{_segment}_{_verb}_{_name}"] = partial(_decode_pointer_access, _width, _stores)
    for _name, _width in _SHARED_WIDTHS.items():
        DECODERS[f"ds_{_shared_verb}_{_name}"] = partial(_decode_lds_access, _width, _stores)
    for _size in (4, 8):
        DECODERS[f"ds_{_shared_verb}2_b{8 * _size}"] = partial(_decode_lds_pair_access, _size, 1, _stores)
        DECODERS[f"ds_{_shared_verb}2st64_b{8 * _size}"] = partial(_decode_lds_pair_access, _size, 64, _stores)
DECODERS["ds_add_u32"] = partial(_decode_lds_atomic_add, False)
DECODERS["ds_add_rtn_u32"] = partial(_decode_lds_atomic_add, True)
