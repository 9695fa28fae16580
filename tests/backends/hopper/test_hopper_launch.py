"""Hopper's instance selection, operand copies and launch configurations, tested without a GPU."""

import math

import pytest

from jitgemm.backends.hopper import registry
from jitgemm.backends.hopper.arguments import UNUSED_MAP, HopperIntegers
from jitgemm.planner.selection import M_BUCKETS, PlannerOverrides, select_plan
from jitgemm.problem.arguments import flatten_integers, make_gemm_arguments
from jitgemm.problem.gemm import MAX_GROUPS, MAX_K, MAX_M, MAX_N, Layout, ScaleFormat, make_packed_problem
from jitgemm.targets import GpuSpec, list_gpu_specs

H100 = GpuSpec("sm90", 132)
INSTANCES_BY_NAME = {instance.name: instance for instance in registry.INSTANCES}
BOUNDARY_PROBLEMS = [
    make_packed_problem(1, 1, 16),
    make_packed_problem(77, 131, 3696, out_dtype="float32"),
    make_packed_problem(30840, 34816, 512),
    make_packed_problem(175000, 128, 12288, "group", "block"),
    make_packed_problem(MAX_M, 8, 16),
    make_packed_problem(8, MAX_N, 16),
    make_packed_problem(8, 8, MAX_K),
    make_packed_problem(3, 64, 64, mode="batched", groups=MAX_GROUPS),
    make_packed_problem(100000, 4096, 64, mode="grouped", groups=MAX_GROUPS),
]


@pytest.mark.parametrize(
    "problem", BOUNDARY_PROBLEMS, ids=lambda problem: f"{problem.m}x{problem.n}x{problem.k}-{problem.mode}"
)
def test_build_launches_stays_within_driver_limits(problem):
    for instance in registry.list_instances("sm90", problem.scale_format):
        for gpu_spec in [*list_gpu_specs("sm90"), GpuSpec("sm90", 14)]:
            (launch,) = instance.build_launches(problem, gpu_spec)
            assert 0 < launch.grid[0] < 2**31 and launch.grid[1:] == launch.cluster[1:]
            assert launch.grid[0] % launch.cluster[0] == 0 and math.prod(launch.cluster) <= 8
            assert 228 * 1024 / 2 < launch.shared_bytes <= 227 * 1024
            for tensor_map in set(launch.tensor_maps) - {UNUSED_MAP}:
                assert all(0 < size < 2**31 for size in tensor_map.shape)
                assert all(stride % 16 == 0 and stride < 2**40 for stride in tensor_map.strides)
                assert all(0 < size <= 256 for size in tensor_map.box)


@pytest.mark.parametrize("m", [1, 15, 16, 17, 200, 777])
def test_build_launches_keeps_dense_tma_boxes_in_bounds(m):
    for instance in registry.INSTANCES:
        interior, edge, *_ = instance.build_launches(make_packed_problem(m, 512, 512), H100)[0].tensor_maps
        interior_rows, edge_rows = (tensor_map.box[1] if tensor_map.box else 0 for tensor_map in (interior, edge))
        assert (m - edge_rows) % interior_rows == 0 if interior_rows else edge_rows == m


@pytest.mark.parametrize(
    ("layout", "is_copied"),
    [
        (Layout(528), False),
        (Layout(0), False),
        (Layout(16), False),
        (Layout(520), True),
        (Layout(512, alignment=8), True),
        (Layout(1024, column_stride=2), True),
        (Layout(512, group_stride=8), True),
    ],
)
@pytest.mark.parametrize("operand", ["x", "w"])
def test_find_required_copies_lists_only_operands_unsupported_by_tma(operand, layout, is_copied):
    transposed_out = Layout(1, column_stride=65, alignment=2)
    problem = make_packed_problem(64, 64, 512)._replace(out=transposed_out, **{operand: layout})
    assert list(registry.find_required_copies(problem)) == ([operand] if is_copied else [])


@pytest.mark.parametrize(("n", "k"), [(8, 16), (1280, 8192), (8192, 1024), (37888, 3584)])
def test_select_plan_finds_alternative_to_banned_kernel_for_every_m(n, k):
    for m in M_BUCKETS:
        problem = make_packed_problem(m, n, k)
        default_plan = select_plan(problem, H100)
        assert (
            select_plan(problem, H100, PlannerOverrides(frozenset({default_plan.kernel}))).kernel != default_plan.kernel
        )
        assert default_plan.instance in registry.list_instances("sm90", ScaleFormat.ROW)


@pytest.mark.parametrize("shape", [(1, 1280, 8192), (16, 8192, 8192), (128, 2112, 7168), (512, 8192, 3584)])
def test_select_plan_uses_over_half_of_sms_for_model_shapes(shape):
    assert 66 < math.prod(select_plan(make_packed_problem(*shape), H100).launches[0].grid) <= 132


@pytest.mark.parametrize("n", [4608, 7168, 9472, 28672, 13313])
@pytest.mark.parametrize("scales", [("row", "row"), ("group", "block")])
def test_select_plan_uses_nearly_all_sms_for_large_weight(n, scales):
    assert 120 <= math.prod(select_plan(make_packed_problem(3, n, 8192, *scales), H100).launches[0].grid) <= 132


@pytest.mark.parametrize("n", [1025, 4608, 9471, 37888])
@pytest.mark.parametrize("m", [1, 100, 777])
def test_select_tile_columns_adds_no_wave(m, n):
    for instance in registry.INSTANCES:
        wide_count, narrow_count = (
            instance.count_max_cluster_tiles(make_packed_problem(m, n, k), 132) for k in (16, 8192)
        )
        resident_count = instance.count_resident_clusters(132)
        assert wide_count <= narrow_count <= resident_count * math.ceil(wide_count / resident_count)


def test_build_launches_pairs_independent_ctas_only_if_m_spans_several_tiles():
    instance = INSTANCES_BY_NAME["128x128x128"]
    clusters = {m: instance.build_launches(make_packed_problem(m, 4096, 512), H100)[0].cluster for m in (128, 129)}
    assert clusters == {128: (1, 1, 1), 129: (2, 1, 1)}


def test_build_launches_limits_paired_ctas_to_sm_count():
    instance = INSTANCES_BY_NAME["128x64x256"]
    assert instance.build_launches(make_packed_problem(914, 19830, 512), GpuSpec("sm90", 131))[0].grid[0] <= 131


def test_get_unsupported_reason_rejects_block_scales_only_without_block_kernel():
    row_problem = make_packed_problem(300, 512, 512)
    block_problem = make_packed_problem(300, 512, 512, "group", "block")
    block_kernel_names = {kernel.name for kernel in registry.list_kernels("sm90", ScaleFormat.BLOCK)}
    for instance in registry.INSTANCES:
        assert instance.get_unsupported_reason(row_problem) is None
        has_block_kernel = instance.list_kernels(block_problem)[0].name in block_kernel_names
        assert (instance.get_unsupported_reason(block_problem) is None) == has_block_kernel


@pytest.mark.parametrize("shape", [(1, 9000, 512), (777, 4104, 400), (30840, 256, 16384), (9000, 128, 512)])
def test_build_launches_sets_raster_reciprocal_that_divides_first_wave_exactly(shape):
    gemm_field_count = len(flatten_integers(make_gemm_arguments(make_packed_problem(*shape))))
    for instance in registry.INSTANCES:
        (launch,) = instance.build_launches(make_packed_problem(*shape), H100)
        integers = HopperIntegers(None, *launch.integers[gemm_field_count:])
        for index in range(launch.grid[0] // instance.cluster_m if integers.raster_reciprocal else 0):
            assert index * integers.raster_reciprocal >> 16 == index // integers.raster_height
            assert index // integers.raster_height < integers.cluster_tiles_n
