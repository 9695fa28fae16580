"""The operations under torch.compile, torch.export, autograd, CUDA graphs and the profiler."""

import io
import subprocess
import sys

import pytest
import torch
from gemm_helpers import Operand
from torch.fx.experimental.proxy_tensor import make_fx

import jitgemm
from jitgemm.testing import assert_close

N, K = 24, 256


@pytest.fixture(autouse=True)
def reset_dynamo():
    yield
    torch.compiler.reset()


def make_activations(m, device="cpu"):
    return torch.randn(m, K, generator=torch.Generator().manual_seed(m)).to(device, torch.bfloat16)


def make_all_ops_function(device="cpu"):
    """Return a function of x [M, K] that calls each custom op, with float and tensor scales."""
    w, block_scaled_w, batched_w = (
        Operand(shape, kind, device, seed=2) for shape, kind in (((N, K), "row"), ((N, K), "block"), ((2, N, K), "row"))
    )
    bias, group_sizes = torch.linspace(-1, 1, N, device=device), torch.tensor([1, 2], device=device)

    def run_all_ops(x):
        q, scale = jitgemm.quantize(x, scale_ub=2.5)
        group_q, group_scale = jitgemm.quantize(x, "group", dtype=jitgemm.fp8_dtype(x.device))
        batched_q, batched_scale = jitgemm.quantize(torch.stack([x, -x]))
        return (
            jitgemm.gemm(q, w.q, scale, w.scale, bias=bias),
            jitgemm.gemm(q, w.q, 0.5, 2, out_dtype=torch.float32),
            jitgemm.gemm(group_q, block_scaled_w.q, group_scale, block_scaled_w.scale),
            jitgemm.linear(x, w.q, w.scale, x_scale=0.01),
            jitgemm.batched_gemm(batched_q, batched_w.q, batched_scale, batched_w.scale),
            jitgemm.grouped_gemm(q, batched_w.q, scale, batched_w.scale, group_sizes),
        )

    return run_all_ops


class RecordingFunctionMode(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.functions = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.functions.append(function)
        return function(*args, **(kwargs or {}))


def make_compile_counter(backend):
    from torch._dynamo.testing import CompileCounterWithBackend

    return CompileCounterWithBackend(backend)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def make_op_arguments(name, device):
    x, w, batched_w = (Operand(shape, "row", device, seed=1) for shape in ((5, K), (N, K), (2, N, K)))
    bias, group_sizes = torch.ones(N, device=device), torch.tensor([2, 3], device=device)
    return {
        "gemm": (x.q, w.q, x.scale, None, None, 0.5, bias, torch.bfloat16),
        "batched_gemm": (batched_w.q, batched_w.q.clone(), None, 2.0, batched_w.scale, None, None, torch.float16),
        "grouped_gemm": (x.q, batched_w.q, x.scale, None, batched_w.scale, None, group_sizes, torch.float32),
        "quantize": (make_activations(5, device), None, None, None, 2.0, "group", x.q.dtype, False),
        "linear": (make_activations(5, device), w.q, w.scale, None, bias, None, None, None, None),
    }[name]


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["gemm", "batched_gemm", "grouped_gemm", "quantize", "linear"])
def test_custom_op_passes_opcheck(name, device_type, monkeypatch):
    import jitgemm.nn  # noqa: F401  (registers the ops)

    # opcheck detects mutated inputs with torch.allclose, which is not implemented for FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options))
    results = torch.library.opcheck(getattr(torch.ops.jitgemm, name).default, make_op_arguments(name, device_type))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("device_type", "backend"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.exhaustive),
        pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_compile_uses_one_graph_for_every_m(device_type, backend):
    function, counter = make_all_ops_function(device_type), make_compile_counter(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for m in (3, 17, N, 128, 300):
        assert_equal(compiled(make_activations(m, device_type)), function(make_activations(m, device_type)))
    assert counter.frame_count == 1


def test_compile_runs_amd_kernels(jitgemm_shared_cache, jitgemm_emulator):
    w = Operand((N, K), "row", "cpu", seed=2)

    def quantize_and_multiply(x):
        q, scale = jitgemm.quantize(x)
        return q, scale, jitgemm.gemm(q, w.q, scale, w.scale)

    initial_stats = jitgemm.stats()
    compiled = torch.compile(quantize_and_multiply, backend="aot_eager", fullgraph=True, dynamic=True)
    q, scale, result = compiled(make_activations(3))
    assert q.dtype == torch.float8_e4m3fnuz and jitgemm.stats().cpu_calls == initial_stats.cpu_calls
    assert_close(result, jitgemm.dequantize(q, scale, torch.float64) @ w.dequantized.T)


def test_compile_uses_updated_float_scale():
    w = Operand((N, K), "row", "cpu", seed=2)
    compiled = torch.compile(jitgemm.linear, backend="aot_eager", fullgraph=True, dynamic=True)
    for scale in (0.01, 0.02):
        expected = jitgemm.linear(make_activations(3), w.q, 4 * scale, x_scale=scale)
        assert_equal(compiled(make_activations(3), w.q, 4 * scale, x_scale=scale), expected)


def test_compile_writes_to_out():
    w, counter = Operand((N, K), "row", "cpu", seed=2), make_compile_counter("aot_eager")
    compiled = torch.compile(
        lambda q, out: jitgemm.gemm(q, w.q, 1.0, w.scale, out=out), backend=counter, fullgraph=True, dynamic=True
    )
    for m in (3, 200):
        x, padded_output = Operand((m, K), "row", "cpu", seed=1), torch.zeros(m, 2 * N, dtype=torch.float16)
        compiled(x.q, padded_output[:, :N])
        assert_close(padded_output[:, :N], x.q.double() @ w.dequantized.T)
        assert not padded_output[:, N:].any()
    assert counter.frame_count == 1


@pytest.mark.exhaustive
def test_compile_traces_lazy_import():
    program = """
import sys, torch, jitgemm
def compute_gram_matrix(x):
    q, scale = jitgemm.quantize(x, dtype=jitgemm.fp8_dtype(x.device))
    return jitgemm.gemm(q, q, scale, scale) + jitgemm.fbgemm.f8f8bf16_rowwise(q, q, scale, scale)
assert "jitgemm.ops" not in sys.modules
print(torch.compile(compute_gram_matrix, backend="eager", fullgraph=True)(torch.ones(2, 32)).tolist())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == str([[64.0, 64.0]] * 2), result.stderr


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_export_round_trips_with_dynamic_m(strict):
    model = torch.nn.Sequential(torch.nn.Linear(K, 256), torch.nn.ReLU(), torch.nn.Linear(256, N)).bfloat16()
    jitgemm.nn.convert(model, "block")
    program = torch.export.export(
        model, (make_activations(5),), dynamic_shapes=({0: torch.export.Dim("m")},), strict=strict
    )
    assert [node.target for node in program.graph.nodes].count(torch.ops.jitgemm.linear.default) == 2
    torch.export.save(program, buffer := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    for m in (1, 300):
        assert_equal(loaded(make_activations(m)), model(make_activations(m)))


def test_custom_ops_infer_shape_and_dtype_for_meta_and_fake_tensors():
    from torch._subclasses import FakeTensorMode

    function, x = make_all_ops_function(), make_activations(3)
    expected = [(result.shape, result.dtype) for result in function(x)]
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert [(result.shape, result.dtype) for result in function(mode.from_tensor(x))] == expected

    q, scale = jitgemm.quantize(torch.empty(2, 300, K, device="meta"), "block")
    assert (q.is_meta, scale.shape) == (True, (2, 3, 2))
    assert jitgemm.gemm(q, q[0]).shape == (2, 300, 300)
    with pytest.raises(ValueError, match="end in K"):
        jitgemm.gemm(q, q[0, :, :16])


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_traces_call_with_cached_plan(kernel_device, pre_dispatch):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = make_activations(3, kernel_device)
    jitgemm.quantize(x)
    for _ in range(2):  # tracing runs the op; its cached plan must not bypass the dispatcher in the next trace
        graph = make_fx(lambda x: jitgemm.quantize(x), pre_dispatch=pre_dispatch)(x).graph
        assert torch.ops.jitgemm.quantize.default in [node.target for node in graph.nodes]


@pytest.mark.parametrize("name", ["gemm", "batched_gemm", "grouped_gemm", "quantize", "linear"])
def test_custom_op_bypasses_dispatcher_unless_instrumented(name, monkeypatch):
    from jitgemm.ops import custom_ops

    op, inputs = getattr(torch.ops.jitgemm, name).default, make_op_arguments(name, "cpu")
    kernel_calls, run_cached_plan = [], custom_ops.run_cached_plan
    monkeypatch.setattr(custom_ops, "run_cached_plan", lambda *call: kernel_calls.append(1) or run_cached_plan(*call))
    keyword_inputs = dict(zip((argument.name for argument in op._schema.arguments), inputs, strict=False))
    results = op(*inputs), op(**keyword_inputs)
    assert not kernel_calls
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        expected = op(*inputs)
    assert len(kernel_calls) == 1
    with RecordingFunctionMode() as mode:
        op(*inputs)
    assert mode.functions == [op]
    for result in results:
        assert_equal(result, expected)


def test_custom_op_checks_and_records_gradient_with_cached_plan(kernel_device):
    from jitgemm.ops import custom_ops  # noqa: F401  (registers the ops)

    x, *inputs = make_op_arguments("linear", kernel_device)[:-1]
    op = torch.ops.jitgemm.linear.default
    op(x, *inputs, 2.0)
    with pytest.raises(ValueError, match="scale_ub must be positive"):
        op(x, *inputs, -2.0)
    with torch.no_grad():
        op(x.requires_grad_(), *inputs, 2.0)
    assert op(x, *inputs, 2.0).grad_fn is not None


def test_profiler_records_each_custom_op():
    function = make_all_ops_function()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(make_activations(3))
    names = {f"jitgemm::{name}" for name in ("gemm", "batched_gemm", "grouped_gemm", "quantize", "linear")}
    assert names <= {event.name for event in profile.events()}


@pytest.mark.parametrize("use_compile", [False, True])
def test_custom_ops_allow_forward_and_reject_backward(use_compile):
    function = make_all_ops_function()
    forward = torch.compile(function, backend="aot_eager", fullgraph=True) if use_compile else function
    for index, expected in enumerate(function(make_activations(3))):
        result = forward(make_activations(3).requires_grad_())[index]
        assert_equal(result.detach(), expected)
        if index != 3:  # `linear` has a gradient
            with pytest.raises(jitgemm.JitGemmError, match="inference"):
                result.sum().backward()


def test_linear_rejects_forward_mode_autograd():
    w = Operand((N, K), "row", "cpu", seed=2)
    with pytest.raises(jitgemm.JitGemmError, match="inference"):
        torch.func.jvp(lambda x: jitgemm.linear(x, w.q, w.scale), (make_activations(3),), (make_activations(3),))


def test_custom_op_rejects_forward_mode_autograd():
    x, w = make_activations(3), Operand((N, K), "row", "cpu", seed=2)
    graph = make_fx(lambda x: jitgemm.linear(x, w.q, w.scale))(x)
    with pytest.raises(jitgemm.JitGemmError, match="inference"):
        torch.func.jvp(graph, (x,), (x,))


def test_custom_op_names_itself_for_a_missing_argument():
    jitgemm.nn.Linear(K, N)  # registers the ops
    with pytest.raises(TypeError, match=r"jitgemm::linear\(\) missing"):
        torch.ops.jitgemm.linear.default(make_activations(3))


def test_linear_records_backward_with_cached_plan(kernel_device):
    x, w = make_activations(3, kernel_device), Operand((N, K), "row", kernel_device, seed=2)
    jitgemm.linear(x, w.q, w.scale)
    x.requires_grad_()
    with torch.no_grad():
        jitgemm.linear(x, w.q, w.scale)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(jitgemm.linear(x, w.q, w.scale).sum(), x)
        assert_close(gradient, w.dequantized.sum(0).expand_as(x), tolerance=0.01)


@pytest.mark.gpu
def test_cuda_graph_replays_ops_with_new_inputs():
    function, x = make_all_ops_function("cuda"), make_activations(3, "cuda")
    function(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = function(x)
    x.copy_(make_activations(6, "cuda")[3:])
    graph.replay()
    assert_equal(results, function(x))


@pytest.mark.gpu
def test_compile_reduce_overhead_matches_eager():
    model = jitgemm.nn.convert(torch.nn.Sequential(torch.nn.Linear(K, N)).to("cuda", torch.bfloat16))
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    with torch.no_grad():
        for x in make_activations(16, "cuda").split(4):
            assert_equal(compiled(x).clone(), model(x))


@pytest.mark.parametrize("name", ["w", "w_scale", "bias", "x_scale", "out"])
def test_linear_rejects_mixed_meta_and_cpu_tensors(name):
    w = Operand((N, K), "row", "cpu", seed=2)
    arguments = {
        "w": w.q,
        "w_scale": w.scale,
        "bias": torch.ones(N),
        "x_scale": torch.ones(()),
        "out": torch.ones(3, N),
    }
    with pytest.raises(ValueError, match=f"{name} is on meta"):
        jitgemm.linear(make_activations(3).float(), **arguments | {name: arguments[name].to("meta")})


def test_linear_module_rejects_meta_weight():
    with pytest.raises(ValueError, match="w is on meta"):
        jitgemm.nn.Linear(K, N, device="meta")(make_activations(3))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_linear_supports_negative_views_functionalize_and_vmap(device):
    x, w = make_activations(3, device).float(), Operand((N, K), "row", device, seed=2)

    def run_linear(x):
        return jitgemm.linear(x, w.q, w.scale)

    expected, complex_x = run_linear(x), torch.complex(x, x)
    assert_equal(run_linear(complex_x.imag), expected)
    assert_equal(run_linear(complex_x.conj().imag), -expected)  # the same storage, with the negative bit set
    assert_equal(torch.func.functionalize(run_linear)(x), expected)
    assert_equal(torch.vmap(run_linear)(torch.stack([x, -x])), torch.stack([expected, -expected]))
