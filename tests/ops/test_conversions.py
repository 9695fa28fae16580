"""`dequantize` and `convert_fp8` on the copy kernel, compared bitwise with their torch code."""

import pytest
import torch
from gemm_helpers import embed_in_nans, to_column_major
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import jitgemm
from jitgemm.errors import DeviceError
from jitgemm.ops import conversions
from jitgemm.runtime import loader
from jitgemm.tensors import formats, reference
from jitgemm.tensors.formats import FLOAT_DTYPES, FN, FNUZ, SCALE_DTYPES
from jitgemm.tensors.scales import get_quantized_scale_shape

LAYOUTS = {
    "contiguous": embed_in_nans(),
    "padded": embed_in_nans(16, 4),
    "misaligned": embed_in_nans(1, 2, offset=1),
    "strided": embed_in_nans(step=2),
    "column_major": to_column_major,
    "misaligned_column_major": lambda q: embed_in_nans(1, 2)(q.mT).mT,
    "sliced_rows": lambda q: torch.cat([q, q], dim=-2)[..., : q.shape[-2], :],
}
shapes = st.tuples(
    st.sampled_from([(), (), (2,), (2, 3)]),
    st.sampled_from([1, 3, 4, 37, 128, 133]),
    st.sampled_from([1, 7, 16, 36, 128, 144, 261]),
).map(lambda parts: (*parts[0], *parts[1:]))


def make_bytes(shape, dtype, device):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8).to(device).view(dtype)


def make_scale(shape, device, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(1)) * 2).exp().to(dtype).to(device)


def assert_same_bits(result, expected):
    """The sign and payload of a NaN are unspecified."""
    assert (result.shape, result.dtype, result.device) == (expected.shape, expected.dtype, expected.device)
    result, expected = result.cpu().double(), expected.cpu().double()
    assert torch.equal(result.nan_to_num(1e300).view(torch.int64), expected.nan_to_num(1e300).view(torch.int64))


def list_significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@pytest.fixture
def launched_kernels(monkeypatch):
    """The names of the kernels of each launch sequence that has been bound."""
    names, bind_launches = [], loader.bind_launches

    def record_launches(device_context, launches, *arguments):
        names.extend(launch.kernel.name for launch in launches)
        return bind_launches(device_context, launches, *arguments)

    monkeypatch.setattr(loader, "bind_launches", record_launches)
    return names


@pytest.mark.parametrize("fp8", [FN, FNUZ], ids=str)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_dequantize_decodes_every_byte_with_special_scales(kernel_device, launched_kernels, fp8, dtype):
    special_scales = [1.0, 0.1, -3.0, 0.0, -0.0, 1e-7, 1e-38, 1e-44, 200.0, 3e38, torch.inf, torch.nan]
    scale = torch.tensor(special_scales, device=kernel_device)[:, None]
    q = torch.arange(256, dtype=torch.uint8, device=kernel_device).repeat(len(scale), 1).view(fp8)
    assert_same_bits(jitgemm.dequantize(q, scale, dtype), reference.dequantize(q, scale, dtype))
    assert_same_bits(jitgemm.dequantize(q, 0.1, dtype), reference.dequantize(q, 0.1, dtype))
    assert launched_kernels == ["copy_matrices"] * 2


@settings(max_examples=120)
@given(
    shapes,
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(["tensor", "row", "group", "block"]),
    st.sampled_from(FLOAT_DTYPES),
    st.sampled_from(SCALE_DTYPES),
    st.booleans(),
)
def test_dequantize_matches_torch_in_any_layout(
    kernel_device, shape, layout, per, dtype, scale_dtype, is_scale_strided
):
    q = LAYOUTS[layout](make_bytes(shape, FN, kernel_device))
    scale = make_scale(get_quantized_scale_shape(per, shape), kernel_device, scale_dtype)
    if is_scale_strided and per != "tensor":
        scale = scale.repeat_interleave(2, dim=-1)[..., ::2]
    result, expected = jitgemm.dequantize(q, scale, dtype), reference.dequantize(q, scale, dtype)
    assert_same_bits(result, expected)
    assert list_significant_strides(result) == list_significant_strides(expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scale_shape", [(), (3,), (3, 130, 1), (3, 130, 2), (3, 2, 2)], ids=str)
def test_dequantize_runs_stacked_matrices_in_one_launch(kernel_device, launched_kernels, layout, scale_shape):
    q, scale = LAYOUTS[layout](make_bytes((3, 130, 132), FNUZ, kernel_device)), make_scale(scale_shape, kernel_device)
    assert_same_bits(jitgemm.dequantize(q, scale, torch.bfloat16), reference.dequantize(q, scale, torch.bfloat16))
    assert launched_kernels == ["copy_matrices"]


@pytest.mark.parametrize("shape", [(), (5,), (300,), (0, 4), (4, 0)], ids=str)
def test_conversions_support_scalars_vectors_and_empty_tensors(kernel_device, shape):
    q = make_bytes(shape, FN, kernel_device)
    for dtype in (torch.float16, torch.float64):
        assert_same_bits(jitgemm.dequantize(q, 2, dtype), reference.dequantize(q, 2, dtype))
    for result, expected in zip(jitgemm.convert_fp8(q, 2, FNUZ), formats.convert_fp8(q, 2, FNUZ), strict=True):
        assert_same_bits(result, expected)


@settings(max_examples=60)
@given(
    shapes,
    st.sampled_from(list(LAYOUTS)),
    st.permutations([FN, FNUZ]),
    st.sampled_from([None, (), (5, 3), (5000,)]),
    st.sampled_from(SCALE_DTYPES),
    st.booleans(),
)
def test_convert_fp8_matches_torch_in_any_layout(
    kernel_device, shape, layout, dtypes, scale_shape, scale_dtype, transposes
):
    q = LAYOUTS[layout](make_bytes(shape, dtypes[0], kernel_device))
    scale = 0.3 if scale_shape is None else make_scale(scale_shape, kernel_device, scale_dtype)
    scale = scale.t() if transposes and scale_shape else scale
    results = jitgemm.convert_fp8(q, scale, dtypes[1])
    for result, expected in zip(results, formats.convert_fp8(q, scale, dtypes[1]), strict=True):
        assert_same_bits(result, expected)
        assert list_significant_strides(result) == list_significant_strides(expected)


def test_conversions_share_plans_across_row_counts(kernel_device, launched_kernels):
    def convert_rows(row_count):
        q, scale = make_bytes((row_count, 256), FN, kernel_device), make_scale((row_count, 2), kernel_device)
        assert_same_bits(jitgemm.dequantize(*jitgemm.convert_fp8(q, scale, FNUZ)), reference.dequantize(q, scale) + 0)

    convert_rows(3)
    plan_count = jitgemm.stats().plans
    for row_count in (4, 9, 64, 130):
        convert_rows(row_count)
    assert (jitgemm.stats().plans, launched_kernels) == (plan_count, ["copy_matrices"] * 10)


def test_conversions_share_plans_for_a_scalar_q(kernel_device):
    q = make_bytes((), FN, kernel_device)
    for stride in (1, 2):
        scale = make_scale((stride,), kernel_device)[::stride]
        assert_same_bits(jitgemm.dequantize(*jitgemm.convert_fp8(q, scale, FNUZ)), reference.dequantize(q, scale))


def test_conversions_differentiate_scales_after_a_warm_call(kernel_device):
    q, scale = torch.full((2, 16), 2.0, device=kernel_device).to(FN), torch.ones(2, 1, device=kernel_device)

    def compute_total(scale):
        return jitgemm.dequantize(*jitgemm.convert_fp8(q, scale, FNUZ)).sum()

    scale.requires_grad_()
    with torch.no_grad():
        assert compute_total(scale) == 64
    assert torch.autograd.grad(compute_total(scale), scale)[0].tolist() == [[32], [32]]
    scale = scale.detach()
    assert compute_total(scale) == 64
    assert torch.vmap(compute_total)(torch.stack([scale, 2 * scale])).tolist() == [64, 128]
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(compute_total(forward_ad.make_dual(scale, scale))).tangent == 64


def test_conversions_trace_as_torch_operations(kernel_device):
    def convert_and_dequantize(q, scale):
        return jitgemm.dequantize(*jitgemm.convert_fp8(q, scale, FNUZ), torch.bfloat16)

    q, scale = make_bytes((4, 32), FN, kernel_device), make_scale((4, 1), kernel_device)
    expected = convert_and_dequantize(q, scale)
    assert_same_bits(torch.compile(convert_and_dequantize, fullgraph=True, backend="eager")(q, scale), expected)
    meta_result = convert_and_dequantize(q.to("meta"), scale.to("meta"))
    assert (meta_result.is_meta, meta_result.shape, meta_result.dtype) == (True, expected.shape, expected.dtype)


def test_conversions_use_torch_if_the_kernel_is_missing(kernel_device, jitgemm_cache, launched_kernels):
    q = make_bytes((4, 32), FN, kernel_device)
    with jitgemm.configure(on_miss="error"):
        assert_same_bits(jitgemm.dequantize(*jitgemm.convert_fp8(q, 0.5, FNUZ)), reference.dequantize(q, 0.5) + 0)
    assert not launched_kernels


def test_conversions_use_torch_without_a_compiler(jitgemm_emulator, jitgemm_cache, launched_kernels):
    q = make_bytes((4, 32), FN, "cpu")
    with jitgemm.configure(hipcc="/absent"):
        assert_same_bits(jitgemm.dequantize(q, 0.5), reference.dequantize(q, 0.5))
    assert not launched_kernels


def test_conversions_use_torch_on_an_unsupported_gpu(kernel_device, launched_kernels, monkeypatch):
    def reject_device(device):
        raise DeviceError("A100 (sm80) is not supported")

    monkeypatch.setattr(conversions, "get_device_context", reject_device)
    q = make_bytes((4, 32), FN, kernel_device)
    assert_same_bits(jitgemm.dequantize(q, 0.5), reference.dequantize(q, 0.5))
    assert not launched_kernels


def test_conversions_report_invalid_arguments(kernel_device):
    q = make_bytes((4, 32), FN, kernel_device)
    with pytest.raises(ValueError, match="matches no granularity"):
        jitgemm.dequantize(q, torch.ones(3, device=kernel_device))
    with pytest.raises(TypeError, match="scale must be a float"):
        jitgemm.convert_fp8(q, None, FNUZ)
    with pytest.raises(RuntimeError, match="overflow"):
        jitgemm.convert_fp8(q, 1e300, FNUZ)


@pytest.mark.gpu
def test_conversions_replay_in_a_graph():
    q, scale = make_bytes((130, 260), FN, "cuda"), make_scale((130, 1), "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = jitgemm.dequantize(*jitgemm.convert_fp8(q, scale, FNUZ))
    q.copy_(q.float().flip(0))
    graph.replay()
    assert_same_bits(result, reference.dequantize(q, scale) + 0)


@pytest.mark.gpu
@pytest.mark.parametrize("is_transposed", [False, True])
def test_conversions_support_tensors_over_4_gib(is_transposed):
    rows, scale = make_bytes((256, 8192), FN, "cuda"), make_scale((), "cuda")
    q = rows.repeat(2100, 1)
    converted, _ = jitgemm.convert_fp8(q.T if is_transposed else q, scale, FNUZ)
    result = jitgemm.dequantize(converted.T if is_transposed else converted, 2 * scale, torch.bfloat16)
    for start in (0, len(q) - 256):
        assert_same_bits(result[start : start + 256], reference.dequantize(rows, scale, torch.bfloat16) + 0)
