"""Operand modifiers, cross-lane moves and matrix instructions, compared with the ISA's definitions."""

import numpy as np
import pytest
import torch
from probe_kernels import run_probe

LANE = np.arange(64, dtype=np.uint32)
A, B, OLD = np.random.default_rng(2).integers(0, 2**32, (3, 64), np.uint32) & 0xBBFFBBFF  # finite as fp16 too
FULL_MASKS = "row_mask:0xf bank_mask:0xf"


def view_low_fp16(bits):
    return bits.astype(np.uint16).view(np.float16)


def pack_halves(first, second):
    return first.view(np.uint16) | second.view(np.uint16).astype(np.uint32) << 16


def sign_extend_byte(bits):
    return bits.astype(np.int8).astype(np.uint32)


# %0 starts as OLD; %1 and %2 are A and B; %3 is four times the lane index.
INSTRUCTIONS = {
    f"v_mov_b32_dpp %0, %1 quad_perm:[1,0,3,3] {FULL_MASKS}": A[LANE & 60 | np.array([1, 0, 3, 3])[LANE & 3]],
    f"v_mov_b32_dpp %0, %1 row_shr:2 {FULL_MASKS}": np.where(LANE % 16 >= 2, np.roll(A, 2), OLD),
    f"v_add_u32_dpp %0, %1, %2 row_shl:3 {FULL_MASKS} bound_ctrl:1": np.where(LANE % 16 < 13, np.roll(A, -3), 0) + B,
    f"v_mov_b32_dpp %0, %1 row_ror:4 {FULL_MASKS}": np.roll(A.reshape(4, 16), 4, axis=1).ravel(),
    f"v_mov_b32_dpp %0, %1 wave_shr:1 {FULL_MASKS}": np.where(LANE > 0, np.roll(A, 1), OLD),
    f"v_mov_b32_dpp %0, %1 wave_rol:1 {FULL_MASKS}": np.roll(A, -1),
    f"v_mov_b32_dpp %0, %1 row_half_mirror {FULL_MASKS}": A.reshape(8, 8)[:, ::-1].ravel(),
    "v_mov_b32_dpp %0, %1 row_mirror row_mask:0xf bank_mask:0x1": np.where(LANE % 16 < 4, A[LANE ^ 15], OLD),
    "v_mov_b32_dpp %0, %1 row_bcast:15 row_mask:0xa bank_mask:0xf": np.where(LANE & 16, A[LANE & 32 | 15], OLD),
    "v_mov_b32_dpp %0, %1 row_bcast:31 row_mask:0xc bank_mask:0xf": np.where(LANE & 32, A[31], OLD),
    "ds_bpermute_b32 %0, %3, %1 offset:20": np.roll(A, -5),
    "ds_permute_b32 %0, %3, %1 offset:20": np.roll(A, 5),
    "ds_swizzle_b32 %0, %1 offset:swizzle(SWAP,16)": A[LANE ^ 16],
    "ds_swizzle_b32 %0, %1 offset:swizzle(BROADCAST,8,3)": A[LANE & 56 | 3],
    "ds_swizzle_b32 %0, %1 offset:swizzle(QUAD_PERM,3,2,1,0)": A[LANE ^ 3],
    "v_readlane_b32 vcc_lo, %1, 37; v_writelane_b32 %0, vcc_lo, 5": np.where(LANE == 5, A[37], OLD),
    "v_mbcnt_lo_u32_b32 %0, -1, 0; v_mbcnt_hi_u32_b32 %0, -1, %0": LANE,
    "v_permlane32_swap_b32 %0, %1": np.concatenate([OLD[:32], A[:32]]),
    "v_permlane16_swap_b32 %1, %0": np.where(LANE & 16, OLD, A[LANE | 16]),
    "v_swap_b32 %1, %0": A,
    "v_accvgpr_write_b32 a1, %1; v_accvgpr_read_b32 %0, a1": A,
    "v_bitop3_b32 %0, %1, %2, %0 bitop3:0x34": A & ~B | ~A & B & ~OLD,
    "v_add_u32_sdwa %0, sext(%1), %2 dst_sel:DWORD src0_sel:BYTE_2 src1_sel:WORD_1": sign_extend_byte(A >> 16)
    + (B >> 16),
    "v_mov_b32_sdwa %0, %1 dst_sel:BYTE_1 dst_unused:UNUSED_PRESERVE": OLD & 0xFFFF00FF | (A & 255) << 8,
    "v_mov_b32_sdwa %0, %1 dst_sel:WORD_1 dst_unused:UNUSED_PAD": A << 16,
    "v_mov_b32_sdwa %0, %1 dst_sel:BYTE_1 dst_unused:UNUSED_SEXT": sign_extend_byte(A) << 8,
    "v_add_u16 %0, %1, %2": A + B & 0xFFFF,
    "v_mad_u16 %0, %1, %2, 1 op_sel:[1,0,0,1]": OLD & 0xFFFF | (A >> 16) * B + 1 << 16,
    "v_sub_u32_e64 %0, %1, %2 clamp": np.where(A > B, A - B, 0),
    "v_pk_add_u16 %0, %1, %2 op_sel:[1,0] op_sel_hi:[0,1]": (A >> 16) + B & 0xFFFF | A + (B >> 16) << 16,
    "v_pk_mul_f16 %0, %1, %2 neg_hi:[1,0]": pack_halves(
        view_low_fp16(A) * view_low_fp16(B), -view_low_fp16(A >> 16) * view_low_fp16(B >> 16)
    ),
    "v_pk_add_f16 %0, %1, 1.0 op_sel_hi:[1,0]": pack_halves(view_low_fp16(A) + 1, view_low_fp16(A >> 16) + 1),
    "v_add_f16_e64 %0, -|%1|, 0.5 clamp": np.clip(0.5 - np.abs(view_low_fp16(A)), 0, 1).view(np.uint16),
    "v_fma_mix_f32 %0, %1, %2, 0 op_sel:[1,0,0] op_sel_hi:[1,1,0]": (
        view_low_fp16(A >> 16).astype(np.float32) * view_low_fp16(B) + np.float32(0)
    ).view(np.uint32),
}


@pytest.fixture(scope="module")
def instruction_results():
    body = "".join(
        f"""{{ u32 a = in[thread], b = in[64 + thread], old = in[128 + thread];
          asm volatile("{lines}\\ns_waitcnt lgkmcnt(0)"
                       : "+v"(old), "+v"(a), "+v"(b) : "v"(4 * thread) : "vcc", "a1");
          out[{64 * row} + thread] = old; }}"""
        for row, lines in enumerate(text.replace("; ", r"\n") for text in INSTRUCTIONS)
    )
    out = run_probe(body, np.stack([A, B, OLD]), 64 * len(INSTRUCTIONS), "gfx950")
    return dict(zip(INSTRUCTIONS, out.reshape(-1, 64), strict=True))


@pytest.mark.parametrize("text", INSTRUCTIONS)
def test_instruction_matches_isa_definition(instruction_results, text):
    np.testing.assert_array_equal(instruction_results[text], INSTRUCTIONS[text])


@pytest.mark.parametrize(
    ("target", "size", "k", "scaled"),
    [
        *((target, *tile, False) for target in ("gfx942", "gfx950") for tile in ((16, 32), (32, 16))),
        *(("gfx950", *tile, scaled) for tile in ((16, 128), (32, 64)) for scaled in (False, True)),
    ],
)
def test_mfma_matches_numpy(target, size, k, scaled):
    rng, groups, bytes_per_lane = np.random.default_rng(3), 64 // size, k * size // 64
    a, b = rng.integers(-8, 9, (2, size, k)).astype(np.float32)
    powers = rng.integers(-2, 3, (2, groups, size)) * scaled
    group, byte = (LANE // size)[:, None], np.arange(bytes_per_lane)
    column = group * 8 + byte if bytes_per_lane == 8 else group * 16 + byte % 16 + k // 2 * (byte // 16)
    fp8 = torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn
    lane_operands = [
        torch.from_numpy(m[LANE[:, None] % size, column]).to(fp8).view(torch.uint8).numpy() for m in (a, b)
    ]
    inputs = np.concatenate([*lane_operands, (powers + 127 << 16).astype(np.uint32).view(np.uint8)], axis=None)

    operands = "((const Operand*)in)[thread], ((const Operand*)in)[64 + thread], Tile{} + 1.0f"
    scales = (
        f"2, in[{32 * bytes_per_lane} + thread], 2, in[{32 * bytes_per_lane + 64} + thread]" if scaled else "0, 0, 0, 0"
    )
    if bytes_per_lane == 8:
        operand, call = "long", f"mfma_f32_{size}x{size}x{k}_fp8_fp8({operands}, 0, 0, 0)"
    else:
        operand = "int __attribute__((ext_vector_type(8), aligned(4)))"
        call = f"mfma_scale_f32_{size}x{size}x{k}_f8f6f4({operands}, 0, 0, {scales})"
    body = f"""using Operand = {operand}; using Tile = float __attribute__((ext_vector_type({size // groups})));
      const Tile tile = __builtin_amdgcn_{call};
      for (int r = 0; r < {size // groups}; ++r)
        out[({size // 4} * (r / 4) + thread / {size} * 4 + r % 4) * {size} + thread % {size}] =
          float_as_bits(tile[r]);"""

    a, b = np.stack([a, b]) * np.repeat(2.0 ** powers.transpose(0, 2, 1), k // groups, axis=2)
    np.testing.assert_array_equal(run_probe(body, inputs, size * size, target).view(np.float32), (a @ b.T + 1).ravel())
