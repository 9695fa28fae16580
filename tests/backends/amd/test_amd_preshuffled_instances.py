"""Runs each AMD instance for preshuffled weights on the emulator, bypassing the planner."""

import pytest
import torch
from gemm_helpers import Operand, compute_grouped_reference, embed_in_nans, make_guarded_output, to_column_major
from moe_helpers import check_layer, compute_expected, make_layer

import jitgemm
from jitgemm.backends.amd.instance import Instance
from jitgemm.backends.amd.moe import list_moe_instances
from jitgemm.backends.amd.tiles import PRESHUFFLED_BLOCK_TILES, PRESHUFFLED_FALLBACK_TILE, PRESHUFFLED_ROW_TILES
from jitgemm.ops.gemm import run_with_instance
from jitgemm.runtime.moe import bind_moe_instances
from jitgemm.targets import AMD_TARGETS
from jitgemm.tensors.preshuffle import get_kernel_operand
from jitgemm.testing import assert_close

CPU = torch.device("cpu")
ROW, BLOCK = ("row", "row"), ("group", "block")
# One tile for each pipeline; `make test-all` runs the others.
DEFAULT_TILES = (*PRESHUFFLED_ROW_TILES[:2], PRESHUFFLED_BLOCK_TILES[0])

parametrize_tiles = pytest.mark.parametrize(
    ("tile", "kinds"),
    [
        *(
            pytest.param(tile, kinds, id=tile.name, marks=[] if tile in DEFAULT_TILES else pytest.mark.exhaustive)
            for tiles, kinds in ((PRESHUFFLED_ROW_TILES, ROW), (PRESHUFFLED_BLOCK_TILES, BLOCK))
            for tile in tiles
        ),
        pytest.param(PRESHUFFLED_FALLBACK_TILE, ROW, id="fallback-row"),
        pytest.param(PRESHUFFLED_FALLBACK_TILE, BLOCK, id="fallback-block"),
    ],
)


@pytest.fixture(params=AMD_TARGETS)
def target(request, jitgemm_shared_cache):
    with jitgemm.configure(emulate=request.param):
        yield request.param


def check_instance(instance, m, n, k, kinds, batches=(), convert_scale=lambda scale: scale):
    x, w = Operand((*batches, m, k), kinds[0], CPU, seed=1), Operand((*batches, n, k), kinds[1], CPU, seed=2)
    scales = [convert_scale(operand.scale) for operand in (x, w)]
    x.scale.copy_(scales[0]), w.scale.copy_(scales[1])
    (out, assert_guards_intact), bias = make_guarded_output((*batches, m, n), CPU), torch.linspace(-1, 1, n) * k**0.5
    run_with_instance(instance, embed_in_nans(after=16)(x.q), jitgemm.preshuffle_weight(w.q), *scales, bias, out)
    assert_close(out, x.dequantized @ w.dequantized.mT + bias.double())
    assert_guards_intact()


@parametrize_tiles
def test_instance_computes_full_and_partial_tiles(target, tile, kinds):
    check_instance(Instance(target, tile), tile.m + 3, tile.n + 137, 2 * tile.k + 21, kinds)


@parametrize_tiles
def test_instance_handles_every_k_tail(target, tile, kinds):
    """The mainloop takes K tiles in pairs. Scale rows are NaN-padded."""
    for k in (144 if kinds is BLOCK else 16, tile.k + 16, 2 * tile.k, 3 * tile.k - 48, 4 * tile.k):
        check_instance(Instance(target, tile), 2, 19, k, kinds, convert_scale=embed_in_nans(after=3))


@parametrize_tiles
def test_instance_computes_batched_split_k(target, tile, kinds):
    """The first two splits have an odd tile count, so a load past their end would add part of the next split."""
    check_instance(Instance(target, tile, splits=3), 3, 19, 3 * tile.k - 16, kinds, batches=(2,))


@parametrize_tiles
@pytest.mark.parametrize("convert_scale", [to_column_major, torch.Tensor.bfloat16], ids=["column-major", "bf16"])
def test_instance_reads_other_scale_layouts(target, tile, kinds, convert_scale):
    check_instance(Instance(target, tile), 3, 130, 384, kinds, convert_scale=convert_scale)


@parametrize_tiles
def test_instance_computes_grouped_gemm(target, tile, kinds):
    sizes, x = [3, 0, tile.m + 1], Operand((tile.m + 6, 272), kinds[0], CPU, seed=1)
    w = Operand((3, 24, 272), kinds[1], CPU, seed=2)
    weight, group_sizes = jitgemm.preshuffle_weight(w.q), torch.tensor(sizes)
    result = run_with_instance(Instance(target, tile), x.q, weight, x.scale, w.scale, group_sizes=group_sizes)
    assert_close(result, compute_grouped_reference(x, w, sizes))


@pytest.mark.parametrize(
    ("tiles", "kinds"),
    [
        pytest.param(PRESHUFFLED_ROW_TILES[:2], ROW, id="two row tiles"),
        pytest.param(PRESHUFFLED_ROW_TILES, ROW, id="row", marks=pytest.mark.exhaustive),
        pytest.param(PRESHUFFLED_BLOCK_TILES, BLOCK, id="block", marks=pytest.mark.exhaustive),
    ],
)
def test_batch_invariant_tiles_give_identical_bits(target, tiles, kinds):
    x, w = Operand((19, 1168), kinds[0], CPU, seed=1), Operand((40, 1168), kinds[1], CPU, seed=2)
    arguments = x.q, jitgemm.preshuffle_weight(w.q), x.scale, w.scale, torch.linspace(-9, 9, 40)
    with jitgemm.configure(batch_invariant=True):
        first, *others = (
            run_with_instance(Instance(target, tile), *arguments, out_dtype=torch.float32) for tile in tiles
        )
    assert all(torch.equal(first, other) for other in others)


def test_instance_rejects_weight_of_other_layout(target):
    x, w = Operand((2, 16), "row", CPU, seed=1), Operand((2, 16), "row", CPU, seed=2)
    with pytest.raises(ValueError, match="cannot read a plain weight"):
        run_with_instance(Instance(target, PRESHUFFLED_ROW_TILES[0]), x.q, w.q, x.scale, w.scale)


@pytest.mark.parametrize("scales", ["row", "block", "bf16 block"])
def test_moe_instances_match_float64(target, scales):
    layer = make_layer(
        CPU, 70, 3, 1, hidden=528, inner=136, scales=scales.split()[-1], routing="skewed", has_biases=True
    )
    if scales == "bf16 block":
        layer = layer._replace(gate_up_scale=layer.gate_up_scale.bfloat16(), down_scale=layer.down_scale.bfloat16())
    expected, (small, large, split, *_) = compute_expected(layer), list_moe_instances(target, is_preshuffled=True)
    weights = {name: jitgemm.preshuffle_weight(getattr(layer, name)) for name in ("w_gate_up", "w_down")}
    layer = layer._replace(**{name: get_kernel_operand(weight) for name, weight in weights.items()})
    for pair in (split, large), (large, small):
        check_layer(layer, bind_moe_instances(pair, layer._replace(out=torch.empty_like(layer.x))), expected=expected)
