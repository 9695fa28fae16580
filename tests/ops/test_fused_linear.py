"""A kernel that quantizes x itself gives the bits of `quantize` followed by the same instance's GEMM."""

import math

import pytest
import torch
from gemm_helpers import Operand, embed_in_nans, make_guarded_output

import jitgemm
from jitgemm import backends
from jitgemm.deploy import autotune
from jitgemm.ops import linear
from jitgemm.ops.gemm import run_with_instance
from jitgemm.planner.fusion import list_linear_plans
from jitgemm.planner.selection import NO_OVERRIDES
from jitgemm.problem.gemm import ScaleFormat, make_packed_problem
from jitgemm.runtime import loader, self_test
from jitgemm.tensors.devices import get_device_context

parametrize_scale_kinds = pytest.mark.parametrize("scale_kind", ["row", "block"])


def list_fused_instances(device, scale_kind):
    """On the emulator, return only the first and the last, because each AMD tile takes seconds to compile."""
    target = get_device_context(device).gpu_spec.target
    instances = backends.get_registry(target).list_instances(target, ScaleFormat(scale_kind))
    if not (instances := [instance for instance in instances if instance.has_fused_kernel]):
        pytest.skip(f"{target} has no fused kernel for {scale_kind} scales")
    return instances if device.type == "cuda" else list(dict.fromkeys([instances[0], instances[-1]]))


def make_activations(m, k, device, dtype=torch.bfloat16, seed=3):
    """Magnitudes differ by row and along K, so that a scale from the wrong range changes the result."""
    generator = torch.Generator().manual_seed(seed)
    magnitudes = 2.0 ** torch.randint(-6, 3, (m, math.ceil(k / 64)), generator=generator).repeat_interleave(64, 1)
    return (torch.randn(m, k, generator=generator) * magnitudes[:, :k]).to(device, dtype)


def assert_equal_bits(actual, expected, label):
    assert torch.equal(actual.isnan(), expected.isnan()), label
    assert torch.equal(*(value.nan_to_num(0.0).view(torch.int16) for value in (actual, expected))), label


def check_fused_instance(instance, x, n, scale_kind, x_scale=None, scale_ub=None, has_bias=False):
    (m, k), device = x.shape, x.device
    w = Operand((n, k), scale_kind, device, seed=2)
    bias = torch.linspace(-4, 4, n, device=device) if has_bias else None
    q, q_scale = jitgemm.quantize(x, "group" if scale_kind == "block" else "row", scale=x_scale, scale_ub=scale_ub)
    expected = run_with_instance(instance, q, w.q, q_scale, w.scale, bias, out_dtype=x.dtype)
    out, assert_guards_intact = make_guarded_output((m, n), device, x.dtype)
    arguments = linear.LinearArguments(x, w.q, w.scale, bias, x_scale, scale_ub, out)

    linear.bind_with_instance(get_device_context(device), instance, arguments, is_fused=True)(*arguments)

    assert_equal_bits(out, expected, f"{instance.name}, {m}×{n}×{k}")
    assert_guards_intact()
    return out


@parametrize_scale_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_bind_with_instance_matches_separate_calls(kernel_device, scale_kind, dtype):
    for instance in list_fused_instances(kernel_device, scale_kind):
        shapes = [(1, 24, 144), (min(16, instance.tile[0]), 72, 912)]  # fewer K tiles than splits; a partial K tile
        if kernel_device.type == "cuda":  # several tiles per CTA; each number of warps per row; the largest K
            shapes += [(3, 20000, 400), (2, 9000, 5136), (5, 136, 3072), (9, 17000, 1040)]
            shapes += [(m, 200, 2**15 // m * instance.splits) for m in (4, 8, 16)]
        for index, (m, n, k) in enumerate(shapes):
            x = make_activations(m, k, kernel_device, dtype)
            assert check_fused_instance(instance, x, n, scale_kind, has_bias=index % 2).isfinite().all()


@parametrize_scale_kinds
def test_bind_with_instance_applies_static_scale_and_scale_ub(kernel_device, scale_kind):
    x = embed_in_nans(8, 16)(make_activations(5, 1168, kernel_device))
    scales = jitgemm.quantize(x, "group" if scale_kind == "block" else "row")[1] / 3
    one_value = torch.tensor(0.003, device=kernel_device)
    extreme_scales = [1e-30, 1e30, 0 * one_value]  # outside the range of the fast division
    for instance in list_fused_instances(kernel_device, scale_kind):
        for x_scale in (0.002, one_value, scales, scales.T.contiguous().T, *extreme_scales):
            check_fused_instance(instance, x, 40, scale_kind, x_scale=x_scale)
        for scale_ub in (0.5, torch.tensor([0.75], device=kernel_device)):
            check_fused_instance(instance, x, 40, scale_kind, scale_ub=scale_ub)


@parametrize_scale_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_bind_with_instance_confines_special_values_to_their_row(kernel_device, scale_kind, dtype):
    x, limits = make_activations(8, 1168, kernel_device, dtype), torch.finfo(dtype)
    x[0], x[1, 5], x[2, 1100], x[3, 300], x[4] = 0, torch.nan, -torch.inf, limits.max, limits.smallest_normal / 4
    x[5, 128:256] = torch.nan
    for instance in list_fused_instances(kernel_device, scale_kind):
        out = check_fused_instance(instance, x, 40, scale_kind)
        assert (out[0] == 0).all() and out[1].isnan().all() and out[6:].isfinite().all()


def prepare_fused_weight(device, scale_kind, n, k, m=8):
    if not jitgemm.explain(m, n, k, scales=scale_kind).fused_kernel:
        pytest.skip("the planner does not fuse this shape")
    return Operand((n, k), scale_kind, device, seed=2)


@parametrize_scale_kinds
def test_linear_launches_fused_kernel_with_one_plan_per_bucket(kernel_device, scale_kind, monkeypatch):
    w, kernel_names, bind = prepare_fused_weight(kernel_device, scale_kind, 72, 1024), set(), loader.bind_launches

    def record_launches(device_context, launches, *arguments):
        kernel_names.update(launch.kernel.name for launch in launches)
        return bind(device_context, launches, *arguments)

    inputs = [make_activations(m, 1024 + 8 * m, kernel_device)[:, :1024] for m in (8, 1, 2, 7, 4, 3)]
    with monkeypatch.context() as patch:
        patch.setattr(loader, "bind_launches", record_launches)
        plan_count = jitgemm.stats().plans
        results = [jitgemm.linear(x, w.q, w.scale) for x in inputs]
    assert jitgemm.stats().plans == plan_count + 3  # up to 2, 4 and 8 rows
    assert jitgemm.explain(8, 72, 1024, scales=scale_kind).fused_kernel in kernel_names
    assert not any(name.startswith("quantize") for name in kernel_names)
    for x, result in zip(inputs, results, strict=True):
        q, q_scale = jitgemm.quantize(x, "group" if scale_kind == "block" else "row")
        assert_equal_bits(result, jitgemm.gemm(q, w.q, q_scale, w.scale), len(x))


@parametrize_scale_kinds
def test_linear_gives_equal_bits_for_inputs_that_cannot_be_fused(kernel_device, scale_kind):
    size = 2048 if kernel_device.type == "cuda" else 256
    w, x = prepare_fused_weight(kernel_device, scale_kind, size, size, m=3), make_activations(3, size, kernel_device)
    expected = jitgemm.linear(x, w.q, w.scale, out=torch.empty_like(x))
    for layout in (embed_in_nans(offset=1), embed_in_nans(after=4), lambda x: x.T.contiguous().T):
        assert_equal_bits(jitgemm.linear(layout(x), w.q, w.scale), expected, "strided x")
    for shift in (-1, 0, 1):  # these calls share the plan of the first
        buffer = torch.cat([x[:1], x, x[:1]])
        result = jitgemm.linear(buffer[1:4], w.q, w.scale, out=buffer[1 + shift : 4 + shift])
        assert_equal_bits(result, expected, f"out overlaps x, shifted by {shift} rows")


@parametrize_scale_kinds
def test_measure_max_row_error_detects_incorrect_fused_kernel(kernel_device, scale_kind, miscompile):
    prepare_fused_weight(kernel_device, scale_kind, 72, 272, m=3)
    device_context = get_device_context(kernel_device)
    _, plan, *_ = list_linear_plans(jitgemm.explain(3, 72, 272, scales=scale_kind), NO_OVERRIDES)
    operands = self_test.make_random_operands(device_context, plan.problem, plan.problem.m, 72, 1)
    assert self_test.measure_max_row_error(device_context, plan, operands) <= self_test.MAX_ROW_ERROR
    miscompile(lambda launch: launch.kernel.name == plan.kernel)
    assert not self_test.measure_max_row_error(device_context, plan, operands) <= self_test.MAX_ROW_ERROR


def test_tune_problems_stores_faster_form_of_linear_for_each_bucket(kernel_device, jitgemm_shared_cache, tmp_path):
    prepare_fused_weight(kernel_device, "row", 72, 272)
    times = iter([1.0, 9.0, 5.0, 5.0, 9.0, 9.0, 5.0])  # the GEMM, then fused and separate at M = 2, 4 and 8
    with jitgemm.configure(cache_dir=[tmp_path, jitgemm_shared_cache]):
        problems = [make_packed_problem(8, 72, 272)]
        [result] = autotune.tune_problems(get_device_context(kernel_device), problems, lambda _: next(times), 1)
        assert [bool(jitgemm.explain(m, 72, 272).fused_kernel) for m in (1, 3, 8)] == [False, True, False]
    assert "linear at M = 4: 5.0 µs fused, 9.0 µs separate" in str(result)
