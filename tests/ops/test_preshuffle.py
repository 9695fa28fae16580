"""Every operation with the result of `preshuffle_weight`."""

import gc
import io
from concurrent.futures import Future

import pytest
import torch
from gemm_helpers import Operand, compute_grouped_reference, make_guarded_output, make_operands
from hypothesis import given, settings
from hypothesis import strategies as st
from moe_helpers import assert_rows_match, check_layer, compute_expected, make_layer, run_layer
from torch.multiprocessing.reductions import StorageWeakRef

import jitgemm
from jitgemm import backends
from jitgemm.errors import CacheMissError
from jitgemm.jit import binaries
from jitgemm.nn.functional import ScalingType, scaled_grouped_mm, scaled_mm
from jitgemm.ops import preshuffle
from jitgemm.problem.gemm import ScaleFormat
from jitgemm.runtime import loader, self_test
from jitgemm.tensors.devices import get_device_context
from jitgemm.tensors.preshuffle import PreshuffledWeight
from jitgemm.testing import assert_close

CPU = torch.device("cpu")
ROW, BLOCK = ("row", "row"), ("group", "block")
parametrize_scales = pytest.mark.parametrize("kinds", [ROW, BLOCK], ids=["row", "block"])
pytestmark = pytest.mark.usefixtures("jitgemm_shared_cache")


@pytest.fixture
def gemm_kernels(monkeypatch):
    """The names of the AMD GEMM kernels that the test has bound."""
    names, bind = set(), loader.bind_launches

    def record_and_bind(device_context, launches, *arguments):
        names.update(launch.kernel.name for launch in launches if launch.kernel.name.startswith(("ck_", "starter")))
        return bind(device_context, launches, *arguments)

    monkeypatch.setattr(loader, "bind_launches", record_and_bind)
    jitgemm.settings.invalidate_caches()
    preshuffle._warn_unshuffle.cache_clear()
    return names


@pytest.fixture
def preshuffled_kernels_only(jitgemm_emulator, gemm_kernels):
    yield
    assert gemm_kernels and all("preshuffled" in name for name in gemm_kernels)


def preshuffle_layer(layer, names=("w_gate_up", "w_down")):
    return layer._replace(**{name: jitgemm.preshuffle_weight(getattr(layer, name)) for name in names})


def make_linear_operands():
    """Return x, the preshuffled weight, its block scales, and the result of `linear` in float64."""
    w, x = Operand((40, 272), "block", CPU, seed=2), torch.randn(5, 272, generator=torch.Generator().manual_seed(1))
    expected = jitgemm.dequantize(*jitgemm.quantize(x, "group"), torch.float64) @ w.dequantized.T
    return x, jitgemm.preshuffle_weight(w.q), w.scale, expected


def test_preshuffle_weight_copies_only_on_amd(device):
    w = Operand((21, 40), "row", device, seed=2).q
    device_context, weight = get_device_context(device), jitgemm.preshuffle_weight(w)
    assert (weight is w) == (device_context is None or device_context.gpu_spec.target == "sm90")
    assert jitgemm.preshuffle_weight(weight) is weight
    assert torch.equal(weight.float(), w.float())


def test_preshuffle_weight_rejects_invalid_weight(jitgemm_emulator):
    with pytest.raises(TypeError, match=r"jitgemm\.quantize"):
        jitgemm.preshuffle_weight(torch.ones(16, 16))
    with pytest.raises(ValueError, match=r"\[N, K\] or \[G, N, K\]"):
        jitgemm.preshuffle_weight(torch.ones(16).to(jitgemm.fp8_dtype()))


@parametrize_scales
@settings(max_examples=12)
@given(m=st.integers(0, 16), n=st.integers(0, 150), k=st.integers(0, 1100))
def test_gemm_matches_float64_for_any_shape(device, kinds, m, n, k):
    x, w = make_operands(device, m, n, k, *kinds)
    (out, assert_guards_intact), bias = make_guarded_output((m, n), device), torch.linspace(-9, 9, n, device=device)
    jitgemm.gemm(x.q, jitgemm.preshuffle_weight(w.q), x.scale, w.scale, bias=bias, out=out)
    assert_close(out, x.dequantized @ w.dequantized.T + bias)
    assert_guards_intact()


@pytest.mark.parametrize("shape", [(1, 1), (1, 16), (16, 1)], ids=str)
def test_gemm_accepts_axes_of_size_one(preshuffled_kernels_only, shape):
    x, w = make_operands(CPU, 2, *shape)
    assert_close(jitgemm.gemm(x.q, jitgemm.preshuffle_weight(w.q), x.scale, w.scale), x.dequantized @ w.dequantized.T)


def test_gemm_shares_plans_by_layout(jitgemm_emulator):
    x, w = make_operands(CPU, 8, 21, 272)
    weights = w.q, jitgemm.preshuffle_weight(w.q), jitgemm.preshuffle_weight(w.q)
    jitgemm.settings.invalidate_caches()
    plan_count = jitgemm.stats().plans
    for m in (3, 3, 5, 8):
        for weight in weights:
            assert_close(jitgemm.gemm(x.q[:m], weight, x.scale[:m], w.scale), x.dequantized[:m] @ w.dequantized.T)
    assert jitgemm.stats().plans == plan_count + 2


@parametrize_scales
def test_stacked_gemms_match_float64(preshuffled_kernels_only, kinds):
    x, w = Operand((3, 4, 272), kinds[0], CPU, seed=1), Operand((3, 21, 272), kinds[1], CPU, seed=2)
    weight, counts = jitgemm.preshuffle_weight(w.q), torch.tensor([4, 0, 2])
    expected = x.dequantized @ w.dequantized.mT
    assert_close(jitgemm.batched_gemm(x.q, weight, x.scale, w.scale), expected)
    assert_close(jitgemm.batched_gemm(x.q[1:], weight[1:], x.scale[1:], w.scale[1:]), expected[1:])
    assert_close(jitgemm.gemm(x.q[2], weight[2], x.scale[2], w.scale[2]), expected[2])
    masked = jitgemm.batched_gemm(x.q, weight, x.scale, w.scale, row_counts=counts)
    assert_close(masked, expected * (torch.arange(4) < counts[:, None])[..., None])
    rows = Operand((7, 272), kinds[0], CPU, seed=3)
    grouped = jitgemm.grouped_gemm(rows.q, weight, rows.scale, w.scale, counts)
    assert_close(grouped, compute_grouped_reference(rows, w, counts.tolist()))


def test_drop_ins_read_transposed_view(preshuffled_kernels_only):
    x, w = Operand((2, 3, 48), "row", CPU, seed=1), Operand((2, 21, 48), "row", CPU, seed=2)
    weight, expected, recipe = jitgemm.preshuffle_weight(w.q), x.dequantized @ w.dequantized.mT, ScalingType.RowWise
    for _ in range(2):
        results = (
            jitgemm.scaled_mm(x.q[1], weight[1].t(), x.scale[1], w.scale[1].t(), out_dtype=torch.bfloat16),
            scaled_mm(x.q[1], weight[1].t(), x.scale[1], recipe, w.scale[1].t(), recipe),
            scaled_grouped_mm(x.q, weight.mT, x.scale, recipe, w.scale.mT, recipe)[1],
            jitgemm.fbgemm.f8f8bf16_rowwise(x.q[1], weight[1], x.scale[1], w.scale[1]),
            jitgemm.fbgemm.f8f8bf16_rowwise_batched(x.q, weight, x.scale, w.scale)[1],
        )
        for result in results:
            assert_close(result, expected[1])


@pytest.mark.parametrize(
    "view",
    [lambda w: w[16:], lambda w: w[3:19], lambda w: w.t(), lambda w: w[:, :16], lambda w: w.view(64, 16)],
    ids=["aligned rows", "rows", "transpose", "columns", "reshape"],
)
def test_gemm_unshuffles_view_that_splits_matrix(jitgemm_emulator, gemm_kernels, caplog, view):
    plain = Operand((32, 32), "row", CPU, seed=2).q
    x = Operand((3, view(plain).shape[1]), "row", CPU, seed=1).q
    expected = x.double() @ view(plain).double().T
    for weight in (jitgemm.preshuffle_weight(view(plain)), view(jitgemm.preshuffle_weight(plain))) * 2:
        assert_close(jitgemm.gemm(x, weight), expected)
    assert caplog.text.count("copied to the plain layout at every call") == 1


def test_gemm_reads_preshuffled_x_as_plain_values(jitgemm_emulator):
    x, w = make_operands(CPU, 3, 21, 48)
    result = jitgemm.gemm(jitgemm.preshuffle_weight(x.q), jitgemm.preshuffle_weight(w.q), x.scale, w.scale)
    assert_close(result, x.dequantized @ w.dequantized.T)


def test_operations_accept_weight_from_another_device(device):
    """`.to` keeps the layout, so a weight can be preshuffled on a device that has no kernel for it."""
    (x, w), layer = make_operands(device, 3, 21, 272), make_layer(device)
    weight = PreshuffledWeight.from_plain(w.q.cpu()).to(device)
    assert_close(jitgemm.gemm(x.q, weight, x.scale, w.scale), x.dequantized @ w.dequantized.T)
    weights = {name: PreshuffledWeight.from_plain(getattr(layer, name)) for name in ("w_gate_up", "w_down")}
    check_layer(layer._replace(**weights), expected=compute_expected(layer))


@pytest.mark.parametrize("scales", ["row", "block"])
def test_fused_moe_matches_float64(preshuffled_kernels_only, scales):
    layer = make_layer(CPU, tokens=9, hidden=264, inner=100, scales=scales, has_biases=True)
    for tokens in (9, 10):  # the second call reuses the plan
        x, topk_weights, topk_ids = (torch.cat([rows, rows])[:tokens] for rows in (layer.x, *layer[5:7]))
        arguments = layer._replace(x=x, topk_weights=topk_weights, topk_ids=topk_ids)
        check_layer(preshuffle_layer(arguments), expected=compute_expected(arguments))


@pytest.mark.parametrize("name", ["w_gate_up", "w_down"])
def test_fused_moe_accepts_one_preshuffled_weight(jitgemm_emulator, gemm_kernels, name):
    layer = make_layer(CPU)
    check_layer(preshuffle_layer(layer, [name]), expected=compute_expected(layer))
    assert sorted("preshuffled" in kernel for kernel in gemm_kernels) == [False, True]


def test_dequantize_and_convert_fp8_accept_preshuffled_weight(jitgemm_emulator):
    w = Operand((2, 21, 272), "block", CPU, seed=2)
    weight = jitgemm.preshuffle_weight(w.q)
    assert torch.equal(jitgemm.dequantize(weight, w.scale), jitgemm.dequantize(w.q, w.scale))
    for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        expected, expected_scale = jitgemm.convert_fp8(weight.unshuffle(), w.scale, dtype)
        weight, scale = jitgemm.convert_fp8(weight, w.scale, dtype)
        assert weight.has_whole_matrices() and weight.dtype == dtype
        assert torch.equal(weight.float(), expected.float()) and torch.equal(scale, expected_scale)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_linear_has_input_gradient(preshuffled_kernels_only, backend):
    x, weight, scale, expected = make_linear_operands()
    linear = torch.compile(jitgemm.linear, backend=backend, fullgraph=True) if backend else jitgemm.linear
    result, upstream = linear(x.requires_grad_(), weight, scale), torch.randn(5, 40)
    result.backward(upstream)
    assert_close(result, expected)
    assert_close(x.grad, upstream.double() @ jitgemm.dequantize(weight.unshuffle(), scale).double())


def test_linear_backward_rejects_trainable_or_modified_weight(jitgemm_emulator):
    x, weight, scale, _ = make_linear_operands()
    with pytest.raises(jitgemm.JitGemmError, match="Freeze those tensors"):
        jitgemm.linear(x, torch.nn.Parameter(weight), scale).sum().backward()
    result = jitgemm.linear(x.requires_grad_(), weight, scale)
    weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


class LinearModule(torch.nn.Module):
    def __init__(self, weight, scale):
        super().__init__()
        self.weight, self.scale = (torch.nn.Parameter(tensor, requires_grad=False) for tensor in (weight, scale))

    def forward(self, x):
        return jitgemm.linear(x, self.weight, self.scale)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_linear_compiles_for_each_layout(jitgemm_emulator, gemm_kernels, backend):
    x, weight, scale, expected = make_linear_operands()
    torch.compiler.reset()
    compiled = torch.compile(jitgemm.linear, backend=backend, fullgraph=True, dynamic=True)
    for w, kernel_count in ((weight, 1), (weight.unshuffle(), 2), (weight.clone(), 2)):
        for m in (5, 3):
            assert_close(compiled(x[:m], w, scale), expected[:m])
        assert len(gemm_kernels) == kernel_count


def test_compile_cache_distinguishes_square_weight_from_its_transpose(jitgemm_emulator, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, w = make_operands(CPU, 3, 32, 32)
    weight = jitgemm.preshuffle_weight(w.q)
    for view, plain in ((weight, w.q), (weight.t(), w.q.t())):
        torch.compiler.reset()
        assert_close(torch.compile(jitgemm.gemm, fullgraph=True)(x.q, view, 1.0, 1.0), x.q.double() @ plain.double().T)


def test_custom_op_does_not_keep_weight_alive(jitgemm_emulator):
    x, weight, scale, expected = make_linear_operands()
    assert_close(torch.compile(jitgemm.linear, backend="aot_eager")(x, weight, scale), expected)
    jitgemm.linear(x, weight, scale)
    storage = StorageWeakRef(weight.blocks.untyped_storage())
    del weight
    gc.collect()
    assert storage.expired()


def test_fused_moe_and_scaled_mm_compile_to_one_graph(preshuffled_kernels_only):
    layer, (x, w) = make_layer(CPU), make_operands(CPU, 3, 21, 48)

    def run_operations(layer, weight):
        return run_layer(layer), jitgemm.scaled_mm(x.q, weight.t(), x.scale, w.scale.t(), out_dtype=torch.bfloat16)

    compiled = torch.compile(run_operations, backend="aot_eager", fullgraph=True)
    moe_result, gemm_result = compiled(preshuffle_layer(layer), jitgemm.preshuffle_weight(w.q))
    assert_rows_match(moe_result, compute_expected(layer))
    assert_close(gemm_result, x.dequantized @ w.dequantized.T)


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_linear_exports_and_reloads(jitgemm_emulator, gemm_kernels, is_decomposed):
    (x, weight, scale, expected), file = make_linear_operands(), io.BytesIO()
    program = torch.export.export(LinearModule(weight, scale), (x,), dynamic_shapes=({0: torch.export.Dim("m")},))
    program = program.run_decompositions() if is_decomposed else program
    assert_close(program.module()(x[:3]), expected[:3])
    assert all("preshuffled" in name for name in gemm_kernels)
    torch.export.save(program, file)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x[:3]), expected[:3])


@pytest.mark.gpu
def test_linear_replays_in_graph():
    w, x = Operand((40, 272), "block", torch.device("cuda"), seed=2), torch.zeros(5, 272, device="cuda").bfloat16()
    weight, graph = jitgemm.preshuffle_weight(w.q), torch.cuda.CUDAGraph()
    jitgemm.prepare(weight, w.scale)
    with torch.cuda.graph(graph):
        result = jitgemm.linear(x, weight, w.scale)
    x.normal_()
    graph.replay()
    assert torch.equal(result, jitgemm.linear(x, weight, w.scale)) and result.any()


@parametrize_scales
def test_gemm_runs_fallback_kernel_during_compile(jitgemm_emulator, gemm_kernels, tmp_path, monkeypatch, kinds):
    monkeypatch.setattr(binaries, "get_cached_binary", lambda kernel: None)
    monkeypatch.setattr(binaries, "compile_in_background", lambda kernel: Future())
    x, w = make_operands(CPU, 5, 85, 272, *kinds)
    with jitgemm.configure(on_miss="background", cache_dir=[*jitgemm.settings.get_settings().cache_dir, tmp_path]):
        result = jitgemm.gemm(x.q, jitgemm.preshuffle_weight(w.q), x.scale, w.scale)
    assert_close(result, x.dequantized @ w.dequantized.T)
    assert gemm_kernels == {"starter_preshuffled_64x64x128"}


def test_operations_run_plain_kernels_if_all_preshuffled_ones_are_banned(jitgemm_emulator, gemm_kernels, caplog):
    (x, weight, scale, expected), layer = make_linear_operands(), make_layer(CPU)
    banned = {instance.name for instance in backends.list_instances(jitgemm_emulator, ScaleFormat.BLOCK, "preshuffled")}
    banned |= {instance.kernel.name for instance in backends.list_moe_instances(jitgemm_emulator, "preshuffled")}
    with jitgemm.configure(ban=sorted(banned)):
        assert_close(jitgemm.linear(x, weight, scale), expected)
        check_layer(preshuffle_layer(layer), expected=compute_expected(layer))
        shapes = {"scales": "block", "weight_layout": "preshuffled"}
        assert "banned" in jitgemm.explain(5, 40, 272, **shapes).copies["w"]
        warmed_kernels = jitgemm.warm(all_kernels=True, dry_run=True, **shapes).kernels
    assert gemm_kernels and gemm_kernels <= {kernel.name for kernel in warmed_kernels} - banned
    assert "every kernel for the preshuffled layout is banned" in caplog.text


def test_prepare_loads_and_self_tests_preshuffled_kernels(preshuffled_kernels_only, monkeypatch):
    monkeypatch.setattr(self_test, "requires_self_test", lambda device_context: True)
    monkeypatch.setattr(self_test, "_verified_binaries", set())
    (x, weight, scale, expected), layer = make_linear_operands(), preshuffle_layer(make_layer(CPU))
    names = jitgemm.prepare(weight, scale) + jitgemm.prepare(layer.w_gate_up, layer.gate_up_scale, mode="moe")
    load_count = jitgemm.stats().loads
    assert_close(jitgemm.linear(x, weight, scale), expected)
    check_layer(layer)
    assert jitgemm.stats().loads == load_count
    assert jitgemm.explain(4096, 40, 272, scales="block", weight_layout="preshuffled").kernel in names


def test_gemm_cache_miss_error_names_layout(jitgemm_emulator, jitgemm_cache):
    x, w = make_operands(CPU, 5, 24, 272)
    with jitgemm.configure(on_miss="error"), pytest.raises(CacheMissError, match="--weight-layout preshuffled"):
        jitgemm.gemm(x.q, jitgemm.preshuffle_weight(w.q), x.scale, w.scale)
