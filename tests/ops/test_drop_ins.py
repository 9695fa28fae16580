"""`jitgemm.fbgemm` and `jitgemm.scaled_mm`, compared with float64 and, on a GPU, with FBGEMM and torch."""

import inspect

import pytest
import torch
from gemm_helpers import Operand, to_column_major

import jitgemm
from jitgemm import fbgemm
from jitgemm.testing import assert_close

# M, N and K have different block counts, so a transposed scale fails the tests.
SMALL_SHAPE, LARGE_SHAPE = (6, 136, 384), (256, 384, 512)


def make_fbgemm_case(name, device, m, n, k):
    """Return the arguments of op `name` in FBGEMM's layouts, and the expected float64 result."""
    scale_kinds_by_variant = {
        "blockwise": ("block", "block"),
        "groupwise": ("group", "block"),
        "rowwise": ("row", "row"),
    }
    x_kind, w_kind = scale_kinds_by_variant.get([*name.split("_"), ""][1], ("float", "tensor"))
    batch_shape = (3,) if "batched" in name else ()
    x = Operand((*batch_shape, m, k), x_kind, device, seed=1)
    w = Operand((3, n, k) if batch_shape or "grouped" in name else (n, k), w_kind, device, seed=2)
    x_scale, w_scale = (x.scale[..., 0], w.scale[..., 0]) if x_kind == "row" else (x.scale, w.scale)
    expected = x.dequantized @ w.dequantized.mT

    if x_kind == "float":
        scale = x_scale * w_scale.reshape(())
        return (x.q, w.q, scale.item() if "tensorwise" in name else scale), expected
    if "grouped" in name:
        group_sizes = [m // 4, 0, m - m // 4]
        if x_kind == "group":
            x_scale = torch.cat([group_scale.T.flatten() for group_scale in x_scale.split(group_sizes)]).view(m, -1)
            w_scale = w_scale.mT.contiguous()
        expected = torch.cat([expected[group].split(group_sizes)[group] for group in range(3)])
        return (x.q, w.q, x_scale, w_scale, torch.tensor(group_sizes, device=device)), expected
    if x_kind == "group":
        return (x.q, w.q, x_scale.T.contiguous(), w_scale.T.contiguous()), expected
    if x_kind == "block":
        return (x.q, w.q, x_scale, w_scale), expected
    bias = 20 * torch.linspace(-1, 1, w_scale.numel(), device=device).view(w_scale.shape)
    output = [torch.zeros(m, n, dtype=torch.bfloat16, device=device)] if name.endswith("_out") else []
    return (x.q, w.q, x_scale, w_scale, *output, bias), expected + bias.unsqueeze(-2)


def call_gemm_op(op_namespace, name, arguments, **options):
    result = getattr(op_namespace, name)(*arguments, **options)
    return arguments[4] if result is None else result


GEMM_OP_NAMES = [
    "f8f8bf16",
    "f8f8bf16_tensorwise",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_out",
    "f8f8bf16_blockwise",
    "f8f8bf16_groupwise",
    "f8f8bf16_rowwise_batched",
    "f8f8bf16_rowwise_grouped_stacked",
    "f8f8bf16_groupwise_grouped",
]


@pytest.mark.parametrize("name", [*GEMM_OP_NAMES, "f8f8f16_rowwise"])
@pytest.mark.parametrize("shape", [SMALL_SHAPE, LARGE_SHAPE, (1, 7, 100)])
def test_fbgemm_gemm_ops_match_reference(name, shape):
    arguments, expected = make_fbgemm_case(name, "cpu", *shape)
    result = call_gemm_op(fbgemm, name, arguments)
    assert result.dtype == (torch.float16 if name.startswith("f8f8f16") else torch.bfloat16)
    assert_close(result, expected)


@pytest.mark.parametrize("name", ["f8f8bf16", "f8f8bf16_blockwise", "f8f8bf16_groupwise_grouped"])
def test_fbgemm_scale_layouts_match_reference_on_kernels(kernel_device, name):
    arguments, expected = make_fbgemm_case(name, kernel_device, *SMALL_SHAPE)
    assert_close(call_gemm_op(fbgemm, name, arguments), expected)


def test_groupwise_grouped_zeroes_rows_after_last_group():
    (x, w, x_scale, w_scale, group_sizes), expected = make_fbgemm_case(
        "f8f8bf16_groupwise_grouped", "cpu", *SMALL_SHAPE
    )
    x, x_scale = torch.cat([x, x]), torch.cat([x_scale, x_scale * torch.nan])
    result = fbgemm.f8f8bf16_groupwise_grouped(x, w, x_scale, w_scale, group_sizes)
    assert_close(result, torch.cat([expected, 0 * expected]))


@pytest.mark.parametrize("excess_rows", [1, 2**62])
def test_groupwise_grouped_indexes_scales_of_truncated_group(excess_rows):
    (*operands, group_sizes), expected = make_fbgemm_case("f8f8bf16_groupwise_grouped", "cpu", *SMALL_SHAPE)
    x, w, x_scale, w_scale = operands
    oversized_group_sizes = torch.cat([group_sizes[:-1], group_sizes[-1:] + excess_rows, torch.tensor([2**63 - 1] * 2)])
    w, w_scale = (torch.cat([tensor, tensor[:1], tensor[:1]]) for tensor in (w, w_scale))
    assert_close(fbgemm.f8f8bf16_groupwise_grouped(x, w, x_scale, w_scale, oversized_group_sizes), expected)


def test_fbgemm_rowwise_compiles_to_one_graph_and_preserves_leading_dimensions():
    w = Operand((24, 256), "row", "cpu", seed=2)

    def run_layer(x):
        q, scale = fbgemm.quantize_fp8_per_row(x)
        return fbgemm.f8f8bf16_rowwise(XQ=q, WQ=w.q, x_scale=scale, w_scale=w.scale.T, use_fast_accum=False)

    compiled = torch.compile(run_layer, backend="eager", fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (torch.randn(2, 3, 256), torch.randn(5, 70, 256)):
            assert_close(compiled(x), jitgemm.dequantize(*jitgemm.quantize(x)).double() @ w.dequantized.T)


def make_random_tensor(shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "reduced_dims", "shape"), [("tensor", (0, 1, 2), ()), ("row", (2,), (6,)), ("col", (0, 1), (3, 16))]
)
def test_fbgemm_quantizers_use_full_fp8_range(device, name, reduced_dims, shape):
    x, dtype = make_random_tensor((2, 3, 16), device), jitgemm.fp8_dtype(device)
    q, scale = getattr(fbgemm, f"quantize_fp8_per_{name}")(x, scale_ub=torch.tensor([2.0], device=device))
    fp8_max = torch.finfo(dtype).max
    expected = x.cpu().float().abs().amax(reduced_dims, keepdim=True).clamp(max=2) / fp8_max
    assert torch.equal(scale.cpu(), expected.flatten().expand(shape or 1).reshape(shape)) and scale.shape == shape
    assert q.dtype == dtype and q.is_contiguous()
    assert torch.equal(q.cpu().float(), (x.cpu().float() / expected).clamp(-fp8_max, fp8_max).to(dtype).float())


def test_fbgemm_fixed_scale_quantizer_accepts_computed_scale():
    x = make_random_tensor((3, 16), "cpu")
    scale = fbgemm.get_fp8_per_tensor_scale(x)
    assert scale.tolist() == [(x.float().abs().max() / 448).item()]
    q = fbgemm.quantize_fp8_per_tensor_fixed_scale(x, 2 * scale)
    assert torch.equal(q.float(), (x.float() / (2 * scale)).to(q.dtype).float())


def test_fbgemm_rejects_unsupported_arguments():
    x = make_random_tensor((3, 16), "cpu")
    (xq, wq, x_scale, w_scale), _ = make_fbgemm_case("f8f8bf16_groupwise", "cpu", *SMALL_SHAPE)
    for message, call in {
        "bs is not": lambda: fbgemm.quantize_fp8_per_tensor(x, torch.tensor(2)),
        "stochastic": lambda: fbgemm.quantize_fp8_per_row(x, stochastic_rounding=True),
        "e5m2": lambda: fbgemm.quantize_fp8_per_row(x, output_dtype=torch.float8_e5m2),
        "must all be 128": lambda: fbgemm.f8f8bf16_blockwise(xq, wq, x_scale, w_scale, block_k=256),
        r"must be \[K/128, M\]": lambda: fbgemm.f8f8bf16_groupwise(xq, wq, x_scale.T, w_scale),
        "must hold 6 values": lambda: fbgemm.f8f8bf16_rowwise(xq, wq, x_scale, w_scale),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def make_scaled_mm_case(scale_kind, device, m, n, k):
    """Return arguments with the strides that `torch._scaled_mm` requires, and the expected float64 result."""
    x, w = (
        Operand((m, k), "group" if scale_kind == "block" else scale_kind, device, 1),
        Operand((n, k), scale_kind, device, 2),
    )
    scale_a = to_column_major(x.scale) if scale_kind == "block" else x.scale
    return (x.q, w.q.T, scale_a, w.scale.T), x.dequantized @ w.dequantized.T


@pytest.mark.parametrize("scale_kind", ["tensor", "row", "block"])
@pytest.mark.parametrize("shape", [SMALL_SHAPE, (3, 32, 4096)])  # at N=32, K=4096, scale_b may be [1, N] or [N, 1]
def test_scaled_mm_matches_reference(scale_kind, shape):
    arguments, expected = make_scaled_mm_case(scale_kind, "cpu", *shape)
    bias, out = make_random_tensor(shape[1], "cpu"), torch.empty(shape[:2], dtype=torch.float16)
    assert_close(jitgemm.scaled_mm(*arguments, bias, torch.tensor(3.0), torch.bfloat16, True), expected + bias)
    assert jitgemm.scaled_mm(*arguments, out=out) is out
    assert_close(out, expected)


def test_scaled_mm_returns_saturated_fp8_by_default():
    (x, w, scale_a, scale_b), expected = make_scaled_mm_case("tensor", "cpu", *SMALL_SHAPE)
    result = jitgemm.scaled_mm(x, w, 32 * scale_a, scale_b)
    assert result.dtype == x.dtype and result.float().max() == 448
    assert_close(result, (32 * expected).clamp(-448, 448))
    with pytest.raises(ValueError, match="scale_result"):
        jitgemm.scaled_mm(x, w, scale_a, scale_b, scale_result=torch.tensor(2.0))
    with pytest.raises(ValueError, match=r"mat2 \[K, N\]"):
        jitgemm.scaled_mm(x, w.T, scale_a, scale_b)


@pytest.fixture(scope="module")
def upstream_fbgemm():
    pytest.importorskip("fbgemm_gpu.experimental.gen_ai")
    return torch.ops.fbgemm


def assert_matches_upstream(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_close(actual, expected, tolerance=0.003)  # FBGEMM rounds twice when it adds a bias


@pytest.mark.gpu
@pytest.mark.parametrize("name", GEMM_OP_NAMES)
def test_fbgemm_gemm_op_matches_upstream(upstream_fbgemm, name):
    schema = getattr(upstream_fbgemm, name).default._schema
    use_fast_accum = name == "f8f8bf16_rowwise_batched"  # FBGEMM's batched op supports only fast accumulation
    options = {argument.name: use_fast_accum for argument in schema.arguments if argument.name == "use_fast_accum"}
    actual, expected = (
        call_gemm_op(op_namespace, name, make_fbgemm_case(name, "cuda", *LARGE_SHAPE)[0], **options)
        for op_namespace in (fbgemm, upstream_fbgemm)
    )
    assert_matches_upstream(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape", "scale_keyword"),
    [
        ("quantize_fp8_per_tensor", (64, 256), None),
        ("quantize_fp8_per_tensor", (2, 32, 256), "scale_ub"),
        ("quantize_fp8_per_row", (64, 256), None),
        ("quantize_fp8_per_row", (2, 32, 256), "scale_ub"),
        ("quantize_fp8_per_col", (64, 256), None),
        ("get_fp8_per_tensor_scale", (64, 256), "scale_ub"),
        ("quantize_fp8_per_tensor_fixed_scale", (64, 256), "scale"),
    ],
)
def test_fbgemm_quantizer_matches_upstream(upstream_fbgemm, name, shape, scale_keyword):
    options = (
        {scale_keyword: torch.tensor([0.01 if scale_keyword == "scale" else 2.5], device="cuda")}
        if scale_keyword
        else {}
    )
    results = [
        getattr(op_namespace, name)(make_random_tensor(shape, "cuda"), **options)
        for op_namespace in (fbgemm, upstream_fbgemm)
    ]
    for actual, expected in zip(*(result if isinstance(result, list) else [result] for result in results), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if actual.dtype == torch.float32:
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
        else:  # a 1-ulp difference in x / scale may round a tie to the adjacent FP8 value
            ulp_distance = (actual.view(torch.uint8).int() - expected.view(torch.uint8).int()).abs()
            assert ulp_distance.max() <= 1 and ulp_distance.float().mean() < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in vars(fbgemm) if "f8f8bf16" in name or "_fp8_per_" in name])
def test_fbgemm_signature_matches_upstream(upstream_fbgemm, name):
    actual = inspect.signature(getattr(fbgemm, name)).parameters.values()
    expected = getattr(upstream_fbgemm, name).default._schema.arguments
    assert [
        (parameter.name, None if parameter.default is parameter.empty else parameter.default) for parameter in actual
    ] == [(parameter.name, parameter.default_value) for parameter in expected]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scale_kind", "dtype", "has_bias"),
    [
        ("tensor", torch.float16, True),
        ("tensor", torch.float32, False),
        ("tensor", None, False),
        ("row", torch.bfloat16, True),
        ("block", torch.bfloat16, False),
    ],
)
def test_scaled_mm_matches_torch(scale_kind, dtype, has_bias):
    arguments, _ = make_scaled_mm_case(scale_kind, "cuda", *LARGE_SHAPE)
    options = {
        "bias": 9 * make_random_tensor(LARGE_SHAPE[1], "cuda").to(dtype) if has_bias else None,
        "out_dtype": dtype,
    }
    assert_matches_upstream(jitgemm.scaled_mm(*arguments, **options), torch._scaled_mm(*arguments, **options))
