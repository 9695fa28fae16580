"""The semantics of the vector integer instructions."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jitgemm.emulator.isa import bits
from jitgemm.emulator.isa.operands import I64, U32, U64, Operation
from jitgemm.emulator.waves import LANE

_LOWER_LANE_MASK = (np.ones(1, U64) << LANE.astype(U64)) - 1


def _swap_operands(function: Callable[..., object]) -> Callable[..., object]:
    return lambda a, b, *rest: function(b, a, *rest)


def _extract_low_24(value: np.ndarray) -> np.ndarray:
    return value << 8 >> 8


def _concatenate_dwords(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return high.astype(U64) << 32 | low


def _compute_median(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _multiply_add_64(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The carry-out is bit 64 of the exact sum."""
    product = bits.multiply_wide(a, b)
    total = product + c
    return total, total < c if c.dtype == U64 else np.where((product < 0) == (c < 0), c < 0, total < 0)


def _permute_bytes(high: np.ndarray, low: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    source_bytes, result = _concatenate_dwords(high, low), np.zeros(1, U64)
    for bit_offset in range(0, 32, 8):
        selector = (selectors >> bit_offset & 255).astype(U64)
        byte = source_bytes >> (selector & 7) * 8 & 255
        if selector.max() > 7:  # 8 to 11 replicate a 16-bit word's sign, 12 is 0x00, and the rest are 0xFF
            sign = (source_bytes >> (selector & 3) * 16 + 15 & 1) * 255
            byte = np.where(selector < 8, byte, np.where(selector < 12, sign, (selector > 12).astype(U64) * 255))
        result = result | byte << bit_offset
    return result


def apply_truth_table(table: int, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    result = np.zeros(1, a.dtype)
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _make_typed_operations(type_name: str) -> dict[str, Operation]:
    binary, ternary = f"{type_name} = {type_name} {type_name}", f"{type_name} = {type_name} {type_name} {type_name}"
    return {
        f"v_add_{type_name}": Operation(binary, np.add),
        f"v_sub_{type_name}": Operation(binary, np.subtract),
        f"v_subrev_{type_name}": Operation(binary, _swap_operands(np.subtract)),
        f"v_min_{type_name}": Operation(binary, np.minimum),
        f"v_max_{type_name}": Operation(binary, np.maximum),
        f"v_min3_{type_name}": Operation(ternary, lambda a, b, c: np.minimum(np.minimum(a, b), c)),
        f"v_max3_{type_name}": Operation(ternary, lambda a, b, c: np.maximum(np.maximum(a, b), c)),
        f"v_med3_{type_name}": Operation(ternary, _compute_median),
    }


def _make_multiply_operations(sign: str) -> dict[str, Operation]:
    short, type_name, wide = f"{sign}16", f"{sign}32", f"{sign}64"
    binary = f"{type_name} = {type_name} {type_name}"
    return {
        f"v_mul_hi_{type_name}": Operation(binary, bits.multiply_high),
        f"v_mul_{type_name}_{sign}24": Operation(binary, lambda a, b: _extract_low_24(a) * _extract_low_24(b)),
        f"v_mul_hi_{type_name}_{sign}24": Operation(
            binary, lambda a, b: bits.multiply_high(_extract_low_24(a), _extract_low_24(b))
        ),
        f"v_mad_{type_name}_{sign}24": Operation(
            f"{binary} {type_name}", lambda a, b, c: _extract_low_24(a) * _extract_low_24(b) + c
        ),
        f"v_mad_{wide}_{type_name}": Operation(f"{wide} mask = {type_name} {type_name} {wide}", _multiply_add_64),
        f"v_mad_{type_name}_{short}": Operation(
            f"{type_name} = {short} {short} {type_name}", lambda a, b, c: a.astype(c.dtype) * b + c
        ),
        f"v_mad_{short}": Operation(f"{short} = {short} {short} {short}", lambda a, b, c: a * b + c),
        f"v_mad_legacy_{short}": Operation(f"{short} = {short} {short} {short}", lambda a, b, c: a * b + c),
        f"v_bfe_{type_name}": Operation(
            f"{type_name} = {type_name} u32 u32", lambda a, offset, width: bits.extract_bit_field(a, offset, width & 31)
        ),
    }


_UNARY, _BINARY, _TERNARY = "u32 = u32", "u32 = u32 u32", "u32 = u32 u32 u32"
OPERATIONS = {
    **_make_typed_operations("u32"),
    **_make_typed_operations("i32"),
    **_make_typed_operations("u16"),
    **_make_typed_operations("i16"),
    **_make_multiply_operations("u"),
    **_make_multiply_operations("i"),
    **dict.fromkeys(
        ("v_mov_b32", "v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32"), Operation(_UNARY, lambda a: a)
    ),
    "v_mov_b64": Operation("u64 = u64", lambda a: a),
    "v_cndmask_b32": Operation("u32 = u32 u32 mask", lambda a, b, condition: np.where(condition, b, a)),
    "v_not_b32": Operation(_UNARY, np.invert),
    "v_and_b32": Operation(_BINARY, np.bitwise_and),
    "v_or_b32": Operation(_BINARY, np.bitwise_or),
    "v_xor_b32": Operation(_BINARY, np.bitwise_xor),
    "v_xnor_b32": Operation(_BINARY, lambda a, b: ~(a ^ b)),
    "v_or3_b32": Operation(_TERNARY, lambda a, b, c: a | b | c),
    "v_and_or_b32": Operation(_TERNARY, lambda a, b, c: a & b | c),
    "v_bitop3_b32": Operation(_TERNARY, apply_truth_table),
    "v_bitop3_b16": Operation("u16 = u16 u16 u16", apply_truth_table),
    "v_bfi_b32": Operation(_TERNARY, lambda mask, a, b: mask & a | ~mask & b),
    "v_bfm_b32": Operation(_BINARY, partial(bits.make_bit_mask, dtype=U32)),
    "v_bfrev_b32": Operation(_UNARY, bits.reverse_bits),
    "v_bcnt_u32_b32": Operation(_BINARY, lambda a, b: bits.count_ones(a) + b),
    "v_ffbh_u32": Operation(_UNARY, bits.count_leading_zeros),
    "v_ffbh_i32": Operation("u32 = i32", bits.count_leading_sign_bits),
    "v_ffbl_b32": Operation(_UNARY, bits.count_trailing_zeros),
    "v_mbcnt_lo_u32_b32": Operation(_BINARY, lambda a, b: bits.count_ones(a & _LOWER_LANE_MASK) + b),
    "v_mbcnt_hi_u32_b32": Operation(_BINARY, lambda a, b: bits.count_ones(a & _LOWER_LANE_MASK >> 32) + b),
    "v_perm_b32": Operation(_TERNARY, _permute_bytes),
    "v_alignbit_b32": Operation(_TERNARY, lambda a, b, c: _concatenate_dwords(a, b) >> (c & 31)),
    "v_alignbyte_b32": Operation(_TERNARY, lambda a, b, c: _concatenate_dwords(a, b) >> (c & 3) * 8),
    "v_mul_lo_u32": Operation(_BINARY, np.multiply),
    "v_mul_lo_u16": Operation("u16 = u16 u16", np.multiply),
    "v_add3_u32": Operation(_TERNARY, lambda a, b, c: a + b + c),
    "v_xad_u32": Operation(_TERNARY, lambda a, b, c: (a ^ b) + c),
    "v_sad_u32": Operation(_TERNARY, lambda a, b, c: np.abs(a.astype(I64) - b) + c),
    "v_lshl_add_u32": Operation(_TERNARY, lambda a, b, c: bits.shift_left(a, b) + c),
    "v_lshl_add_u64": Operation("u64 = u64 u32 u64", lambda a, b, c: bits.shift_left(a, b & 7) + c),
    "v_add_lshl_u32": Operation(_TERNARY, lambda a, b, c: bits.shift_left(a + b, c)),
    "v_lshl_or_b32": Operation(_TERNARY, lambda a, b, c: bits.shift_left(a, b) | c),
    "v_add_co_u32": Operation("u32 mask = u32 u32", bits.add_with_carry),
    "v_addc_co_u32": Operation("u32 mask = u32 u32 mask", bits.add_with_carry),
    "v_sub_co_u32": Operation("u32 mask = u32 u32", bits.subtract_with_borrow),
    "v_subb_co_u32": Operation("u32 mask = u32 u32 mask", bits.subtract_with_borrow),
    "v_subrev_co_u32": Operation("u32 mask = u32 u32", _swap_operands(bits.subtract_with_borrow)),
    "v_subbrev_co_u32": Operation("u32 mask = u32 u32 mask", _swap_operands(bits.subtract_with_borrow)),
}
for _width in (16, 32, 64):
    OPERATIONS[f"v_lshlrev_b{_width}"] = Operation(f"u{_width} = u32 u{_width}", _swap_operands(bits.shift_left))
    OPERATIONS[f"v_lshrrev_b{_width}"] = Operation(f"u{_width} = u32 u{_width}", _swap_operands(bits.shift_right))
    OPERATIONS[f"v_ashrrev_i{_width}"] = Operation(f"i{_width} = u32 i{_width}", _swap_operands(bits.shift_right))
    for _type_name in (f"u{_width}", f"i{_width}"):
        OPERATIONS |= {
            f"v_cmp_{name}_{_type_name}": Operation(f"mask = {_type_name} {_type_name}", function)
            for name, function in bits.COMPARISONS.items()
        }

# With `clamp`, these saturate instead of wrapping.
SATURATING = {
    f"v_{name}_{type_name}" for name in ("add", "sub", "subrev") for type_name in ("u16", "i16", "u32", "i32")
}
