"""Runs each AMD instance on the emulator, bypassing the planner."""

import pytest
import torch
from gemm_helpers import Operand, embed_in_nans, make_guarded_output, to_column_major

import jitgemm
from jitgemm.backends.amd import fetch_ck, registry
from jitgemm.backends.amd import instance as amd_instance
from jitgemm.backends.amd.instance import Instance
from jitgemm.backends.amd.tiles import BLOCK_TILES, FALLBACK_TILE, ROW_TILES
from jitgemm.errors import ToolchainError
from jitgemm.jit import binaries
from jitgemm.ops.gemm import run_with_instance
from jitgemm.problem.gemm import ScaleFormat
from jitgemm.targets import AMD_TARGETS
from jitgemm.testing import assert_close

CPU = torch.device("cpu")
ROW, BLOCK = ("row", "row"), ("group", "block")
TILES = {tile.name: tile for tile in (*ROW_TILES, *BLOCK_TILES)}
SMALL_ROW_TILE, SMALL_BLOCK_TILE = ROW_TILES[0], BLOCK_TILES[0]
# One tile for each pipeline and MFMA size; `make test-all` runs the others.
DEFAULT_TILE_NAMES = (SMALL_ROW_TILE.name, SMALL_BLOCK_TILE.name, "ck_row_64x64x128", "ck_block_64x128x128")

parametrize_tiles = pytest.mark.parametrize(
    "tile",
    [
        pytest.param(tile, id=name, marks=[] if name in DEFAULT_TILE_NAMES else pytest.mark.exhaustive)
        for name, tile in TILES.items()
    ],
)
parametrize_templates = pytest.mark.parametrize(
    ("tile", "scale_kinds"),
    [(SMALL_ROW_TILE, ROW), (SMALL_BLOCK_TILE, BLOCK), (FALLBACK_TILE, ROW), (FALLBACK_TILE, BLOCK)],
    ids=["row", "block", "fallback-row", "fallback-block"],
)


@pytest.fixture(params=AMD_TARGETS)
def target(request, jitgemm_shared_cache):
    with jitgemm.configure(emulate=request.param):
        yield request.param


@pytest.fixture
def gfx942(jitgemm_shared_cache):
    """For behavior that does not depend on the target."""
    with jitgemm.configure(emulate="gfx942"):
        yield "gfx942"


def get_scale_kinds(tile):
    return BLOCK if tile.family == "ck_block" else ROW


def check_instance(instance, m, n, k, scale_kinds, batches=(), dtype=torch.bfloat16, **layouts):
    """Check a GEMM with a bias. `layouts` maps an argument's name to a function that changes its memory layout."""
    x, w = (
        Operand((*batches, m, k), scale_kinds[0], CPU, seed=1),
        Operand((*batches, n, k), scale_kinds[1], CPU, seed=2),
    )
    bias = torch.linspace(-1, 1, n) * k**0.5
    out, assert_guards_intact = make_guarded_output((*batches, m, n), CPU, dtype)
    arguments = {"x": x.q, "w": w.q, "x_scale": x.scale, "w_scale": w.scale, "bias": bias, "out": out}
    arguments |= {name: apply_layout(arguments[name]) for name, apply_layout in layouts.items()}
    run_with_instance(instance, **arguments)
    assert_close(arguments["out"], x.dequantized @ w.dequantized.mT + bias.double())
    assert_guards_intact()
    return arguments["out"]


def check_grouped_instance(instance, sizes, m, n, k, scale_kinds):
    x, w = Operand((m, k), scale_kinds[0], CPU, seed=1), Operand((len(sizes), n, k), scale_kinds[1], CPU, seed=2)
    group_indices = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    expected = torch.zeros(m, n, dtype=torch.float64)
    expected[: len(group_indices)] = (
        w.dequantized[group_indices] @ x.dequantized[: len(group_indices), :, None]
    ).squeeze(2)
    x.scale[len(group_indices) :] = torch.nan
    out, assert_guards_intact = make_guarded_output((m, n), CPU)
    run_with_instance(instance, x.q, w.q, x.scale, w.scale, out=out, group_sizes=torch.tensor(sizes))
    assert_close(out, expected)
    assert_guards_intact()


@parametrize_tiles
def test_instance_computes_full_and_partial_tiles(target, tile):
    check_instance(Instance(target, tile), tile.m + 3, tile.n + 9, 2 * tile.k + 16, get_scale_kinds(tile))


@parametrize_tiles
def test_instance_computes_grouped_gemm(target, tile):
    check_grouped_instance(Instance(target, tile), [3, 0, tile.m + 1], tile.m + 6, 24, 272, get_scale_kinds(tile))


@parametrize_tiles
def test_instance_handles_every_k_tail(target, tile):
    """Covers one K tile, an odd count and a partial tile, which need separate CK variants. Rows are NaN-padded."""
    padded = dict.fromkeys(("x", "w", "x_scale", "w_scale"), embed_in_nans(after=16))
    for k in (144 if tile.family == "ck_block" else 16, tile.k + 16, 2 * tile.k - 16, 2 * tile.k, 3 * tile.k):
        check_instance(Instance(target, tile), 2, 8, k, get_scale_kinds(tile), **padded)


@pytest.mark.exhaustive
@pytest.mark.parametrize("scale_format", ScaleFormat)
def test_split_k_instances_match_reference(target, scale_format):
    for instance in registry.list_instances(target, scale_format):
        if instance.splits > 1:
            check_instance(instance, 19, 41, instance.splits * instance.tile[2] - 48, get_scale_kinds(instance.shape))


@parametrize_templates
def test_batched_split_k_is_correct_and_deterministic(gfx942, tile, scale_kinds):
    """With five K tiles and four splits, the third split is partial and the fourth is empty."""
    instance, shape = Instance(gfx942, tile, splits=4), (3, 13, 5 * tile.k - 16)
    first, second = (
        check_instance(instance, *shape, scale_kinds, (2,), torch.float16, out=to_column_major) for _ in range(2)
    )
    assert torch.equal(first, second)


@pytest.mark.parametrize("scale_kinds", [ROW, ("float", "tensor"), BLOCK, ("block", "block")], ids="-".join)
def test_fallback_kernel_supports_every_scale_kind(target, scale_kinds):
    check_instance(Instance(target, FALLBACK_TILE), 131, 137, 272, scale_kinds)


@pytest.mark.parametrize("scale_kinds", [ROW, BLOCK], ids=["row", "block"])
def test_fallback_kernel_computes_grouped_gemm(target, scale_kinds):
    check_grouped_instance(Instance(target, FALLBACK_TILE), [3, 0, 65], 70, 24, 272, scale_kinds)


@pytest.mark.parametrize("groups", [63, 64, 65])
def test_find_group_handles_group_counts_near_wave_size(gfx942, groups):
    check_grouped_instance(Instance(gfx942, SMALL_ROW_TILE), [17, *[0] * (groups - 3), 1, 2], 22, 8, 16, ROW)


@pytest.mark.parametrize("operand", ["x_scale", "w_scale"])
def test_tile_with_two_k_blocks_reads_column_major_scales(target, operand):
    check_instance(Instance(target, SMALL_BLOCK_TILE), 3, 130, 512, BLOCK, **{operand: to_column_major})


def test_schedule_tile_covers_partial_last_band(gfx942):
    check_instance(Instance(gfx942, SMALL_ROW_TILE), 6 * SMALL_ROW_TILE.m - 1, 2 * SMALL_ROW_TILE.n + 1, 16, ROW)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("layout", [{}, {"offset": 1}, {"after": 1}, {"step": 2}], ids=str)
def test_epilogue_vector_and_scalar_stores_match_reference(gfx942, dtype, layout):
    check_instance(Instance(gfx942, SMALL_ROW_TILE), 3, 16, 16, ROW, dtype=dtype, out=embed_in_nans(**layout))


def make_strided_layout(stride):
    """The padding between rows is never accessed, so it uses no physical memory."""
    return lambda tensor: torch.empty_strided(tensor.shape, (stride, 1), dtype=tensor.dtype).copy_(tensor)


COPY_BOUNDARY_CASES = {  # the operand, K, its layout, and whether it is copied
    "K multiple of 16": ("w", 144, embed_in_nans(after=16), False),
    "K not multiple of 16": ("w", 140, embed_in_nans(after=20), True),
    "base 4-byte aligned": ("w", 144, embed_in_nans(offset=4), False),
    "base 2-byte aligned": ("w", 144, embed_in_nans(offset=2), True),
    "rows 4-byte aligned": ("x", 144, embed_in_nans(after=4), False),
    "rows 2-byte aligned": ("x", 144, embed_in_nans(after=2), True),
    "K stride 2": ("x", 144, embed_in_nans(step=2), True),
    "max row stride": ("x", 144, make_strided_layout(registry.MAX_ROW_STRIDE), False),
    "above max row stride": ("x", 144, make_strided_layout(registry.MAX_ROW_STRIDE + 16), True),
    "max scale row stride": ("x_scale", 144, make_strided_layout(registry.MAX_SCALE_ROW_STRIDE), False),
    "above max scale row stride": ("x_scale", 144, make_strided_layout(registry.MAX_SCALE_ROW_STRIDE + 1), True),
}


@pytest.fixture
def copied_operands(monkeypatch):
    """The names of the operands that `find_required_copies` has returned."""
    names, find_required_copies = set(), registry.find_required_copies

    def record_copies(problem):
        copies = find_required_copies(problem)
        names.update(copies)
        return copies

    monkeypatch.setattr(registry, "find_required_copies", record_copies)
    return names


@pytest.mark.parametrize(("operand", "k", "layout", "is_copied"), COPY_BOUNDARY_CASES.values(), ids=COPY_BOUNDARY_CASES)
def test_find_required_copies_at_each_layout_boundary(target, copied_operands, operand, k, layout, is_copied):
    check_instance(Instance(target, SMALL_BLOCK_TILE), 3, 5, k, BLOCK, **{operand: layout})
    assert (operand in copied_operands) == is_copied


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("tile", "operand", "stride"),
    [
        (ROW_TILES[-1], "x", registry.MAX_ROW_STRIDE),
        (ROW_TILES[-1], "w", registry.MAX_ROW_STRIDE),
        (ROW_TILES[-1], "out", 2**22),
        (BLOCK_TILES[-1], "x_scale", registry.MAX_SCALE_ROW_STRIDE),
    ],
    ids=["x", "w", "out", "x_scale"],
)
def test_largest_tiles_span_2_gib_at_offsets_above_4_gib(gfx942, copied_operands, tile, operand, stride):
    m, n = (8, 2 * tile.n + 1) if operand == "w" else (2 * tile.m + 1, 8)
    check_instance(Instance(gfx942, tile), m, n, 144, get_scale_kinds(tile), **{operand: make_strided_layout(stride)})
    assert not copied_operands


@pytest.mark.exhaustive
def test_schedule_tile_uses_grid_y_index(gfx942, monkeypatch):
    """Runs only the first workgroup of each grid row, because emulating four million is too slow."""
    compute_grid = amd_instance.compute_grid
    monkeypatch.setattr(amd_instance, "compute_grid", lambda *counts: (1, *compute_grid(*counts)[1:]))
    ones = torch.ones(1, 16).to(jitgemm.fp8_dtype())
    out = torch.zeros((amd_instance.GRID_WIDTH + 1) * SMALL_ROW_TILE.m, 1, dtype=torch.bfloat16)
    run_with_instance(Instance(gfx942, SMALL_ROW_TILE), ones.expand(len(out), -1), ones, 1.0, 1.0, out=out)
    assert out[out != 0].tolist() == [16] * 2 * SMALL_ROW_TILE.m


@pytest.fixture
def older_ck():
    with jitgemm.configure(ck_dir=fetch_ck.fetch_headers(fetch_ck.OLDER)):
        yield


@pytest.mark.parametrize("scale_kinds", [ROW, ("tensor", "float")], ids="-".join)
@pytest.mark.parametrize(
    "tile",
    [
        pytest.param(tile, id=tile.name, marks=[] if tile is SMALL_ROW_TILE else pytest.mark.exhaustive)
        for tile in ROW_TILES
    ],
)
def test_older_ck_supports_row_and_tensor_scales(gfx942, older_ck, caplog, tile, scale_kinds):
    check_instance(Instance(gfx942, tile), tile.m + 3, tile.n + 9, tile.k + 16, scale_kinds)
    assert "another toolchain" not in caplog.text  # after a failed compile, the cache would use such a binary


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (SMALL_BLOCK_TILE.get_kernel("gfx942"), "too old for block scales"),
        pytest.param(SMALL_ROW_TILE.get_kernel("gfx950"), "too old for gfx950", marks=pytest.mark.exhaustive),
    ],
    ids=["block scales", "gfx950"],
)
def test_older_ck_reports_unsupported_kernels(jitgemm_cache, older_ck, kernel, cause):
    with pytest.raises(ToolchainError, match=f"clang version.*headers.*{cause}.*jitgemm fetch-ck"):
        binaries.get_or_compile_binary(kernel)
