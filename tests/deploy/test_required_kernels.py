"""Compares the kernels that `warm` lists with those that the planner selects. Nothing is compiled."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jitgemm
from jitgemm import backends
from jitgemm.cache import tuning_records
from jitgemm.deploy import required_kernels
from jitgemm.planner.fusion import UnquantizedInput, list_linear_plans, select_fused_plan
from jitgemm.planner.selection import M_BUCKETS, NO_OVERRIDES, select_plan
from jitgemm.problem import quantizers
from jitgemm.problem.gemm import Layout, Quantization, ScaleFormat, make_packed_problem
from jitgemm.problem.shapes import Shape
from jitgemm.targets import TARGETS, GpuSpec, list_gpu_specs

pytestmark = pytest.mark.usefixtures("jitgemm_cache")
parametrize_target = pytest.mark.parametrize("target", TARGETS)

LLAMA_70B_TP8 = [Shape(None, n, k) for n, k in [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]]
DEEPSEEK = [Shape(None, 2112, 7168, "block"), Shape(None, 4096, 7168, "block", "grouped", 32)]
ATTENTION_HEADS = [Shape(None, 512, 128, "tensor", "batched", 16)]


def list_warmed_kernels(shapes, target, **options):
    return set(jitgemm.warm(shapes, target=target, dry_run=True, **options).kernels)


def list_planned_kernels(shapes, target, m_values):
    problems = (shape.make_problem(m) for shape in shapes for m in m_values)
    return {
        kernel
        for problem in problems
        for gpu_spec in list_gpu_specs(target)
        for plan in list_linear_plans(select_plan(problem, gpu_spec), NO_OVERRIDES)
        for kernel in plan.kernels
    }


@parametrize_target
@pytest.mark.parametrize("shapes", [LLAMA_70B_TP8, DEEPSEEK, ATTENTION_HEADS], ids=["llama", "deepseek", "batched"])
def test_warm_lists_exactly_kernels_selected_for_any_m(target, shapes):
    bucket_boundaries = [1, *M_BUCKETS, *(m + 1 for m in M_BUCKETS)]
    expected = list_planned_kernels(shapes, target, bucket_boundaries) | set(quantizers.list_kernels(target))
    assert list_warmed_kernels(shapes, target) == expected


@pytest.mark.exhaustive
@parametrize_target
def test_warm_covers_every_m_to_65536(target):
    shapes = [LLAMA_70B_TP8[0], DEEPSEEK[0]]
    assert list_planned_kernels(shapes, target, range(1, 65537)) <= list_warmed_kernels(shapes, target)


@parametrize_target
@settings(max_examples=15)
@given(n=st.integers(1, 20000), k=st.integers(1, 20000), block=st.booleans(), seed=st.integers(0, 2**32))
def test_list_required_kernels_covers_any_layout_dtype_and_gpu(target, n, k, block, seed):
    warmed_kernels = set(
        required_kernels.list_required_kernels([Shape(None, n, k, "block" if block else "row")], target)
    )
    choice = random.Random(seed).choice
    for _ in range(40):
        kinds = (
            (choice(["group", "block"]), "block") if block else (choice(["tensor", "row"]), choice(["tensor", "row"]))
        )
        problem = make_packed_problem(
            choice([1, choice(range(1, 300)), choice(range(1, 100_000))]),
            *(n, k, *kinds),
            out_dtype=choice(["bfloat16", "float16", "float32"]),
            bias_dtype=choice([None, "bfloat16", "float32"]),
        )
        w = choice([problem.w, Layout(k + 256), Layout(k, alignment=1), Layout(1, n)])
        problem = problem._replace(w=w)
        gpu_spec = choice([*list_gpu_specs(target), GpuSpec(target, choice(range(8, 400)))])
        plan = select_plan(problem, gpu_spec)
        unquantized = UnquantizedInput(Layout(k + 64), quantization=choice([Quantization.DYNAMIC, Quantization.STATIC]))
        fused_plan = select_fused_plan(plan, unquantized, NO_OVERRIDES) or plan
        assert {*plan.kernels, *fused_plan.kernels} <= warmed_kernels


def test_warm_lists_fewer_kernels_for_fixed_m():
    assert list_warmed_kernels([(16, 7168, 8192)], "gfx942") < list_warmed_kernels([(7168, 8192)], "gfx942")


@parametrize_target
def test_warm_lists_kernel_family_above_plan_limit(target, monkeypatch):
    randrange = random.Random(0).randrange
    shapes = [Shape(None, randrange(1, 30000), randrange(129, 30000)) for _ in range(2000)]
    monkeypatch.setattr(required_kernels, "select_plan", None)
    kernels = list_warmed_kernels(shapes, target)
    assert list_planned_kernels(shapes[:5], target, M_BUCKETS) <= kernels
    assert not kernels >= set(backends.get_registry(target).list_kernels(target, ScaleFormat.BLOCK))


@parametrize_target
def test_warm_all_kernels_covers_every_shape_of_scale_format(target):
    row_kernels, block_kernels = (
        list_warmed_kernels(None, target, all_kernels=True, scales=kind) for kind in ("tensor", "block")
    )
    assert list_warmed_kernels([*LLAMA_70B_TP8, *ATTENTION_HEADS], target) <= row_kernels
    assert list_warmed_kernels(DEEPSEEK, target) <= block_kernels
    assert row_kernels - block_kernels and block_kernels - row_kernels
    assert list_warmed_kernels(None, target, all_kernels=True) == row_kernels | block_kernels
    assert list_warmed_kernels(DEEPSEEK, target, all_kernels=True, scales="row") == row_kernels | list_warmed_kernels(
        DEEPSEEK, target
    )


def test_warm_all_kernels_omits_banned_kernel():
    kernels = list_warmed_kernels(None, "gfx950", all_kernels=True)
    banned_name = jitgemm.explain(4096, 4096, 4096, target="gfx950").kernel
    with jitgemm.configure(ban=banned_name):
        assert [kernel.name for kernel in kernels - list_warmed_kernels(None, "gfx950", all_kernels=True)] == [
            banned_name
        ]


def test_warm_requires_shapes_or_all_kernels():
    with pytest.raises(TypeError, match="all_kernels=True"):
        jitgemm.warm(target="gfx942")


def test_warm_applies_bans():
    original_plan = jitgemm.explain(4096, 4096, 4096, target="gfx950")
    tuning_records.ban_instance(original_plan.instance.name)
    replacement_plan = jitgemm.explain(4096, 4096, 4096, target="gfx950")
    assert replacement_plan.instance != original_plan.instance
    assert list_warmed_kernels([(4096, 4096, 4096)], "gfx950") == {
        *replacement_plan.kernels,
        *quantizers.list_kernels("gfx950"),
    }


def test_warm_reads_shapes_from_model_layers():
    import torch

    class Layer(torch.nn.Module):
        def jitgemm_shapes(self):
            yield 2112, 7168, "block"

    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Sequential(Layer()))
    assert list_warmed_kernels(model, "sm90") == list_warmed_kernels([(2112, 7168)], "sm90", scales="block")
    with pytest.raises(ValueError, match=r"nn\.convert"):
        list_warmed_kernels(torch.nn.Linear(4, 4), "sm90")


@pytest.mark.parametrize(
    "shapes",
    [(16, 256, 512), [(256,)], [(1, 2, 3, 4)], [(256.5, 512)], ["256,512"], [{256, 512}], [{"m": 1, "n": 2, "k": 3}]],
)
def test_warm_rejects_malformed_shapes(shapes):
    with pytest.raises(TypeError, match=r"\(M, N, K\) or \(N, K\)"):
        list_warmed_kernels(shapes, "sm90")


def test_warm_defaults_to_emulated_target():
    with jitgemm.configure(emulate="gfx950"):
        assert {kernel.target for kernel in list_warmed_kernels([(256, 512)], None)} == {"gfx950"}
