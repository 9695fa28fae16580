"""`batched_gemm` with `row_counts`."""

import pytest
import torch

import jitgemm
from jitgemm import backends
from jitgemm.ops.gemm import run_with_instance
from jitgemm.problem.gemm import ScaleFormat
from jitgemm.tensors.devices import get_device_context
from jitgemm.testing import assert_close

SENTINEL = 768.0


def make_operands(device, row_counts, m, n, k, per="row"):
    """Return the operands, with NaN in every row past its count, and the expected `out` after the call."""
    torch.manual_seed(0)
    is_valid_row = (torch.arange(m) < torch.tensor(row_counts)[:, None])[..., None].to(device)
    float_x = torch.randn(len(row_counts), m, k).to(device).where(is_valid_row, torch.nan)
    x, x_scale = jitgemm.quantize(float_x, "group" if per == "block" else per)
    w, w_scale = jitgemm.quantize(torch.randn(len(row_counts), n, k).to(device), per)
    unmasked = jitgemm.dequantize(x, x_scale, torch.float64) @ jitgemm.dequantize(w, w_scale, torch.float64).mT
    return (x, w, x_scale, w_scale), unmasked.where(is_valid_row, SENTINEL)


def make_sentinel_output(expected):
    return torch.full_like(expected, SENTINEL, dtype=torch.bfloat16)


@pytest.mark.parametrize(("per", "count_dtype"), [("row", torch.int32), ("block", torch.int64)])
def test_batched_gemm_writes_only_unmasked_rows(device, per, count_dtype):
    row_counts = [3, 0, 70, -5, 2**31 - 1, 65]
    operands, expected = make_operands(device, row_counts, 70, 48, 272, per)
    counts, out = torch.tensor(row_counts, dtype=count_dtype, device=device), make_sentinel_output(expected)
    assert jitgemm.batched_gemm(*operands, row_counts=counts, out=out) is out
    assert_close(out, expected)
    assert torch.equal(jitgemm.batched_gemm(*operands, row_counts=counts), out.where(out != SENTINEL, 0))


def test_batched_gemm_applies_row_counts_to_bias_when_k_is_zero(device):
    x, w = (torch.empty(2, rows, 0, dtype=jitgemm.fp8_dtype(device), device=device) for rows in (2, 1))
    counts, bias = torch.tensor([1, 2], device=device), torch.ones(1, device=device)
    assert jitgemm.batched_gemm(x, w, 1.0, 1.0, bias=bias, row_counts=counts).flatten().tolist() == [1, 0, 1, 1]


def test_batched_gemm_with_row_counts_selects_kernels_of_unmasked_call(kernel_device):
    operands, _ = make_operands(kernel_device, [1, 2], 40, 48, 128)
    jitgemm.batched_gemm(*operands)
    load_count = jitgemm.stats().loads
    jitgemm.batched_gemm(*operands, row_counts=torch.tensor([1, 2], device=kernel_device))
    assert jitgemm.stats().loads == load_count


@pytest.mark.parametrize("has_out", [True, False])
def test_batched_gemm_keeps_masked_and_unmasked_plans_separate(kernel_device, has_out):
    operands, unmasked = make_operands(kernel_device, [4, 4], 4, 16, 128)
    counts, masked = torch.tensor([4, 0], device=kernel_device), unmasked.clone()
    masked[1] = SENTINEL if has_out else 0
    for row_counts, expected in [(None, unmasked), (counts, masked)] * 2:
        out = make_sentinel_output(expected) if has_out else None
        assert_close(jitgemm.batched_gemm(*operands, row_counts=row_counts, out=out), expected)


def test_masked_instances_write_only_unmasked_rows(kernel_device):
    """On a GPU, every instance, with more matrices than one scheduler window. In the emulator, one with split-K."""
    target, is_gpu = get_device_context(kernel_device).gpu_spec.target, kernel_device.type == "cuda"
    row_counts = [0, 1, 300, 64, 65, 129, 257] * 5 if is_gpu else [17, 0, 20]
    operands, expected = make_operands(kernel_device, row_counts, max(row_counts), 264 if is_gpu else 40, 1040)
    instances = backends.get_registry(target).list_instances(target, ScaleFormat.ROW)
    counts = torch.tensor(row_counts, device=kernel_device)
    for instance in instances if is_gpu else [next(instance for instance in instances if instance.splits > 1)]:
        assert_close(
            run_with_instance(instance, *operands, out=make_sentinel_output(expected), group_sizes=counts), expected
        )


def test_batched_gemm_with_row_counts_keeps_other_rows_under_torch_compile():
    operands, expected = make_operands("cpu", [1, 0, 4], 4, 16, 32)
    compiled = torch.compile(jitgemm.batched_gemm, backend="aot_eager", fullgraph=True)
    assert_close(compiled(*operands, row_counts=torch.tensor([1, 0, 4]), out=make_sentinel_output(expected)), expected)


def test_batched_gemm_rejects_invalid_row_counts():
    operands, _ = make_operands("cpu", [1, 2], 4, 16, 32)
    with pytest.raises(ValueError, match=r"row_counts has shape \[3\], but w holds 2"):
        jitgemm.batched_gemm(*operands, row_counts=torch.ones(3, dtype=torch.int32))
    with pytest.raises(TypeError, match=r"row_counts must be torch\.int32 or torch\.int64"):
        jitgemm.batched_gemm(*operands, row_counts=torch.ones(2))
