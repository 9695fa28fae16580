"""The semantics of the vector floating-point instructions."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jitgemm.emulator.isa import floats
from jitgemm.emulator.isa.floats import F64, compute_maximum, compute_minimum
from jitgemm.emulator.isa.operands import F32, TYPES, U16, U32, U64, Operation

_COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "lt": np.less,
    "eq": np.equal,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
}
_NEGATIONS = {"nlt": "lt", "neq": "eq", "nle": "le", "ngt": "gt", "nge": "ge", "nlg": "lg", "u": "o"}


def _negate_comparison(comparison: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda a, b: ~comparison(a, b)


def _make_approximation(function: Callable[[np.ndarray], np.ndarray]) -> Operation:
    """The hardware result is within 1 ULP of this one, and always flushes denormals."""
    return Operation(
        "f32 = f32", lambda a: floats.flush_denormals(function(floats.flush_denormals(a).astype(F64)).astype(F32))
    )


def _make_nan_propagating(function: Callable[..., np.ndarray]) -> Operation:
    def reduce_operands(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        result = function(function(a, b), c)
        for value in (c, b, a):
            result = np.where(np.isnan(value), floats.quiet_nans(value), result)
        return result

    return Operation("f32 = f32 f32 f32", reduce_operands)


def _make_typed_operations(type_name: str) -> dict[str, Operation]:
    unary, binary, comparison = (
        f"{type_name} = {type_name}",
        f"{type_name} = {type_name} {type_name}",
        f"mask = {type_name} {type_name}",
    )
    return {
        f"v_add_{type_name}": Operation(binary, np.add),
        f"v_sub_{type_name}": Operation(binary, np.subtract),
        f"v_subrev_{type_name}": Operation(binary, lambda a, b: b - a),
        f"v_mul_{type_name}": Operation(binary, np.multiply),
        f"v_min_{type_name}": Operation(binary, compute_minimum),
        f"v_max_{type_name}": Operation(binary, compute_maximum),
        f"v_min3_{type_name}": Operation(
            f"{binary} {type_name}", lambda a, b, c: compute_minimum(compute_minimum(a, b), c)
        ),
        f"v_max3_{type_name}": Operation(
            f"{binary} {type_name}", lambda a, b, c: compute_maximum(compute_maximum(a, b), c)
        ),
        f"v_med3_{type_name}": Operation(f"{binary} {type_name}", floats.compute_median),
        f"v_trunc_{type_name}": Operation(unary, np.trunc),
        f"v_floor_{type_name}": Operation(unary, np.floor),
        f"v_ceil_{type_name}": Operation(unary, np.ceil),
        f"v_rndne_{type_name}": Operation(unary, np.rint),
        f"v_ldexp_{type_name}": Operation(f"{unary} {'i16' if type_name == 'f16' else 'i32'}", np.ldexp),
        f"v_cmp_class_{type_name}": Operation(f"mask = {type_name} u32", floats.match_float_classes),
        **{f"v_cmp_{name}_{type_name}": Operation(comparison, function) for name, function in _COMPARISONS.items()},
        **{
            f"v_cmp_{name}_{type_name}": Operation(comparison, _negate_comparison(_COMPARISONS[positive]))
            for name, positive in _NEGATIONS.items()
        },
    }


def _extract_byte(byte_index: int, value: np.ndarray) -> np.ndarray:
    return value >> 8 * byte_index & 255


def _pack_halves(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return low.astype(U32) | high.astype(U32) << 16


def _make_packing_conversion(convert: Callable[[np.ndarray], np.ndarray]) -> Operation:
    return Operation("u32 = f32 f32", lambda a, b: _pack_halves(convert(a), convert(b)))


_FMA = Operation("f32 = f32 f32 f32", floats.compute_fma)
OPERATIONS = {
    **_make_typed_operations("f16"),
    **_make_typed_operations("f32"),
    **_make_typed_operations("f64"),
    **dict.fromkeys(("v_fma_f32", "v_fmac_f32", "v_fmaak_f32", "v_fmamk_f32"), _FMA),
    "v_fma_f16": Operation("f16 = f16 f16 f16", floats.compute_fma),
    "v_minimum3_f32": _make_nan_propagating(compute_minimum),
    "v_maximum3_f32": _make_nan_propagating(compute_maximum),
    "v_rcp_f32": _make_approximation(np.reciprocal),
    "v_rcp_iflag_f32": _make_approximation(np.reciprocal),
    "v_sqrt_f32": _make_approximation(np.sqrt),
    "v_rsq_f32": _make_approximation(lambda a: 1 / np.sqrt(a)),
    "v_exp_f32": _make_approximation(np.exp2),
    "v_log_f32": _make_approximation(np.log2),
    "v_frexp_mant_f32": Operation("f32 = f32", lambda a: np.frexp(a)[0]),
    "v_frexp_exp_i32_f32": Operation("i32 = f32", lambda a: np.frexp(a)[1] * np.isfinite(a)),
    "v_div_scale_f32": Operation("f32 mask = f32 f32 f32", floats.scale_division_operand),
    "v_div_fmas_f32": Operation("f32 = f32 f32 f32 mask", floats.refine_quotient),
    "v_div_fixup_f32": Operation("f32 = f32 f32 f32", floats.fix_up_quotient),
    "v_cvt_f16_f32": Operation("f16 = f32", floats.convert_to_float16),
    "v_cvt_f32_f16": Operation("f32 = f16", floats.quiet_nans),
    "v_cvt_f32_bf16": Operation("u32 = u32", lambda a: a << 16),
    "v_cvt_f32_f64": Operation("f32 = f64", lambda a: a),
    "v_cvt_f64_f32": Operation("f64 = f32", lambda a: a),
    **{
        f"v_cvt_f32_ubyte{byte_index}": Operation("f32 = u32", partial(_extract_byte, byte_index))
        for byte_index in range(4)
    },
    "v_cvt_pk_bf16_f32": _make_packing_conversion(floats.convert_to_bfloat16),
    "v_cvt_pk_f16_f32": _make_packing_conversion(lambda a: floats.convert_to_float16(a).view(U16)),
    "v_cvt_pkrtz_f16_f32": _make_packing_conversion(floats.convert_to_float16_toward_zero),
    "v_pack_b32_f16": Operation("u32 = f16 f16", lambda a, b: _pack_halves(a.view(U16), b.view(U16))),
}
for _float, _bits in (("f16", 16), ("f32", 32), ("f64", 32)):
    for _integer in (f"i{_bits}", f"u{_bits}"):
        _convert = partial(floats.convert_to_integer, dtype=TYPES[_integer])
        OPERATIONS[f"v_cvt_{_integer}_{_float}"] = Operation(f"{_integer} = {_float}", _convert)
        OPERATIONS[f"v_cvt_{_float}_{_integer}"] = Operation(f"{_float} = {_integer}", lambda a: a)


def _make_float8_conversions(name: str, float8: floats.Float8Format) -> dict[str, Operation]:
    return {
        f"v_cvt_f32_{name}": Operation("f32 = u32", lambda a: float8.values[a & 255]),
        f"v_cvt_pk_f32_{name}": Operation("u64 = u32", lambda a: float8.pairs[a & 0xFFFF].astype(U64)),
        f"v_cvt_pk_{name}_f32": Operation(
            "u16 = f32 f32", lambda a, b: float8.encode_values(a) | float8.encode_values(b) << 8
        ),
    }


# The same mnemonic uses a different 8-bit format on each target.
FLOAT8_OPERATIONS = {
    target: _make_float8_conversions("fp8", formats["fp8"]) | _make_float8_conversions("bf8", formats["bf8"])
    for target, formats in floats.FLOAT8_FORMATS.items()
}
