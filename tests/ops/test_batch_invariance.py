"""With `batch_invariant`, a row's bits depend on neither M, its position nor the other rows."""

import random

import pytest
import torch
from gemm_helpers import Operand
from moe_helpers import make_layer, run_layer

import jitgemm
from jitgemm import backends
from jitgemm.cache import tuning_records
from jitgemm.deploy.required_kernels import list_required_kernels
from jitgemm.errors import CacheMissError
from jitgemm.ops.gemm import run_with_instance
from jitgemm.planner.selection import M_BUCKETS, make_tuning_key
from jitgemm.problem.gemm import make_packed_problem
from jitgemm.problem.shapes import Shape
from jitgemm.targets import list_gpu_specs
from jitgemm.tensors.devices import get_device_context
from jitgemm.testing import assert_close

SCALE_KINDS = [("row", "row"), ("row", "float"), ("float", "row"), ("group", "block")]


@pytest.fixture(autouse=True)
def enable_batch_invariance():
    with jitgemm.configure(batch_invariant=True):
        yield


def make_operand(shape, kind, device, seed):
    """Return an operand whose values span enough binades that the order of summation changes an fp32 sum."""
    operand = Operand(shape, kind, device, seed)
    exponents = torch.randint(-6, 5, shape, generator=torch.Generator().manual_seed(seed)).to(device)
    operand.q = (operand.q.float() * 2.0**exponents).to(operand.q.dtype)
    return operand


def select_rows(value, rows):
    return value[..., rows, :] if isinstance(value, torch.Tensor) else value


def assert_equal_bits(actual, expected, label):
    assert torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8)), label


@pytest.mark.parametrize("kinds", SCALE_KINDS, ids=str)
@pytest.mark.parametrize("operation", ["gemm", "linear", "batched_gemm", "grouped_gemm"])
def test_row_is_independent_of_batch(kernel_device, operation, kinds):
    is_gpu, generator = kernel_device.type == "cuda", random.Random(f"{operation} {kinds}")
    if not is_gpu and "float" in kinds and operation != "gemm":
        pytest.skip("AMD kernels read every scale kind through the same code")
    # For each shape, the default mode's order of summation or epilogue changes with M.
    shapes = [(4200, 1280, 4224), (700, 4104, 1040), (300, 131, 400)] if is_gpu else [(2100, 8, 272)]
    for index, (max_m, n, k) in enumerate(shapes):
        batches, experts = (2,) if operation == "batched_gemm" else (), (2,) if "_" in operation else ()
        x = make_operand((*batches, max_m, k), kinds[0], kernel_device, seed=1)
        w = make_operand((*experts, n, k), kinds[1], kernel_device, seed=2)
        has_bias = index == 1 or not is_gpu
        options = {"bias": torch.linspace(-50, 50, n, device=kernel_device)} if has_bias else {}
        dtype = torch.float16 if is_gpu and index < 2 else torch.float32  # Hopper's TMA epilogue needs 16 bits
        x.scale = x.scale / 16  # keeps the results within fp16's range
        activations = (x.dequantized / 16).to(dtype)

        def compute_rows(rows, x=x, w=w, options=options, dtype=dtype, activations=activations):
            if operation == "linear":
                return jitgemm.linear(activations[rows], w.q, w.scale, **options)
            arguments = [select_rows(x.q, rows), w.q, select_rows(x.scale, rows), w.scale]
            if operation == "grouped_gemm":  # the rows are sorted, and the first third belong to expert 0
                first_size = sum(row < len(x.q) // 3 for row in rows)
                arguments.append(torch.tensor([first_size, len(rows) - first_size], device=kernel_device))
            return getattr(jitgemm, operation)(*arguments, out_dtype=dtype, **options)

        expected = compute_rows(list(range(max_m)))
        assert expected.isfinite().all() and expected.count_nonzero() > 0.99 * expected.numel()
        for m in [
            1,
            *(round(max_m ** generator.uniform(0.15, 1 if is_gpu else 0.6)) for _ in range(40 if is_gpu else 1)),
        ]:
            rows = sorted(generator.sample(range(max_m), m))
            assert_equal_bits(compute_rows(rows), select_rows(expected, rows), f"{m}×{n}×{k}")


@pytest.mark.parametrize("scales", ["row", "block"])
def test_fused_moe_token_is_independent_of_batch(kernel_device, scales):
    is_gpu, generator = kernel_device.type == "cuda", random.Random(scales)
    # Tokens, experts, top_k, hidden and inner. For each, the default mode's instances change with the token count.
    for sizes in [(4200, 16, 4, 2048, 384), (900, 64, 6, 1040, 208)] if is_gpu else [(40, 3, 2, 1024, 32)]:
        layer = make_layer(kernel_device, *sizes, scales=scales, has_biases=True)

        def compute_tokens(rows, layer=layer):
            names = ("x", "topk_weights", "topk_ids")
            return run_layer(layer._replace(**{name: getattr(layer, name)[rows] for name in names}))

        expected = compute_tokens(list(range(sizes[0])))
        assert expected.isfinite().all() and expected.count_nonzero() > 0.99 * expected.numel()
        for token_count in [1, *(round(sizes[0] ** generator.random()) for _ in range(20 if is_gpu else 1))]:
            rows = generator.sample(range(sizes[0]), token_count)
            assert_equal_bits(compute_tokens(rows), expected[rows], f"{token_count} tokens of {sizes}")


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm90"])
def test_select_moe_plan_is_independent_of_token_count(target):
    def get_distinct_plans():
        plans = [jitgemm.explain(m, 768, 2048, mode="moe", groups=128, top_k=8, target=target) for m in (1, 64, 8192)]
        return {(plan.instances, *(gemm.output.type for gemm in plan.workspace.gemms)) for plan in plans}

    assert len(get_distinct_plans()) == 1
    with jitgemm.configure(batch_invariant=False):
        assert len(get_distinct_plans()) > 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("kinds", SCALE_KINDS, ids=str)
def test_supported_instances_give_equal_bits(kernel_device, kinds, has_bias):
    is_gpu, target = kernel_device.type == "cuda", get_device_context(kernel_device).gpu_spec.target
    if not is_gpu and ("float" in kinds or not has_bias):
        pytest.skip("AMD kernels have one epilogue for every scale kind, with or without a bias")
    m, n, k = (777, 1000, 656) if is_gpu else (37, 40, 400)
    x, w = make_operand((m, k), kinds[0], kernel_device, seed=1), make_operand((n, k), kinds[1], kernel_device, seed=2)
    bias = torch.linspace(-50, 50, n, device=kernel_device) if has_bias else None
    problem = make_packed_problem(m, n, k, w_scale=kinds[1].replace("float", "tensor"))._replace(batch_invariant=True)
    instances = backends.get_registry(target).list_instances(target, problem.scale_format)
    results = {
        instance.name: run_with_instance(
            instance, x.q, w.q, x.scale, w.scale, bias, out_dtype=torch.float16 if is_gpu else torch.float32
        )
        for instance in instances
        if instance.get_unsupported_reason(problem) is None
    }
    expected = next(iter(results.values()))
    assert_close(expected, x.dequantized @ w.dequantized.T + (0 if bias is None else bias))
    for name, result in results.items():
        assert_equal_bits(result, expected, name)


@pytest.mark.parametrize("scales", ["row", "block"])
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm90"])
def test_list_required_kernels_covers_batch_invariant_plans(target, scales):
    kernels = list_required_kernels([Shape(None, 512, 8192, scales)], target)
    for m in M_BUCKETS[::7]:
        plan = jitgemm.explain(m, 512, 8192, scales=scales, target=target, bias=m % 16 == 0)
        assert plan.instance.splits == 1 and set(plan.kernels) <= set(kernels)
        assert target == "sm90" or (plan.instance.shape.mfma, plan.tile[2]) == (32, 128)


def test_select_plan_uses_only_batch_invariant_tuning_results(tmp_path):
    problem, gpu_spec = make_packed_problem(8, 512, 8192), list_gpu_specs("gfx942")[0]
    invariant_key = make_tuning_key(problem._replace(batch_invariant=True), gpu_spec)

    def get_instance_name():
        return jitgemm.explain(8, 512, 8192, target="gfx942").instance.name

    with jitgemm.configure(cache_dir=tmp_path):
        tuning_records.store_tuning_results({make_tuning_key(problem, gpu_spec): "ck_row_16x64x512"})
        assert get_instance_name() == "ck_row_64x64x128"
        tuning_records.store_tuning_results({invariant_key: "ck_row_64x64x128_split2"})
        assert get_instance_name() == "ck_row_64x64x128"
        with jitgemm.configure(batch_invariant=False):
            assert get_instance_name() == "ck_row_16x64x512"


def test_gemm_does_not_use_fallback_kernel(jitgemm_emulator, monkeypatch):
    monkeypatch.setattr("jitgemm.runtime.loader.load_kernel_async", lambda *_: pytest.fail("compiled in background"))
    x, w = (Operand((4, 128), "row", torch.device("cpu"), seed) for seed in (1, 2))
    with jitgemm.configure(on_miss="background"):
        assert_close(jitgemm.gemm(x.q, w.q, x.scale, w.scale), x.dequantized @ w.dequantized.T)


def test_cache_miss_error_suggests_warming_with_setting(jitgemm_emulator, jitgemm_cache):
    x = Operand((4, 128), "row", torch.device("cpu"), seed=1)
    expected = "env JITGEMM_BATCH_INVARIANT=1 jitgemm warm"
    with jitgemm.configure(on_miss="error"), pytest.raises(CacheMissError, match=expected):
        jitgemm.gemm(x.q, x.q)


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("True", True), ("0", False), (None, False)])
def test_configure_parses_batch_invariant(value, expected):
    with jitgemm.configure(batch_invariant=value) as current_settings:
        assert current_settings.batch_invariant is expected
    with pytest.raises(ValueError, match="JITGEMM_BATCH_INVARIANT is 'maybe'"):
        jitgemm.configure(batch_invariant="maybe")
