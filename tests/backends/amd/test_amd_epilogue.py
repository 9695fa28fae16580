"""The AMD kernels' stores, rounding and scale loads, on the emulator."""

import pytest
import torch
from gemm_helpers import Operand, embed_in_nans, to_column_major
from hypothesis import example, given
from hypothesis import strategies as st

import jitgemm
from jitgemm.backends.amd import registry
from jitgemm.backends.amd.arguments import ScaleAccess, make_fast_divisor, select_scale_access
from jitgemm.backends.amd.instance import Instance
from jitgemm.backends.amd.tiles import BLOCK_TILES, FALLBACK_TILE, PRESHUFFLED_ROW_TILES, ROW_TILES
from jitgemm.ops.gemm import run_with_instance
from jitgemm.problem.gemm import Layout, make_packed_problem
from jitgemm.targets import AMD_TARGETS
from jitgemm.tensors.preshuffle import get_kernel_operand

CPU = torch.device("cpu")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
DIRECT_TILE, STAGED_TILE = ROW_TILES[0], FALLBACK_TILE


@pytest.fixture(params=AMD_TARGETS)
def target(request, jitgemm_shared_cache):
    with jitgemm.configure(emulate=request.param):
        yield request.param


@pytest.mark.parametrize(
    "tile",
    [
        pytest.param(tile, id=tile.name, marks=[] if tile in (DIRECT_TILE, STAGED_TILE) else pytest.mark.exhaustive)
        for tile in (*ROW_TILES, *PRESHUFFLED_ROW_TILES, STAGED_TILE)
    ],
)
def test_run_epilogue_stores_each_edge_width_and_nothing_else(target, tile):
    """N ends in each part of a vector and of a wave's columns. The result must equal that of a wider weight."""
    wave_n, m = tile.n // tile.waves_n, min(tile.m, 2 * tile.mfma) - 3
    x, w = Operand((m, 16), "row", CPU, seed=1), Operand((2 * tile.n, 16), "row", CPU, seed=2)
    bias = torch.linspace(-1, 1, 2 * tile.n)

    def run_columns(n, **options):
        weight = get_kernel_operand(jitgemm.preshuffle_weight(w.q[:n])) if tile.is_preshuffled else w.q[:n]
        return run_with_instance(Instance(target, tile), x.q, weight, x.scale, w.scale[:n], bias[:n], **options)

    full_result = run_columns(2 * tile.n, out_dtype=torch.float32)
    torch.testing.assert_close(full_result.double(), x.dequantized @ w.dequantized.T + bias, rtol=0, atol=1e-4)
    for dtype in DTYPES:
        for n, step in ((1, 1), (3, 1), (6, 1), (9, 1), (wave_n // 2 + 3, 1), (wave_n + 7, 1), (wave_n + 5, 2)):
            out = embed_in_nans(before=1, after=2, step=step)(torch.full((m + 1, n), torch.nan, dtype=dtype))[:m]
            run_columns(n, out=out)
            assert torch.equal(out, full_result[:, :n].to(dtype)), (dtype, n)
            assert (~out.new_empty(0).set_(out.untyped_storage()).isnan()).sum() == m * n


@pytest.mark.parametrize("tile", [DIRECT_TILE, STAGED_TILE], ids=lambda tile: tile.name)
@pytest.mark.parametrize("has_nan", [False, True])
def test_convert_quads_rounds_ties_to_even_and_preserves_nan(target, tile, has_nan):
    """The bias passes through unchanged. An unguarded rounding would turn the last two patterns into zeros."""
    numbers = [0x3F808000, 0x3F818000, 0x3F808001, 0x3F817FFF, 0xBF818000, 0x7F7FFFFF, 0x7F800000, 0x00018000]
    patterns = numbers + [0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF] * has_nan
    bias = torch.tensor(patterns).to(torch.int32).view(torch.float32)
    x, w = (torch.zeros(row_count, 16).to(jitgemm.fp8_dtype()) for row_count in (1, len(bias)))
    result = run_with_instance(Instance(target, tile), x, w, 1.0, 1.0, bias, out_dtype=torch.bfloat16)
    torch.testing.assert_close(result[0], bias.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "tile",
    [
        pytest.param(tile, id=tile.name, marks=[] if tile is BLOCK_TILES[0] else pytest.mark.exhaustive)
        for tile in BLOCK_TILES
    ],
)
def test_scale_copy_gives_equal_bits_for_each_access(target, tile):
    x, w = Operand((tile.m + 3, 768), "group", CPU, seed=1), Operand((136, 768), "block", CPU, seed=2)
    x_scale, w_scale = x.scale.half(), w.scale.bfloat16()
    scale_pairs = ((x_scale.float(), w_scale.float()), (to_column_major(x_scale.float()), w_scale.float()))
    expected, *results = (
        run_with_instance(Instance(target, tile), x.q, w.q, *scales, out_dtype=torch.float32)
        for scales in (*scale_pairs, (x_scale, w_scale))
    )
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize(
    ("k", "changes", "expected"),
    [
        (512, {}, ScaleAccess.FP32_VECTORS),
        (384, {}, ScaleAccess.FP32_SCALARS),
        (512, {"layout": Layout(1, 2)}, ScaleAccess.FP32_SCALARS),
        (512, {"layout": Layout(2**28)}, ScaleAccess.ANY_LAYOUT),
        (512, {"dtype": "bfloat16"}, ScaleAccess.ANY_LAYOUT),
        (512, {"dtype": "float8_e8m0fnu"}, ScaleAccess.ANY_LAYOUT),
        (128, {}, ScaleAccess.ANY_LAYOUT),  # the epilogue applies these block scales
    ],
)
def test_select_scale_access_covers_scales_without_copies(k, changes, expected):
    problem = make_packed_problem(16, 256, k, "group", "block")
    problem = problem._replace(w_scale=problem.w_scale._replace(**changes))
    assert select_scale_access(problem) is expected
    assert registry.find_required_copies(problem) == {}


@given(divisor=st.integers(1, 2**22), dividend=st.integers(0, 2**31 - 1))
@example(divisor=1, dividend=2**31 - 1)
@example(divisor=2**21 + 1, dividend=2**31 - 1)
def test_make_fast_divisor_is_exact(divisor, dividend):
    multiplier, shift = make_fast_divisor(divisor)
    assert multiplier < 2**32
    for value in (dividend, max(dividend // divisor * divisor - 1, 0)):
        assert 2 * value * multiplier >> 32 >> shift == value // divisor
