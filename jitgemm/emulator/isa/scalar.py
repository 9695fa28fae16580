"""Scalar arithmetic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgemm.emulator.isa import bits
from jitgemm.emulator.isa.instruction import Decoder, Instruction, Step
from jitgemm.emulator.isa.operands import (
    I32,
    I64,
    MASK,
    U32,
    U64,
    Operation,
    make_scalar_reader,
    make_scalar_writer,
    reinterpret_reader,
)
from jitgemm.emulator.waves import Waves

_LOGIC: dict[str, Callable[..., np.ndarray]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}


def _add_nonzero_flag(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """Most instructions set SCC if their result is not zero."""
    return lambda *values: (result := function(*values), result != 0)


def _add_overflow_flag(total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return total, total != total.astype(I32)


def _extract_bit_field(value: np.ndarray, offset_and_width: np.ndarray) -> np.ndarray:
    return bits.extract_bit_field(value, offset_and_width, offset_and_width >> 16 & 127)


def _shift_add(shift: int, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return bits.add_with_carry(a.astype(I64) << shift, b)


def _make_sized_operations(width: int) -> dict[str, Operation]:
    u, i, one = f"u{width}", f"i{width}", np.ones(1, f"u{width // 8}")
    return {
        **{
            f"s_{name}_b{width}": Operation(f"{u} mask = {u} {u}", _add_nonzero_flag(logic))
            for name, logic in _LOGIC.items()
        },
        f"s_mov_b{width}": Operation(f"{u} = {u}", lambda a: a),
        f"s_not_b{width}": Operation(f"{u} mask = {u}", _add_nonzero_flag(np.invert)),
        f"s_cselect_b{width}": Operation(f"{u} = {u} {u} mask", lambda a, b, scc: np.where(scc, a, b)),
        f"s_lshl_b{width}": Operation(f"{u} mask = {u} u32", _add_nonzero_flag(bits.shift_left)),
        f"s_lshr_b{width}": Operation(f"{u} mask = {u} u32", _add_nonzero_flag(bits.shift_right)),
        f"s_ashr_i{width}": Operation(f"{i} mask = {i} u32", _add_nonzero_flag(bits.shift_right)),
        f"s_bfe_u{width}": Operation(f"{u} mask = {u} u32", _add_nonzero_flag(_extract_bit_field)),
        f"s_bfe_i{width}": Operation(f"{i} mask = {i} u32", _add_nonzero_flag(_extract_bit_field)),
        f"s_bfm_b{width}": Operation(f"{u} = u32 u32", partial(bits.make_bit_mask, dtype=one.dtype)),
        f"s_brev_b{width}": Operation(f"{u} = {u}", bits.reverse_bits),
        f"s_bcnt1_i32_b{width}": Operation(f"u32 mask = {u}", _add_nonzero_flag(bits.count_ones)),
        f"s_ff1_i32_b{width}": Operation(f"u32 = {u}", bits.count_trailing_zeros),
        f"s_flbit_i32_b{width}": Operation(f"u32 = {u}", bits.count_leading_zeros),
        f"s_bitset0_b{width}": Operation(f"{u} = {u} u32", lambda a, bit: a & ~bits.shift_left(one, bit)),
        f"s_bitset1_b{width}": Operation(f"{u} = {u} u32", lambda a, bit: a | bits.shift_left(one, bit)),
        f"s_bitcmp0_b{width}": Operation(f"mask = {u} u32", lambda a, bit: bits.shift_right(a, bit) & 1 == 0),
        f"s_bitcmp1_b{width}": Operation(f"mask = {u} u32", lambda a, bit: bits.shift_right(a, bit) & 1 == 1),
    }


# A mask in these signatures is SCC, which has no operand.
_OPERATIONS = {
    **_make_sized_operations(32),
    **_make_sized_operations(64),
    "s_add_u32": Operation("u32 mask = u32 u32", bits.add_with_carry),
    "s_addc_u32": Operation("u32 mask = u32 u32 mask", bits.add_with_carry),
    "s_sub_u32": Operation("u32 mask = u32 u32", bits.subtract_with_borrow),
    "s_subb_u32": Operation("u32 mask = u32 u32 mask", bits.subtract_with_borrow),
    "s_add_i32": Operation("i32 mask = i32 i32", lambda a, b: _add_overflow_flag(a.astype(I64) + b)),
    "s_sub_i32": Operation("i32 mask = i32 i32", lambda a, b: _add_overflow_flag(a.astype(I64) - b)),
    "s_mul_i32": Operation("u32 = u32 u32", np.multiply),
    "s_abs_i32": Operation("i32 mask = i32", _add_nonzero_flag(np.abs)),
    "s_absdiff_i32": Operation("i32 mask = i32 i32", _add_nonzero_flag(lambda a, b: np.abs(a - b))),
    "s_sext_i32_i8": Operation("i32 = i32", lambda a: a << 24 >> 24),
    "s_sext_i32_i16": Operation("i32 = i32", lambda a: a << 16 >> 16),
    "s_flbit_i32": Operation("u32 = i32", bits.count_leading_sign_bits),
    "s_flbit_i32_i64": Operation("u32 = i64", bits.count_leading_sign_bits),
    "s_pack_ll_b32_b16": Operation("u32 = u32 u32", lambda a, b: a & 0xFFFF | b << 16),
    "s_pack_lh_b32_b16": Operation("u32 = u32 u32", lambda a, b: a & 0xFFFF | b & 0xFFFF0000),
    "s_pack_hh_b32_b16": Operation("u32 = u32 u32", lambda a, b: a >> 16 | b & 0xFFFF0000),
    **{f"s_lshl{shift}_add_u32": Operation("u32 mask = u32 u32", partial(_shift_add, shift)) for shift in (1, 2, 3, 4)},
}
for _type_name in ("i32", "u32"):
    _OPERATIONS[f"s_mul_hi_{_type_name}"] = Operation(f"{_type_name} = {_type_name} {_type_name}", bits.multiply_high)
    _OPERATIONS[f"s_min_{_type_name}"] = Operation(
        f"{_type_name} mask = {_type_name} {_type_name}", lambda a, b: (np.minimum(a, b), a < b)
    )
    _OPERATIONS[f"s_max_{_type_name}"] = Operation(
        f"{_type_name} mask = {_type_name} {_type_name}", lambda a, b: (np.maximum(a, b), a > b)
    )
for _type_name in ("i32", "u32", "u64"):
    _OPERATIONS |= {
        f"s_cmp_{name}_{_type_name}": Operation(f"mask = {_type_name} {_type_name}", function)
        for name, function in bits.COMPARISONS.items()
    }

# SOPK instructions, whose last operand is a 16-bit constant.
_SOPK_FORMS = {"s_movk_i32": "s_mov_b32", "s_addk_i32": "s_add_i32", "s_mulk_i32": "s_mul_i32"}
_SOPK_FORMS |= {name.replace("cmp", "cmpk"): name for name in _OPERATIONS if name.startswith("s_cmp_")}
_UPDATES_DESTINATION = ("s_addk", "s_mulk", "s_bitset")


def _decode_arithmetic(instruction: Instruction) -> Step:
    name, operands = instruction.name, instruction.operands
    operation = _OPERATIONS[_SOPK_FORMS.get(name, name)]
    if name in _SOPK_FORMS and name.endswith("i32"):
        operands[-1] = str((int(operands[-1], 0) & 0xFFFF ^ 0x8000) - 0x8000)
    if name.startswith(_UPDATES_DESTINATION):
        operands.insert(0, operands[0])
    texts, function = iter(operands), operation.function
    writers = [_set_scc if dtype == MASK else make_scalar_writer(next(texts), dtype) for dtype in operation.results]
    readers = [
        _get_scc if t == MASK else reinterpret_reader(make_scalar_reader(next(texts), t), t) for t in operation.sources
    ]

    def execute_instruction(waves: Waves) -> None:
        results = function(*[read(waves) for read in readers])
        for write, result in zip(writers, results if len(writers) > 1 else (results,), strict=True):
            write(waves, result)

    return execute_instruction


def _get_scc(waves: Waves) -> np.ndarray:
    return waves.scc


def _set_scc(waves: Waves, value: np.ndarray) -> None:
    waves.scc[:] = value


def _decode_save_exec(instruction: Instruction) -> Step:
    logic = _LOGIC[instruction.name.split("_")[1]]
    save, read = make_scalar_writer(instruction.operands[0], U64), make_scalar_reader(instruction.operands[1], U64)

    def execute_instruction(waves: Waves) -> None:
        result = logic(read(waves), waves.exec)
        save(waves, waves.exec)
        waves.exec[:] = result
        waves.scc[:] = (result != 0).astype(U32)
        waves.update_lane_masks()

    return execute_instruction


DECODERS: dict[str, Decoder] = {
    **dict.fromkeys([*_OPERATIONS, *_SOPK_FORMS], _decode_arithmetic),
    **{f"s_{name}_saveexec_b64": _decode_save_exec for name in _LOGIC},
}
