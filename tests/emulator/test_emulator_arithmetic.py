"""C expressions give the same bits on the emulator as on the host, whichever instructions hipcc selects."""

import ctypes
import subprocess

import numpy as np
import pytest
from probe_kernels import TARGETS, run_probe

from jitgemm.emulator.hip_stub import find_c_compiler

INPUT_COUNT = 512
# a, b, c are u32; A, B, C are u64; x, y, z are the floats with the bits of a, b, c.
INTEGER_EXPRESSIONS = [
    *("a + b + c", "a - b", "a * b + c", "a & b | c", "a ^ ~b", "(a & b) | (~a & c)", "a & ~b", "~(a | b)"),
    *("a << (b & 31)", "a >> (b & 31)", "(int)a >> (b & 31)", "a << 7 | a >> 25", "(a << 3) + b", "(a + b) << 5"),
    *("a >> 5 & 0x7ff", "(int)(a << 7) >> 20", "(signed char)a", "(short)a", "(1u << (a & 31)) - 1"),
    *("a / (b | 1)", "a % (b >> 17 | 1)", "(int)a / (int)(b & ~1u | 2)", "(int)a % 7", "(a & 4095) / (b & 63 | 1)"),
    *("a < b ? a : b", "(int)a > (int)b ? a : b", "(int)a < 0 ? -a : a", "a > b ? a - b : 0", "a == 0 ? b : c"),
    *("(int)a < -9 ? -9 : (int)a > 50 ? 50 : a", "a + b < a ? ~0u : a + b", "a & 256 ? b : c", "a | 1u << (b & 31)"),
    *("(a & 0xffffff) * (b & 0xffffff) + c", "((int)(a << 8) >> 8) * (i64)((int)(b << 8) >> 8)"),
    *("(u16)(a * b + c)", "(u8)(a >> 8) + (u16)(b >> 16)", "(u8)(a >> 16) * (signed char)(b >> 8)"),
    *("(u16)a < (u16)b", "(short)a >> (b & 15)", "a & 0xffff | b << 16", "a >> 16 | b & 0xffff0000"),
    *("__builtin_popcount(a)", "a ? __builtin_clz(a) : 32", "a ? __builtin_ctz(a) : 32", "__builtin_bswap32(a)"),
    *("A + B", "A - B", "A * B + C", "(u64)a * b + C", "(i64)(int)a * (int)b + C", "(A << 2) + B", "A & ~B", "-A"),
    *("A << (c & 63)", "A >> (c & 63)", "(i64)A >> (c & 63)", "A < B", "(i64)A >= (i64)B", "A == B ? C : A"),
    *("A / (B >> (c & 63) | 1)", "(i64)A % (i64)(b | 2)", "(i64)A / 1000", "A ? __builtin_clzll(A) : 64"),
    *(
        "__builtin_popcountll(A)",
        "A & 0xfffffff0",
        "A + 0x80000000",
        "A | -4096",
        "A & -0x12345678ll",
        "A < 0x90000000",
    ),
    *("(i64)A < -100000", "(i64)A > 0x90000000ll", "a < 40000", "(int)a > -20000", "a * -300"),
]
FLOAT_EXPRESSIONS = [
    *("x + y", "x - y", "x * y", "x / y", "1 / x", "x / 448", "__builtin_fmaf(x, y, z)", "-__builtin_fabsf(x) * y"),
    *("__builtin_fmaf(x, 3.7f, y)", "__builtin_fmaf(x, y, -(x * y))", "__builtin_sqrtf(x)", "x < y ? y : z"),
    *("!(x >= y) ? -x : z", "x != x ? y : z", "__builtin_isinf(x) ? y : z", "__builtin_isnormal(x) ? y : z"),
    *("__builtin_floorf(x)", "__builtin_ceilf(x)", "__builtin_truncf(x)", "__builtin_rintf(x)"),
    *("__builtin_copysignf(x, y)", "__builtin_ldexpf(x, (signed char)b)", "(float)a", "(float)(int)a", "(float)A"),
    *("(float)(i64)A", "(float)(u8)(a >> 8)", "__builtin_fabsf(x) < 2e9f ? (float)((int)x ^ 1) : 0"),
    "(float)((double)x * y + 0.5)",
]
EXPRESSIONS = [
    *(f"(u64)({text})" for text in INTEGER_EXPRESSIONS),
    *(f"canonicalize_nan({text})" for text in FLOAT_EXPRESSIONS),
]
STATEMENTS = f"""
  _Pragma("STDC FP_CONTRACT OFF")
  const u32 a = in[i], b = in[{INPUT_COUNT} + i], c = in[{2 * INPUT_COUNT} + i];
  const u64 A = (u64)a << 32 | b, B = (u64)c << 32 | a, C = (u64)b << 32 | c;
  const float x = bits_as_float(a), y = bits_as_float(b), z = bits_as_float(c);
  #define canonicalize_nan(e) ({{ const float f = (e); f != f ? ~0u : float_as_bits(f); }})
""" + "".join(f"  results[{row * INPUT_COUNT} + i] = {text};\n" for row, text in enumerate(EXPRESSIONS))
HOST_SOURCE = """
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef long long i64; typedef unsigned long long u64;
static float bits_as_float(u32 bits) { return (union { u32 u; float f; }){.u = bits}.f; }
static u32 float_as_bits(float value) { return (union { u32 u; float f; }){.f = value}.u; }
void evaluate_expressions(const u32* in, u64* results) { for (int i = 0; i < %d; ++i) { %s } }
"""


def make_inputs():
    rng = np.random.default_rng(0)
    boundary_values = [
        0,
        1,
        2,
        0xFFFF,
        0x7FFFFFFF,
        0x80000000,
        0xFFFFFFFF,
        0x7F800000,
        0xFF800000,
        0x00800000,
        0x7F7FFFFF,
    ]
    values = rng.integers(0, 2**32, (3, INPUT_COUNT), np.uint32)
    values[:, :128] = rng.choice(np.array(boundary_values, np.uint32), (3, 128))
    values[:, 128:256] = rng.normal(0, 30, (3, 128)).astype(np.float32).view(np.uint32)
    return values


@pytest.fixture(scope="module")
def host_results(tmp_path_factory):
    library = tmp_path_factory.mktemp("host") / "evaluate_expressions.so"
    command = [
        find_c_compiler(),
        "-xc",
        "-w",
        "-fwrapv",
        "-ffp-contract=off",
        "-shared",
        "-fPIC",
        "-o",
        library,
        "-",
        "-lm",
    ]
    subprocess.run(command, input=HOST_SOURCE % (INPUT_COUNT, STATEMENTS), text=True, check=True)
    inputs, results = make_inputs(), np.zeros((len(EXPRESSIONS), INPUT_COUNT), np.uint64)
    ctypes.CDLL(str(library)).evaluate_expressions(inputs.ctypes, results.ctypes)
    return results


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("unit", ["vector", "scalar"])
def test_arithmetic_matches_host_results(host_results, target, unit):
    # A wave-uniform index moves the integer arithmetic to the scalar unit.
    index, threads = ("block * 64 + thread", 64) if unit == "vector" else ("block", 1)
    body = f"const int i = {index}; u64* results = (u64*)out; {{ {STATEMENTS} }}"
    out = run_probe(body, make_inputs(), 2 * host_results.size, target, blocks=INPUT_COUNT // threads, threads=threads)
    mismatches = (out.view(np.uint64).reshape(host_results.shape) != host_results).any(axis=1)
    assert [text for text, differs in zip(EXPRESSIONS, mismatches, strict=True) if differs] == []
