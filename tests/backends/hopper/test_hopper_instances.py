"""Runs every Hopper instance on a GPU, with inputs on both sides of each code path's boundary condition."""

import threading

import pytest
import torch
from gemm_helpers import Operand, compute_grouped_reference, embed_in_nans, make_guarded_output, to_column_major

import jitgemm
from jitgemm.backends.hopper import registry, schedule
from jitgemm.jit import binaries
from jitgemm.ops.gemm import run_with_instance
from jitgemm.problem.gemm import ScaleFormat
from jitgemm.testing import assert_close

pytestmark = pytest.mark.gpu

DEVICE = torch.device("cuda")
INSTANCES_BY_NAME = {instance.name: instance for instance in registry.INSTANCES}
# These cover both operand orders, a narrow tile, multicast, split-K, both store box widths and three warpgroups.
SAMPLED_NAMES = [
    "16x64x256s",
    "16x48x512",
    "32x64x256s_split3",
    "64x64x256s_split2",
    "128x160x128_cluster2x2",
    "192x128x128_cluster1x4",
    "208x128x128_cluster2x2",
]

parametrize_all_instances = pytest.mark.parametrize("name", INSTANCES_BY_NAME)
parametrize_sampled_instances = pytest.mark.parametrize("name", SAMPLED_NAMES)
parametrize_scale_formats = pytest.mark.parametrize("kinds", [("row", "row"), ("group", "block")], ids=["row", "block"])


@pytest.fixture(scope="module", autouse=True)
def compile_all_kernels():
    if torch.version.hip or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    binaries.compile_kernels(
        [kernel for scale_format in ScaleFormat for kernel in registry.list_kernels("sm90", scale_format)]
    )


def skip_if_unsupported(name, kinds):
    if kinds[1] == "block" and not INSTANCES_BY_NAME[name].shape.supports_scale_format(ScaleFormat.BLOCK):
        pytest.skip("this tile does not support block scales")


def check_instance(name, kinds, m, n, k, *, batches=(), sizes=None, dtype=torch.bfloat16, layouts=None):
    skip_if_unsupported(name, kinds)
    x = Operand((*batches, m, k), kinds[0], DEVICE, seed=1)
    w = Operand((*(batches if sizes is None else [len(sizes)]), n, k), kinds[1], DEVICE, seed=2)
    out, assert_guards_intact = make_guarded_output((*batches, m, n), DEVICE, dtype)
    arguments = {"x": x.q, "w": w.q, "x_scale": x.scale, "w_scale": w.scale, "out": out}
    if sizes is None:
        arguments["bias"] = 8 * torch.randn(
            *batches, n, generator=torch.Generator(DEVICE).manual_seed(3), device=DEVICE
        )
        expected = x.dequantized @ w.dequantized.mT + arguments["bias"].unsqueeze(-2)
    else:
        arguments["group_sizes"] = torch.tensor(sizes, device=DEVICE)
        expected = compute_grouped_reference(x, w, sizes)
    arguments |= {key: apply_layout(arguments[key]) for key, apply_layout in (layouts or {}).items()}

    result = run_with_instance(INSTANCES_BY_NAME[name], **arguments).clone()

    assert_close(result, expected)
    assert torch.equal(run_with_instance(INSTANCES_BY_NAME[name], **arguments), result)
    assert_guards_intact()


@parametrize_all_instances
@parametrize_scale_formats
def test_run_with_instance_handles_partial_tiles(name, kinds):
    check_instance(name, kinds, 1100, 4104, 400)  # more tiles than SMs
    check_instance(name, kinds, 77, 131, 2448, dtype=torch.float32)  # wraps the operand and scale pipelines
    check_instance(name, kinds, 5, 24, 144, dtype=torch.float16)  # one partial tile; fewer K tiles than splits


@parametrize_all_instances
@parametrize_scale_formats
def test_run_with_instance_handles_batched_and_grouped_modes(name, kinds):
    check_instance(name, kinds, 70, 264, 528, batches=(3,))
    check_instance(name, kinds, 700, 328, 400, sizes=[0, 150, 3, -5, 17, *[0] * 28, 300, 1, 0, 64, 9, 0, 5])


@pytest.mark.parametrize(
    "name", [name for name, instance in INSTANCES_BY_NAME.items() if instance.tile[1] <= 64 and instance.cluster_m == 1]
)
@parametrize_scale_formats
def test_run_with_instance_handles_narrowed_tiles(name, kinds, monkeypatch):
    monkeypatch.setattr(schedule, "_MIN_WEIGHT_BYTES_FOR_NARROW_TILES", 0)
    check_instance(name, kinds, 13, 4616, 1168)  # tiles cross scale blocks, and the last is partial
    check_instance(name, kinds, 141, 331, 272, dtype=torch.float32)
    check_instance(name, kinds, 9, 3000, 144, batches=(3,), dtype=torch.float16)


@parametrize_sampled_instances
@parametrize_scale_formats
def test_run_with_instance_handles_multi_tile_groups_over_several_waves(name, kinds):
    check_instance(name, kinds, 4000, 2104, 144, sizes=[193, 256, 257, 385, 449, 512, 513, 577, 769])


@parametrize_sampled_instances
@parametrize_scale_formats
def test_run_with_instance_handles_tile_and_slice_boundaries(name, kinds):
    tile_m, tile_n, tile_k = INSTANCES_BY_NAME[name].tile
    for delta in (-1, 0, 1):
        for m in (tile_m // 4, tile_m // 2, tile_m, 2 * tile_m):
            check_instance(name, kinds, m + delta, tile_n + 8 * delta, 2 * tile_k + 16 * delta)
        check_instance(name, kinds, 40, tile_n // 2 + delta, 1024 + 128 * delta)
        check_instance(
            name, kinds, 400, 200, 256, sizes=[size + delta for size in (tile_m // 8, tile_m // 2, 64, tile_m)]
        )


@parametrize_sampled_instances
@parametrize_scale_formats
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_run_with_instance_handles_each_store_mode(name, kinds, dtype):
    offset_layouts = [embed_in_nans(offset=offset) for offset in (8, 4, 2, 1)]  # bf16 alignments of 16 to 2 bytes
    for layout in (*offset_layouts, embed_in_nans(after=8), embed_in_nans(after=1), to_column_major):
        check_instance(name, kinds, 150, 168, 272, dtype=dtype, layouts={"out": layout})


@parametrize_sampled_instances
@pytest.mark.parametrize("kinds", [("block", "block"), ("tensor", "row"), ("row", "float"), ("float", "tensor")])
def test_run_with_instance_handles_scales_shared_by_rows(name, kinds):
    check_instance(name, kinds, 300, 264, 1168)
    check_instance(name, kinds, 300, 264, 128)
    check_instance(name, kinds, 300, 264, 272, sizes=[100, 150])


@parametrize_sampled_instances
@parametrize_scale_formats
def test_run_with_instance_handles_scale_strides_around_24_bit_limit(name, kinds):
    def make_strided_layout(stride):
        return lambda scale: scale.new_empty(9 * stride).as_strided(scale.shape, (stride, 1)).copy_(scale)

    for layout in (make_strided_layout(2**24 - 1), make_strided_layout(2**24), to_column_major):
        check_instance(name, kinds, 9, 136, 272, layouts={"x_scale": layout})


@parametrize_sampled_instances
@parametrize_scale_formats
@pytest.mark.parametrize(
    "sizes", [[1] * 31, [1] * 32, [1] * 33, [0] * 64 + [7], [2**40, 5], [2**31 - 1] * 70, [-(2**40), 99, 2, 3]]
)
def test_run_with_instance_handles_group_counts_around_warp_size_and_out_of_range_sizes(name, kinds, sizes):
    check_instance(name, kinds, 100, 72, 144, sizes=sizes)


@parametrize_sampled_instances
def test_run_with_instance_handles_max_group_count(name):
    check_instance(name, ("row", "row"), 100, 8, 16, sizes=[int(group % 331 == 0) for group in range(2**15 - 1)] + [1])


@parametrize_sampled_instances
@pytest.mark.parametrize("row_stride", [0, 16])
def test_run_with_instance_handles_broadcast_and_overlapping_rows(name, row_stride):
    buffer = Operand((1, 8192), "float", DEVICE, seed=1).q
    x, w = (buffer.as_strided((rows, 528), (row_stride, 1), start) for rows, start in ((150, 0), (200, 1024)))
    assert_close(run_with_instance(INSTANCES_BY_NAME[name], x, w, 1.0, 1.0), x.double() @ w.double().T)


@parametrize_sampled_instances
@parametrize_scale_formats
def test_run_with_instance_ignores_stale_nan_in_shared_memory(name, kinds):
    skip_if_unsupported(name, kinds)
    x, w = Operand((2048, 2048), kinds[0], DEVICE, seed=1), Operand((4096, 2048), kinds[1], DEVICE, seed=2)
    nan_operands = [
        torch.full(tensor.shape, torch.nan, device=DEVICE).to(tensor.dtype) for tensor in (x.q, w.q, x.scale, w.scale)
    ]
    for sizes in (None, [3, 1]):
        run_with_instance(INSTANCES_BY_NAME[name], *nan_operands, bias=torch.full((4096,), torch.nan, device=DEVICE))
        check_instance(name, kinds, 9, 40, 272, sizes=sizes)


def test_gemm_runs_in_thread_without_cuda_context(jitgemm_cache):
    x, w = Operand((8, 256), "row", DEVICE, seed=1), Operand((64, 256), "row", DEVICE, seed=2)
    out, _ = make_guarded_output((8, 64), DEVICE)
    thread = threading.Thread(target=jitgemm.gemm, args=(x.q, w.q, x.scale, w.scale), kwargs={"out": out})
    thread.start()
    thread.join()
    assert_close(out, x.dequantized @ w.dequantized.T)
