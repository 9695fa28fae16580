"""When `linear` uses Hopper's fused kernel, tested without a GPU."""

import pytest

import jitgemm
from jitgemm.backends.hopper import registry
from jitgemm.cache import tuning_records
from jitgemm.planner.fusion import UnquantizedInput, make_fused_plan, make_fusion_tuning_key
from jitgemm.planner.selection import make_plan
from jitgemm.problem.gemm import Layout, make_packed_problem
from jitgemm.targets import GpuSpec

pytestmark = pytest.mark.usefixtures("jitgemm_cache")
INSTANCES_BY_NAME = {instance.name: instance for instance in registry.INSTANCES}


def explain_on_hopper(m, n=1280, k=8192, **options):
    return jitgemm.explain(m, n, k, target="sm90", **options)


@pytest.mark.parametrize("scales", ["row", "block"])
def test_explain_reports_fused_kernel_only_for_few_rows(scales):
    assert explain_on_hopper(1, scales=scales).fused_kernel == f"gemm_{scales}_16x64x256s_fused"
    assert "also quantizes x" in str(explain_on_hopper(8, scales=scales))
    assert explain_on_hopper(17, scales=scales).fused_kernel is None


@pytest.mark.parametrize(
    "options", [{"out_dtype": "float32"}, {"x_strides": (8196, 1)}, {"w_strides": (1, 1280)}, {"k": 8200}], ids=str
)
def test_explain_reports_no_fused_kernel_for_unsupported_operands(options):
    assert explain_on_hopper(2, **options).fused_kernel is None


@pytest.mark.parametrize(("m", "max_k"), [(1, 8192), (4, 8192), (5, 4096), (8, 4096), (9, 2048), (16, 2048)])
@pytest.mark.parametrize("name", ["16x64x256s", "16x64x256s_split3"])
def test_make_fused_plan_limits_k_per_split_by_row_count(name, m, max_k):
    def is_fusable(k):
        plan = make_plan(INSTANCES_BY_NAME[name], make_packed_problem(m, 64, k), GpuSpec("sm90", 132))
        return make_fused_plan(plan, UnquantizedInput(Layout(k))) is not None

    k = max_k * INSTANCES_BY_NAME[name].splits
    assert is_fusable(k) and not is_fusable(k + 16)


def test_ban_of_fused_kernel_keeps_instance_and_removes_kernel_from_warm():
    def list_warmed_names():
        return {kernel.name for kernel in jitgemm.warm([(1280, 8192)], target="sm90", dry_run=True).kernels}

    plan = explain_on_hopper(1)
    assert plan.fused_kernel in list_warmed_names()
    with jitgemm.configure(ban=plan.fused_kernel):
        assert (explain_on_hopper(1).instance, explain_on_hopper(1).fused_kernel) == (plan.instance, None)
        assert plan.fused_kernel not in list_warmed_names()


def test_explain_applies_fusion_tuning_result_to_its_bucket_only():
    assert explain_on_hopper(16).fused_kernel is None
    keys = [make_fusion_tuning_key(explain_on_hopper(m)) for m in (2, 16)]
    tuning_records.store_tuning_results(dict(zip(keys, ["separate", "fused"], strict=True)))
    assert [bool(explain_on_hopper(m).fused_kernel) for m in (1, 3, 9)] == [False, True, True]
