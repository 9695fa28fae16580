"""`quantize` of a column-major x, which must give the bits of its row-major copy."""

import pytest
import torch
from gemm_helpers import embed_in_nans, to_column_major
from hypothesis import given, settings
from hypothesis import strategies as st

import jitgemm
from jitgemm.tensors.formats import FLOAT_DTYPES, FN, FNUZ
from jitgemm.tensors.scales import get_quantized_scale_shape

SCALE_KINDS = ["tensor", "row", "group", "block"]


def make_values(shape, dtype, device):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator) * (2 * torch.randn(shape, generator=generator)).exp()
    x.view(-1)[:3] = torch.tensor([torch.nan, -0.0, 1e-40])
    return x.to(device, dtype)


def check_column_major(x, per, **options):
    q, scale = jitgemm.quantize(x, per, **options)
    cpu_options = {name: value.cpu() if torch.is_tensor(value) else value for name, value in options.items()}
    with jitgemm.configure(emulate=None):
        expected_q, expected_scale = jitgemm.quantize(x.cpu().contiguous(), per, **{**cpu_options, "dtype": q.dtype})
    assert q.is_contiguous() and torch.equal(scale.cpu(), expected_scale)
    assert torch.equal(*(values.cpu().float().nan_to_num(1e9).view(torch.int32) for values in (q, expected_q)))


@settings(max_examples=80)
@given(
    st.sampled_from([(), (), (2,)]),
    st.sampled_from([2, 8, 21, 40, 128, 260]),
    st.sampled_from([2, 24, 128, 131, 264, 600]),
    st.sampled_from(SCALE_KINDS),
    st.sampled_from(FLOAT_DTYPES),
    st.sampled_from([(0, 0), (8, 8), (1, 1), (0, 3)]),
    st.sampled_from(["dynamic", "dynamic", "bounded", "static", "tiny"]),
    st.sampled_from([None, None, FN, FNUZ]),
)
def test_quantize_supports_column_major_inputs(kernel_device, batch, rows, k, per, dtype, padding, scaling, fp8):
    x = make_values((*batch, k, rows), dtype, kernel_device)
    scale_shape = get_quantized_scale_shape(per, x.mT.shape)
    scale = (torch.rand(scale_shape, generator=torch.Generator().manual_seed(1)) + 0.01).to(kernel_device, dtype)
    options = {"bounded": {"scale_ub": scale.view(-1)[0]}, "static": {"scale": scale}, "tiny": {"scale": 1e-30}}
    padded = embed_in_nans(*padding)(x)
    if any(padding):  # an amax would ignore NaN
        padded._base.nan_to_num_(6e4)
    check_column_major(padded.mT, per, dtype=fp8, **options.get(scaling, {}))


@pytest.mark.parametrize("per", ["tensor", "row"])
@pytest.mark.parametrize("shape", [(70, 4104), (9, 17000), (3, 70001)], ids=str)
def test_quantize_reduces_long_column_major_rows(kernel_device, per, shape):
    check_column_major(to_column_major(make_values(shape, torch.bfloat16, kernel_device)), per)


@pytest.mark.parametrize("per", SCALE_KINDS)
def test_quantize_clamps_infinity_in_column_major_inputs(kernel_device, per):
    x = make_values((16, 256), torch.float32, kernel_device)
    x[2, 5], x[4, 200] = 3e38, -torch.inf
    for options in ({}, {"scale_ub": 10.0}):
        check_column_major(to_column_major(x), per, **options)


def test_quantize_alternates_between_layouts(kernel_device):
    for row_count in (8, 24, 40):
        x = make_values((row_count, 256), torch.bfloat16, kernel_device)
        check_column_major(x, "row")
        check_column_major(to_column_major(x), "row")


@pytest.mark.gpu
@pytest.mark.parametrize("per", SCALE_KINDS)
def test_quantize_supports_column_major_inputs_over_4_gib(per):
    columns = make_values((8192, 256), torch.bfloat16, "cuda")
    q, scale = jitgemm.quantize(columns.repeat(1, 1100).T, per)
    expected_q, expected_scale = jitgemm.quantize(columns.T.contiguous(), per)
    assert (q.view(torch.uint8).view(1100, -1) == expected_q.view(torch.uint8).view(-1)).all()
    assert (scale.view(-1, expected_scale.numel()) == expected_scale.view(-1)).all()
