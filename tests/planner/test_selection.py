"""The planner selects a valid plan for every problem, without a compiler."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitgemm
from jitgemm import backends
from jitgemm.planner.selection import M_BUCKETS, PlannerOverrides, rank_instances, round_up_to_bucket, select_plan
from jitgemm.problem.gemm import (
    MAX_GROUPS,
    MAX_K,
    MAX_M,
    MAX_N,
    MAX_OUTPUT_ELEMENTS,
    MAX_STACKED_ROWS,
    Layout,
    ScaleFormat,
    make_packed_problem,
)
from jitgemm.targets import AMD_TARGETS, TARGETS, GpuSpec, list_gpu_specs

parametrize_targets = pytest.mark.parametrize("target", TARGETS)
SCALE_KINDS = [("row", "row"), ("tensor", "row"), ("row", "tensor"), ("group", "block"), ("block", "block")]


def sample_size(rng, max_size):
    """Sample log-uniformly from [1, max_size], often at or next to a multiple of 16 or 128."""
    size = round(max_size ** rng.random())
    return min(max_size, max(1, rng.choice([size, size // 16 * 16, size // 128 * 128 + rng.choice([-1, 0, 1])])))


def sample_layout(rng, packed, row_count):
    row_stride = rng.choice([packed.row_stride, packed.row_stride + sample_size(rng, 2**24), 0])
    strided = Layout(row_stride, 1, packed.group_stride and row_stride * row_count, rng.choice([1, 2, 4, 8, 16]))
    return rng.choice([packed, packed, strided, packed._replace(row_stride=1, column_stride=row_count)])


def sample_problem(rng):
    mode = rng.choice(["dense", "dense", "batched", "grouped"])
    groups = 1 if mode == "dense" else sample_size(rng, MAX_GROUPS)
    n, k = sample_size(rng, min(MAX_N, MAX_STACKED_ROWS // groups)), sample_size(rng, MAX_K)
    m = sample_size(rng, max(1, min(MAX_M, MAX_OUTPUT_ELEMENTS // n // (groups if mode == "batched" else 1))))
    out_dtype, bias_dtype = rng.choice(["bfloat16", "float32"]), rng.choice([None, "float16"])
    problem = make_packed_problem(
        m, n, k, *rng.choice(SCALE_KINDS), out_dtype=out_dtype, bias_dtype=bias_dtype, mode=mode, groups=groups
    )
    row_counts = {"x": m, "w": n, "out": m}
    return problem._replace(
        **{name: sample_layout(rng, getattr(problem, name), row_count) for name, row_count in row_counts.items()}
    )


@parametrize_targets
@settings(max_examples=100)
@given(rng=st.randoms(use_true_random=True))
def test_select_plan_returns_valid_plan_for_random_problems(target, rng):
    registry = backends.get_registry(target)
    kernels_by_format = {scale_format: set(registry.list_kernels(target, scale_format)) for scale_format in ScaleFormat}
    for _ in range(100):
        problem = sample_problem(rng)
        plan = select_plan(problem, GpuSpec(target, rng.choice([*TARGETS[target].compute_units, 38])))
        launches = plan.launches

        # Derived from the inputs, not from the properties and predicates that the planner uses.
        scales_vary_along_k = problem.w_scale.kind == "block" and problem.k > 128
        expected_kernels = kernels_by_format[ScaleFormat.BLOCK if scales_vary_along_k else ScaleFormat.ROW]
        assert {launch.kernel for launch in launches} <= expected_kernels
        assert problem.mode != "grouped" or "_split" not in plan.instance.name
        assert tuple(launch.kernel for launch in launches) == plan.kernels
        for operand in (plan.problem.x, plan.problem.w):
            assert operand.column_stride == 1 and operand.row_stride % 4 == 0 and operand.alignment >= 4
        for launch in launches:
            assert min(launch.grid) >= 1 and launch.grid[0] * launch.threads < 2**32 and max(launch.grid[1:]) < 2**16


@pytest.mark.parametrize("target", AMD_TARGETS)
@pytest.mark.parametrize("m", [8, 8192])
def test_rank_instances_excludes_unsupported_instances_with_and_without_bans(target, m):
    problem, gpu_spec = make_packed_problem(m, 256, 8192, mode="grouped", groups=4), list_gpu_specs(target)[0]
    banned = frozenset(instance.name for instance in rank_instances(problem, gpu_spec))

    remaining_names = {instance.name for instance in rank_instances(problem, gpu_spec, banned)}

    assert not remaining_names & banned
    assert not [name for name in banned | remaining_names if "_split" in name]  # grouped GEMMs do not support split-K
    assert select_plan(problem, gpu_spec, PlannerOverrides(banned)).instance.name in remaining_names


@pytest.mark.parametrize(
    ("m", "expected"),
    [(1, 8), (8, 8), (9, 16), (100, 112), (777, 784), (1025, 1152), (7857, 7936), (65536, 65536), (70000, 65536)],
)
def test_round_up_to_bucket_returns_next_bucket(m, expected):
    assert round_up_to_bucket(m) == expected


@parametrize_targets
@pytest.mark.parametrize(("n", "k"), [(1280, 8192), (8192, 1024)])
def test_select_plan_is_constant_within_m_bucket(target, n, k):
    def select_instance_name(m):
        return select_plan(make_packed_problem(m, n, k), list_gpu_specs(target)[0]).instance.name

    for previous_bucket, bucket in pairwise((0, *M_BUCKETS)):
        m_values = (previous_bucket + 1, (previous_bucket + bucket) // 2, bucket)
        assert len({select_instance_name(m) for m in m_values}) == 1, m_values
    assert select_instance_name(2**20) == select_instance_name(M_BUCKETS[-1])


@parametrize_targets
def test_explain_selects_kernels_of_nearest_known_compute_unit_count(target):
    min_count = min(TARGETS[target].compute_units)
    for m in M_BUCKETS:
        plan, expected = (jitgemm.explain(m, 4096, 4096, target=target, compute_units=cus) for cus in (38, min_count))
        assert plan.kernels == expected.kernels


@parametrize_targets
def test_explain_reports_kernel_and_copies(target):
    aligned, unaligned = (jitgemm.explain(16, 4096, k, target=target) for k in (4096, 130))
    assert aligned.kernel in str(aligned) and aligned.kernel in aligned._repr_html_()
    assert "none: " in str(aligned) and aligned.copies == {}
    assert set(unaligned.copies) == {"x", "w"} and unaligned.copies["w"] in str(unaligned)


@parametrize_targets
def test_explain_reports_copy_only_for_unsupported_strides(target):
    padded = jitgemm.explain(16, 512, 4096, target=target, x_strides=(4352, 1), w_strides=(4352, 1))
    transposed = jitgemm.explain(16, 512, 4096, target=target, w_strides=(1, 512))
    assert (padded.copies, set(transposed.copies)) == ({}, {"w"})


@parametrize_targets
def test_explain_selects_same_kernel_for_any_scale_kind_bias_and_output_dtype(target):
    kernel_names = {
        jitgemm.explain(16, 4096, 4096, target=target, scales=scales, bias=bias, out_dtype=dtype).kernel
        for scales in ("row", "tensor", "float,row", ("row", "float"))
        for bias in (False, True)
        for dtype in ("bfloat16", "float32")
    }
    assert len(kernel_names) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"m": MAX_M + 1}, "M is .* limit"),
        ({"n": MAX_N + 1}, "N is .* limit"),
        ({"k": MAX_K + 1}, "K is .* limit"),
        ({"m": MAX_M, "n": MAX_N}, "M×N is .* limit"),
        ({"n": MAX_N, "mode": "grouped", "groups": 65}, "group count × N is .* limit"),
        ({"m": 0}, "M must be at least 1"),
        ({"target": "gfx90a"}, "unknown target 'gfx90a'"),
        ({"scales": "row,block"}, "scales is 'row,block'"),
        ({"out_dtype": "int8"}, "out_dtype must be"),
        ({"groups": 4}, "one group"),
        ({"w_strides": (16,)}, r"w_strides is \(16,\)"),
    ],
)
def test_explain_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        jitgemm.explain(**{"m": 1, "n": 16, "k": 16, "target": "gfx942"} | arguments)
