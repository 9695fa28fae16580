"""A shared plan gives a new M, new strides or a new thread exactly the launches and errors of a cold plan."""

import gc
import random
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from gemm_helpers import make_operands
from torch.nn.functional import ScalingType

import jitgemm
from jitgemm import fbgemm
from jitgemm.cache import tuning_records
from jitgemm.planner.overrides import load_planner_overrides
from jitgemm.problem.gemm import ceil_div
from jitgemm.runtime import loader, plan_cache, shared_plans
from jitgemm.targets import list_gpu_specs
from jitgemm.tensors import devices
from jitgemm.testing import assert_close

OPERATIONS = ["gemm", "batched_gemm", "grouped_gemm", "linear", "quantize"]
GROUPS = 3


@pytest.fixture
def launches(request, monkeypatch):
    """Plan CPU tensors for a target, with a driver that appends each launch to this list and loads no kernel."""
    recorded_launches = []

    def bind_launches(device_context, configs, operands, accesses, *_):
        return lambda stream, values: recorded_launches.append((configs, [*map(tuple, accesses)], values))

    monkeypatch.setattr(loader, "load_kernel", lambda *_: None)
    monkeypatch.setattr(loader, "_get_driver", lambda _: None)
    monkeypatch.setattr(loader, "bind_launches", bind_launches)
    target = getattr(request, "param", "gfx950")
    monkeypatch.setattr(devices, "list_gpu_specs", lambda _: list_gpu_specs(target))
    with jitgemm.configure(emulate="gfx950"):
        plan_cache.clear_plan_cache()
        yield recorded_launches
    plan_cache.clear_plan_cache()


def make_strided_tensor(generator, shape, dtype):
    """Return an uninitialized tensor that is usually contiguous or has padded rows."""
    layout = generator.choices(["packed", "padded", "odd", "outer", "transposed", "offset"], [12, 6, 1, 1, 1, 1])[0]
    if layout == "transposed" and len(shape) > 1:
        return torch.empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT
    if layout == "outer" and len(shape) > 2:
        return torch.empty((shape[0], shape[1] + generator.randint(1, 9), *shape[2:]), dtype=dtype)[:, : shape[1]]
    padding = {"padded": 16 * generator.randint(1, 9), "odd": generator.randint(1, 7), "offset": 16}.get(layout, 0)
    start = int(layout == "offset")
    return torch.empty((*shape[:-1], shape[-1] + padding), dtype=dtype)[..., start : start + shape[-1]]


def make_call_generator(generator, operation, w_kind):
    """Return a function that makes the keyword arguments of a random, possibly invalid, call with one fixed weight."""
    fp8 = jitgemm.fp8_dtype("cpu")
    n, k = generator.choice([(24, 256), (130, 4096), (1024, 8192)])
    group_shape = (GROUPS,) if operation in ("batched_gemm", "grouped_gemm") else ()
    w = torch.empty(*group_shape, n, k, dtype=fp8)
    w_scale = torch.empty(*group_shape, *((n, 1) if w_kind == "row" else (ceil_div(n, 128), k // 128)))
    has_out, has_bias, has_3d_x = (generator.random() < 0.4 for _ in range(3))
    bias, group_sizes = torch.empty(n) if has_bias else None, torch.empty(GROUPS, dtype=torch.int32)
    per, m_centers = generator.choice(["tensor", "row", "group", "block"]), [2, 14, 64, 128, generator.randint(9, 1500)]

    def make_arguments():
        m = max(0, generator.choice(m_centers) + generator.randint(-3, 3))
        leading_shape = (GROUPS, m) if operation == "batched_gemm" else (m,)
        if has_3d_x and not group_shape:
            leading_shape = generator.choice([(1, m), (m, 1), (2, m // 2)])
        x = make_strided_tensor(generator, (*leading_shape, k), fp8 if operation.endswith("gemm") else torch.bfloat16)
        if operation == "quantize":
            return {"x": x, "per": per}
        arguments = {"x": x, "w": w, "w_scale": w_scale}
        arguments |= {"group_sizes": group_sizes} if operation == "grouped_gemm" else {"bias": bias}
        if has_out:
            out = make_strided_tensor(
                generator, (*leading_shape[:-1], leading_shape[-1] + (generator.random() < 0.05), n), torch.bfloat16
            )
            arguments["out"] = out if generator.random() < 0.95 else out[..., :1].expand(out.shape)
        if operation != "linear":
            width = 1 if w_kind == "row" else k // 128
            heights = [leading_shape[-1], ceil_div(leading_shape[-1], 128), leading_shape[-1] + 1, 1]
            height = generator.choices(heights, [12, 3, 1, 1])[0]
            arguments["x_scale"] = make_strided_tensor(generator, (*leading_shape[:-1], height, width), torch.float32)
        return arguments

    return make_arguments


def make_random_calls(operation, w_kind):
    generators = (random.Random(f"{operation} {w_kind} {seed}") for seed in range(3))
    factories = [make_call_generator(generator, operation, w_kind) for generator in generators]
    return [make_arguments() for make_arguments in factories for _ in range(50)]


def observe_call(function, arguments, launches):
    """Return a call's error, or its launches and the layouts of its results."""
    launches.clear()
    try:
        result = function(**arguments)
    except (ValueError, TypeError) as error:
        return repr(error)
    results = result if isinstance(result, tuple) else (result,)
    inputs = {value.data_ptr(): name for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    outputs = {tensor.data_ptr(): f"result {index}" for index, tensor in enumerate(results)}

    def describe_values(values):
        # A result may reuse the address of a temporary that an earlier launch read.
        names = inputs | outputs if values is launches[-1][2] else inputs
        return [value and names.get(value, "other") for value in values]

    return (
        [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in results],
        [(configs, accesses, describe_values(values)) for configs, accesses, values in launches],
    )


def count_plans(call):
    initial_plan_count = jitgemm.stats().plans
    call()
    return jitgemm.stats().plans - initial_plan_count


def assert_shared_plans_match_cold_plans(function, calls, launches, monkeypatch):
    shared_call_count = 0
    for arguments in calls:
        initial_plan_count = jitgemm.stats().plans
        plan_cache._cache.calls = plan_cache._CallCache(16)
        actual = observe_call(function, arguments, launches)
        shared_call_count += bool(launches) and jitgemm.stats().plans == initial_plan_count
        with monkeypatch.context() as patch:
            patch.setattr(plan_cache, "_cache", plan_cache._PlanCache())
            assert actual == observe_call(function, arguments, launches)
    assert shared_call_count >= 15


@pytest.mark.parametrize("launches", ["gfx942", "gfx950", "sm90"], indirect=True)
@pytest.mark.parametrize("w_kind", ["row", "block"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_shared_plan_matches_cold_plan(launches, monkeypatch, operation, w_kind):
    calls = make_random_calls(operation, w_kind)
    assert_shared_plans_match_cold_plans(getattr(jitgemm, operation), calls, launches, monkeypatch)


@pytest.mark.parametrize("launches", ["gfx942", "sm90"], indirect=True)
@pytest.mark.parametrize("first_strides", [(4100, 1), (1, 2)], ids=["misaligned", "column_major"])
def test_linear_fusion_does_not_depend_on_earlier_layouts(launches, monkeypatch, first_strides):
    w, w_scale = torch.empty(768, 4096, dtype=jitgemm.fp8_dtype("cpu")), torch.empty(768, 1)
    jitgemm.linear(torch.empty_strided((2, 4096), first_strides, dtype=torch.bfloat16), w, w_scale)
    inputs = [torch.empty(m, 4096 + 8 * padding, dtype=torch.bfloat16) for padding in range(4) for m in range(1, 9)]
    calls = [{"x": x[:, :4096], "w": w, "w_scale": w_scale} for x in inputs]
    assert_shared_plans_match_cold_plans(jitgemm.linear, calls, launches, monkeypatch)


def make_moe_calls(w_kind):
    """Yield calls of two layers. Some are invalid, need a copy, or have another top_k."""
    generator, fp8 = random.Random(w_kind), jitgemm.fp8_dtype("cpu")
    for experts, hidden, inner, has_extras in ((4, 256, 128, False), (16, 2048, 768, True)):
        layer = {}
        for name, n, k in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
            layer[f"w_{name}"] = torch.empty(experts, n, k, dtype=fp8)
            layer[f"{name}_scale"] = torch.empty(experts, *((n, 1) if w_kind == "row" else (n // 128, k // 128)))
            layer[f"{name}_bias"] = torch.empty(experts, n) if has_extras else None
        layer["expert_map"] = torch.empty(2 * experts, dtype=torch.int32) if has_extras else None
        for _ in range(100):
            tokens = max(0, generator.choice([3, 8, 16, 60, 700]) + generator.randint(-3, 3))
            routing_shape = (tokens + (generator.random() < 0.03), generator.choices([2, 4], [20, 1])[0])
            is_strided = generator.random() < 0.05
            yield layer | {
                "x": make_strided_tensor(generator, (tokens, hidden), torch.bfloat16),
                "topk_weights": torch.empty(routing_shape[::-1]).t() if is_strided else torch.empty(routing_shape),
                "topk_ids": torch.empty(routing_shape, dtype=torch.int32),
                "out": make_strided_tensor(generator, (tokens, hidden), torch.bfloat16) if has_extras else None,
            }


@pytest.mark.parametrize("launches", ["gfx942", "sm90"], indirect=True)
@pytest.mark.parametrize(("w_kind", "batch_invariant"), [("row", False), ("block", False), ("block", True)])
def test_shared_plan_of_fused_moe_matches_cold_plan(launches, monkeypatch, w_kind, batch_invariant):
    monkeypatch.setattr(loader, "is_loaded", lambda *_: True)
    with jitgemm.configure(batch_invariant=batch_invariant):
        assert_shared_plans_match_cold_plans(jitgemm.fused_moe, make_moe_calls(w_kind), launches, monkeypatch)


@pytest.mark.parametrize("launches", ["gfx942", "sm90"], indirect=True)
def test_batched_gemm_with_row_counts_shares_plan_and_zeroes_result(launches):
    w, row_counts = torch.empty(2, 16, 128, dtype=jitgemm.fp8_dtype("cpu")), torch.zeros(2, dtype=torch.int32)

    def call_at_each_m():
        for m in range(9, 17):
            torch.ones(2, m, 16, dtype=torch.bfloat16)  # the result may reuse this memory
            result = jitgemm.batched_gemm(w.new_empty(2, m, 128), w, 1.0, 1.0, row_counts=row_counts)
            assert torch.equal(result, torch.zeros(2, m, 16))

    assert count_plans(call_at_each_m) == 1


def call_functional_scaled_mm(recipe_a, recipe_b, x, w, x_scale, w_scale, bias, **_):
    x, x_scale = x.flatten(0, -2), x_scale.flatten(0, -2)
    return jitgemm.nn.functional.scaled_mm(x, w.t(), x_scale, recipe_a, w_scale.t(), recipe_b, bias=bias)


def call_scaled_mm(x, w, x_scale, w_scale, bias, out=None):
    return jitgemm.scaled_mm(x, w.t(), x_scale, w_scale.t(), bias, out_dtype=torch.bfloat16, out=out)


@pytest.mark.parametrize(
    ("operation", "w_kind", "function"),
    [
        ("gemm", "row", call_scaled_mm),
        ("gemm", "row", partial(call_functional_scaled_mm, ScalingType.RowWise, ScalingType.RowWise)),
        ("gemm", "block", partial(call_functional_scaled_mm, ScalingType.BlockWise1x128, ScalingType.BlockWise128x128)),
        ("gemm", "row", lambda x, w, x_scale, w_scale, **_: fbgemm.f8f8bf16_rowwise(x, w, x_scale, w_scale)),
        (
            "gemm",
            "block",
            lambda x, w, x_scale, w_scale, **_: fbgemm.f8f8bf16_groupwise(x, w, x_scale.flatten(0, -2).T, w_scale.T),
        ),
        (
            "batched_gemm",
            "row",
            lambda x, w, x_scale, w_scale, **_: fbgemm.f8f8bf16_rowwise_batched(x, w, x_scale, w_scale),
        ),
    ],
    ids=["scaled_mm", "functional_row", "functional_block", "rowwise", "groupwise", "batched"],
)
def test_shared_plan_of_drop_in_matches_cold_plan(launches, monkeypatch, operation, w_kind, function):
    assert_shared_plans_match_cold_plans(function, make_random_calls(operation, w_kind), launches, monkeypatch)


@pytest.mark.parametrize("launches", ["gfx942", "sm90"], indirect=True)
def test_linear_plans_once_per_bucket_and_traces_once_per_path(launches, monkeypatch):
    traces, trace_path = [], shared_plans.trace_path
    monkeypatch.setattr(shared_plans, "trace_path", lambda *inputs: traces.append(None) or trace_path(*inputs))
    x, w = torch.empty(1280, 512), torch.empty(256, 256, dtype=jitgemm.fp8_dtype("cpu"))
    assert count_plans(lambda: [jitgemm.linear(x[:m, :256], w, 1.0) for m in range(1025, 1281)]) == 2
    assert len(traces) <= 8


def test_quantize_bounds_entries_for_last_token_strides(launches):
    last_tokens = [torch.empty(2, length, 128)[:, -1:] for length in range(2, 40)]
    assert count_plans(lambda: [jitgemm.quantize(x) for x in last_tokens]) == 1
    assert [len(entries) for entries in plan_cache._cache.calls.values()] == [plan_cache._MAX_FAMILY_CALLS_PER_KEY]


def test_run_cached_plan_keeps_recently_used_entry_of_key(launches, monkeypatch):
    monkeypatch.setattr(plan_cache, "_MAX_ENTRIES_PER_KEY", 12)
    hot_tensor, *other_tensors = (
        torch.empty(2, length, 3, 128)[:, :2, :2] for length in range(3, 40)
    )  # torch copies each
    jitgemm.quantize(hot_tensor)
    for x in other_tensors:
        assert count_plans(lambda x=x: [jitgemm.quantize(x), jitgemm.quantize(hot_tensor)]) == 1


def test_call_bound_from_geometry_rejects_other_geometry_of_its_key(launches):
    buffer = torch.empty(64, 512)
    jitgemm.quantize(buffer[:3, :128])
    for _ in range(3):  # an entry is guarded by its geometry, and from its second use by an exact tensor guard
        for x in (buffer[:4, :128], buffer.view(128, 256)[:4, :128], buffer[:2, :256]):
            actual = observe_call(jitgemm.quantize, {"x": x}, launches)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(plan_cache, "_cache", plan_cache._PlanCache())
                assert actual == observe_call(jitgemm.quantize, {"x": x}, launches)


def test_run_cached_plan_shares_plans_among_threads(launches):
    x = torch.empty(4, 128)
    jitgemm.quantize(x)
    with ThreadPoolExecutor(4) as executor:
        assert count_plans(lambda: list(executor.map(jitgemm.quantize, [x, x[:3], x[:2], x]))) == 0


@pytest.mark.parametrize(
    ("overrides", "expected_plan_count"),
    [
        ({"on_miss": "error", "compile_timeout": 5}, 0),
        ({"emulate": "gfx950"}, 0),
        ({"emulate": "gfx942"}, 2),
        ({"on_miss": "background"}, 2),
        ({"ban": "ck_row_16x32x512"}, 2),
    ],
    ids=str,
)
def test_configure_keeps_plans_unless_they_depend_on_setting(launches, overrides, expected_plan_count):
    x = torch.empty(4, 128)

    def call_in_and_after_block():
        with jitgemm.configure(**overrides):
            jitgemm.quantize(x)
        jitgemm.quantize(x)

    jitgemm.quantize(x)
    assert count_plans(call_in_and_after_block) == expected_plan_count


def test_configure_drops_plans_after_another_process_stores_ban(launches, monkeypatch, tmp_path):
    x = torch.empty(4, 128)
    with jitgemm.configure(cache_dir=tmp_path):
        jitgemm.quantize(x)
        with monkeypatch.context() as patch:
            patch.setattr(tuning_records.settings, "invalidate_caches", lambda: None)
            tuning_records.ban_instance("ck_row_16x32x512")
        with jitgemm.configure(compile_timeout=5):
            assert count_plans(lambda: jitgemm.quantize(x)) == 1


def test_configure_drops_plan_selected_from_outdated_records(launches, monkeypatch, tmp_path):
    x = torch.empty(4, 128, dtype=jitgemm.fp8_dtype("cpu"))

    def get_launched_kernel_name():
        jitgemm.gemm(x, x)
        return launches[-1][0][0].kernel.name

    kernel_name = get_launched_kernel_name()
    with jitgemm.configure(cache_dir=tmp_path):
        load_planner_overrides()  # as `explain` does, before any plan is cached
        with monkeypatch.context() as patch:
            patch.setattr(tuning_records.settings, "invalidate_caches", lambda: None)
            tuning_records.ban_instance(kernel_name)
        assert get_launched_kernel_name() == kernel_name
        with jitgemm.configure(compile_timeout=5):
            assert get_launched_kernel_name() != kernel_name


def test_run_cached_plan_memory_is_bounded(launches, monkeypatch):
    monkeypatch.setattr(loader, "bind_launches", lambda *_: lambda *_: None)
    monkeypatch.setattr(plan_cache, "_MAX_CALLS", 64)
    plan_cache.clear_plan_cache()
    x = torch.empty(1, 16).expand(4000, 16)

    def measure_memory_after(m_values):
        with ThreadPoolExecutor(8) as executor:
            list(executor.map(lambda m: jitgemm.quantize(x[:m]) and None, m_values))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        initial_bytes = measure_memory_after(range(1, 500))
        assert measure_memory_after(range(500, 4000)) - initial_bytes < 100_000
    finally:
        tracemalloc.stop()
    assert len(plan_cache._cache.calls) == 64


def test_run_cached_plan_evicts_only_calls_of_the_family_with_new_shapes(launches, monkeypatch):
    monkeypatch.setattr(loader, "bind_launches", lambda *_: lambda *_: None)
    monkeypatch.setattr(plan_cache, "_MAX_KEYS_PER_FAMILY", 8)
    plan_cache.clear_plan_cache()
    jitgemm.quantize(torch.empty(1, 32))  # has the key of the other family's M = 2
    (expected_entries,) = plan_cache._cache.calls.values()
    for m in range(1, 100):
        jitgemm.quantize(torch.empty(m, 16))
    oldest_entries, *other_entries = plan_cache._cache.calls.values()
    assert (oldest_entries, len(other_entries)) == (expected_entries, 8)
    assert plan_cache._cache.calls._free_entry_count == plan_cache._MAX_CALLS - 9


@pytest.mark.parametrize("kinds", [("row", "row"), ("group", "block")], ids=str)
def test_gemm_is_correct_at_new_m_in_concurrent_threads(kernel_device, kinds):
    is_gpu = kernel_device.type == "cuda"
    x, w = make_operands(kernel_device, 300 if is_gpu else 8, 1024 if is_gpu else 16, 256, *kinds)
    weights, expected = [w.q, w.q.clone()], x.dequantized @ w.dequantized.T
    m_values = random.Random(0).choices(range(1, len(x.q) + 1), k=2000 if is_gpu else 8)

    def run_gemm(index):
        rows = slice(index % 2, m_values[index])
        return rows, jitgemm.gemm(x.q[rows], weights[index % 3 % 2], x.scale[rows], w.scale)

    with ThreadPoolExecutor(8) as executor:
        for rows, result in executor.map(run_gemm, range(len(m_values))):
            assert_close(result, expected[rows])


def make_mutation(generator, arguments, name):
    """Return a replacement for argument `name` that a cached plan may not support."""
    value, other_argument = arguments[name], generator.choice([*arguments.values()])
    if not isinstance(value, torch.Tensor):
        return generator.choice([None, 2, 0.5, True, torch.ones(()), torch.ones(1, 1), other_argument])

    def make_truncated_tensor():
        tensor = torch.empty_like(value)
        tensor.untyped_storage().resize_(max(0, tensor.nbytes - 1))
        return tensor

    def make_overlapping_tensor():
        source = other_argument if isinstance(other_argument, torch.Tensor) else value
        if source.untyped_storage().nbytes() < value.nbytes:
            source = value
        return value.new_empty(0).set_(source.untyped_storage(), 0, value.shape)

    factories = [
        lambda: generator.choice([None, 2, 0.5, other_argument]),
        lambda: torch.empty(value.shape, dtype=generator.choice([torch.float16, torch.float32, torch.int64])),
        lambda: value.new_empty(value.numel() + 1)[1:].view(value.shape),
        lambda: value.new_empty(()).expand(value.shape),
        lambda: value.new_empty(value.shape[1:]).expand(value.shape),
        lambda: value.new_empty([1] * value.dim()),
        lambda: value.new_empty(*value.shape, 2)[..., 0],
        lambda: value.new_empty(generator.choice([value.shape[:-1], value.shape[1:], (1, *value.shape)])),
        make_truncated_tensor,
        make_overlapping_tensor,
    ]
    return generator.choice(factories)()


def make_mutated_calls(operation, seed, call_count):
    """Yield calls with one signature and varying M. In most of them, one argument is replaced."""
    generator, fp8 = random.Random(f"{operation} {seed}"), jitgemm.fp8_dtype("cpu")
    n, k = generator.choice([(1, 16), (16, 16), (2, 256), (128, 128), (256, 256), (136, 4096)])
    group_shape = (GROUPS,) if operation in ("batched_gemm", "grouped_gemm") else ()
    is_block, has_out, has_bias, has_row_counts, has_fixed_scale = (generator.random() < 0.5 for _ in range(5))
    m_values = generator.choice([range(10), [7, 8, 9, 15, 16, 17], [113, 127, 128, 129, 130, 255, 256]])
    width, per = ceil_div(k, 128) if is_block else 1, generator.choice(["tensor", "row", "group", "block"])
    for _ in range(call_count):
        leading_shape = (*group_shape[: operation == "batched_gemm"], generator.choice(m_values))
        arguments = {"x": torch.empty(*leading_shape, k, dtype=fp8 if operation.endswith("gemm") else torch.bfloat16)}
        if operation == "quantize":
            arguments |= {"per": per, "scale": torch.empty(1) if has_fixed_scale else None, "scale_ub": None}
        else:
            arguments |= {
                "w": torch.empty(*group_shape, n, k, dtype=fp8),
                "w_scale": torch.empty(*group_shape, ceil_div(n, 128) if is_block else n, width),
                "x_scale": torch.empty(*leading_shape, width),
                "bias": torch.empty(*group_shape, n) if has_bias else None,
                "out": torch.empty(*leading_shape, n, dtype=torch.bfloat16) if has_out else None,
            }
        counts = torch.zeros(GROUPS, dtype=torch.int32)
        arguments |= {
            "linear": {"x_scale": torch.empty(1) if has_fixed_scale else None, "scale_ub": None},
            "batched_gemm": {"row_counts": counts if has_row_counts else None},
            "grouped_gemm": {"group_sizes": counts},
        }.get(operation, {})
        if generator.random() < 0.6:
            name = generator.choice([name for name in arguments if name != "per"])
            arguments[name] = make_mutation(generator, arguments, name)
        yield arguments


@pytest.mark.parametrize("launches", ["gfx942", "sm90"], indirect=True)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_run_cached_plan_matches_cold_plan_for_mutated_arguments(launches, monkeypatch, operation):
    function = getattr(jitgemm, operation)
    for arguments in (arguments for seed in range(6) for arguments in make_mutated_calls(operation, seed, 40)):
        actual = observe_call(function, arguments, launches)
        with monkeypatch.context() as patch:
            patch.setattr(plan_cache, "_cache", plan_cache._PlanCache())
            assert actual == observe_call(function, arguments, launches)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_run_cached_plan_keeps_no_tensor_alive(launches, operation):
    references = []
    for arguments in (arguments for seed in range(3) for arguments in make_mutated_calls(operation, seed, 30)):
        observe_call(getattr(jitgemm, operation), arguments, launches)
        references += [weakref.ref(value) for value in arguments.values() if isinstance(value, torch.Tensor)]
    del arguments
    gc.collect()
    assert plan_cache._cache.families
    assert all(reference() is None for reference in references)
