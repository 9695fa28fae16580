"""The AMD registry's candidate instances and their launch configurations. No test here compiles a kernel."""

import math

import pytest

import jitgemm
from jitgemm.backends.amd import registry
from jitgemm.backends.amd.instance import Instance
from jitgemm.backends.amd.tiles import BLOCK_TILES, ROW_TILES
from jitgemm.cache import tuning_records
from jitgemm.planner.selection import M_BUCKETS, make_tuning_key, select_plan
from jitgemm.problem.gemm import MAX_GROUPS, MAX_K, MAX_M, MAX_N, ceil_div, make_packed_problem
from jitgemm.targets import AMD_TARGETS, GpuSpec, list_gpu_specs

MI300X = GpuSpec("gfx942", 304)
LLAMA_70B_TP8 = ((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584))
SCALE_KINDS = {"row": ("row", "row"), "block": ("group", "block")}

parametrize_gpu_specs = pytest.mark.parametrize(
    "gpu_spec", [gpu_spec for target in AMD_TARGETS for gpu_spec in list_gpu_specs(target)], ids=str
)
parametrize_scale_kinds = pytest.mark.parametrize("scale_kinds", SCALE_KINDS.values(), ids=SCALE_KINDS)


def test_select_plan_uses_at_most_twelve_kernels_for_llama_70b():
    plans = [select_plan(make_packed_problem(m, n, k), MI300X) for n, k in LLAMA_70B_TP8 for m in M_BUCKETS]
    assert len({plan.kernel for plan in plans}) <= 12


@parametrize_gpu_specs
@parametrize_scale_kinds
def test_select_plan_uses_small_tile_for_decode_and_large_tile_for_prefill(gpu_spec, scale_kinds):
    for k in (3696, 7392, 8192):
        assert select_plan(make_packed_problem(1, 8192, k, *scale_kinds), gpu_spec).tile[0] == 16
        assert min(select_plan(make_packed_problem(8192, 8192, k, *scale_kinds), gpu_spec).tile[:2]) >= 128


@parametrize_scale_kinds
def test_select_plan_uses_split_k_only_for_small_n_and_large_k(scale_kinds):
    assert len(select_plan(make_packed_problem(1, 512, 16384, *scale_kinds), MI300X).launches) == 2
    assert len(select_plan(make_packed_problem(1, 28672, 16384, *scale_kinds), MI300X).launches) == 1
    assert len(select_plan(make_packed_problem(1, 512, 1024, *scale_kinds), MI300X).launches) == 1


def test_select_plan_uses_larger_tile_with_fewer_compute_units():
    problem = make_packed_problem(512, 4096, 4096)
    assert math.prod(select_plan(problem, GpuSpec("gfx942", 80)).tile[:2]) > math.prod(
        select_plan(problem, MI300X).tile[:2]
    )


@parametrize_scale_kinds
def test_select_plan_sizes_grouped_tile_by_rows_per_group(scale_kinds):
    def select_tile_m(m):
        return select_plan(make_packed_problem(m, 4096, 7168, *scale_kinds, mode="grouped", groups=256), MI300X).tile[0]

    assert select_tile_m(256 * 4) == 16
    assert select_tile_m(256 * 1024) >= 64


def test_get_unsupported_reason_rejects_other_scale_format_and_grouped_split_k():
    row_problem, block_problem = (
        make_packed_problem(8, 256, 4096, *scale_kinds) for scale_kinds in SCALE_KINDS.values()
    )
    for tile, supported, unsupported in (
        (ROW_TILES[0], row_problem, block_problem),
        (BLOCK_TILES[0], block_problem, row_problem),
    ):
        assert Instance("gfx942", tile).get_unsupported_reason(supported) is None
        assert "vary along K" in Instance("gfx942", tile).get_unsupported_reason(unsupported)
    grouped = make_packed_problem(8, 256, 4096, mode="grouped", groups=2)
    assert "does not support split-K" in Instance("gfx942", ROW_TILES[0], splits=2).get_unsupported_reason(grouped)


@parametrize_scale_kinds
def test_list_instances_and_list_kernels_include_all_candidates(scale_kinds):
    for m in M_BUCKETS:
        problem = make_packed_problem(m, 8, 16384, *scale_kinds)
        for instance in registry.list_candidate_instances(problem, "gfx942"):
            assert instance in registry.list_instances("gfx942", problem.scale_format)
            assert set(instance.list_kernels(problem)) <= set(registry.list_kernels("gfx942", problem.scale_format))


@parametrize_scale_kinds
@pytest.mark.parametrize(
    ("m", "n", "k", "options"),
    [
        (30840, 34816, 512, {}),
        (175000, 128, 12288, {}),
        (MAX_M, 1, 256, {}),
        (MAX_M, 256, 256, {}),
        (1, MAX_N, 256, {}),
        (1, 16, MAX_K, {}),
        (1, 16, 8192, {"mode": "batched", "groups": MAX_GROUPS}),
        (MAX_M, 256, 256, {"mode": "grouped", "groups": MAX_GROUPS}),
    ],
    ids=str,
)
def test_build_launches_covers_maximum_shapes_within_hip_grid_limits(scale_kinds, m, n, k, options):
    problem = make_packed_problem(m, n, k, *scale_kinds, **options)
    batch_count = problem.groups if problem.mode == "batched" else 1
    for instance in (
        *registry.list_candidate_instances(problem, "gfx942"),
        registry.get_fallback_instance(problem, "gfx942"),
    ):
        launches = instance.build_launches(problem, MI300X)
        for launch in launches:
            assert launch.grid[0] * launch.threads < 2**32 and max(launch.grid[1:]) < 2**16
        tile_count = batch_count * ceil_div(m, instance.tile[0]) * ceil_div(n, instance.tile[1])
        assert math.prod(launches[0].grid) >= tile_count * instance.splits


def test_build_launches_rejects_tile_count_above_limit():
    problem = make_packed_problem(2**19, 2**19, 8192)  # uses split-K only if all other instances are banned
    with pytest.raises(ValueError, match="tiles, above the limit"):
        Instance("gfx942", ROW_TILES[0], splits=8).build_launches(problem, MI300X)


def test_explain_ignores_bans_and_tuning_results_for_removed_tile(jitgemm_cache):
    removed_name, shape = "ck_row_256x256x128", (8192, 8192, 8192)
    expected = jitgemm.explain(*shape, target="gfx942")
    tuning_records.store_tuning_results({make_tuning_key(expected.problem, expected.gpu_spec): removed_name})
    assert jitgemm.explain(*shape, target="gfx942").instance == expected.instance
    tuning_records.ban_instance(removed_name)
    with jitgemm.configure(ban=[removed_name]):
        assert jitgemm.explain(*shape, target="gfx942").instance == expected.instance
