"""GEMMs whose x, w or out goes through the copy kernel."""

import pytest
import torch
from gemm_helpers import Operand, check_gemm, embed_in_nans, make_operands, to_column_major
from torch.profiler import ProfilerActivity, profile

import jitgemm
from jitgemm.testing import assert_close

LAYOUTS = {
    "contiguous": embed_in_nans(),
    "misaligned": embed_in_nans(1, 2, offset=1),
    "strided": embed_in_nans(step=2),
    "column_major": to_column_major,
    "misaligned_column_major": lambda q: embed_in_nans(1, 2)(q.mT).mT,
}


def swap_leading_strides(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.parametrize("k", [1, 132, 261, 272])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gemm_copies_operands_in_any_layout(kernel_device, layout, k):
    for names in (("x",), ("w",), ("x", "w")):
        check_gemm(kernel_device, 7, 138, k, layouts=dict.fromkeys(names, LAYOUTS[layout]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_batched_gemm_copies_each_matrix(kernel_device, layout):
    x, w = Operand((3, 5, 36), "row", kernel_device, seed=1), Operand((3, 22, 36), "row", kernel_device, seed=2)
    result = jitgemm.batched_gemm(LAYOUTS[layout](x.q), LAYOUTS[layout](w.q), x.scale, w.scale)
    assert_close(result, x.dequantized @ w.dequantized.mT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("n", "k"), [(24, 256), (7, 130)])
def test_gemm_copies_unflattenable_x_and_out_without_torch(kernel_device, dtype, n, k):
    x, w = Operand((3, 5, k), "float", kernel_device, seed=1), Operand((n, k), "row", kernel_device, seed=2)
    buffer = torch.full((3, 6, n + 1), 7.0, dtype=dtype, device=kernel_device)
    arguments, out = (swap_leading_strides(x.q), w.q, x.scale, w.scale), buffer[:, :5, 1:]
    assert jitgemm.gemm(*arguments, out=out) is out
    assert_close(out, x.dequantized @ w.dequantized.T)
    assert (buffer[:, 5] == 7).all() and (buffer[..., 0] == 7).all()

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        jitgemm.gemm(*arguments, out=out)
    assert "aten::copy_" not in {event.name for event in profiler.events()}


@pytest.mark.parametrize("operation", ["gemm", "linear"])
def test_calls_with_copies_share_plans_across_m(kernel_device, operation):
    def check_call(m, apply_layout):
        x, w = make_operands(kernel_device, m, 24, 130)
        if operation == "gemm":
            result, expected_x = jitgemm.gemm(apply_layout(x.q), w.q, x.scale, w.scale), x.dequantized
        else:
            values = apply_layout(x.dequantized.bfloat16())
            result = jitgemm.linear(values, w.q, w.scale)
            expected_x = jitgemm.dequantize(*jitgemm.quantize(values)).double()
        assert_close(result, expected_x @ w.dequantized.T)

    for apply_layout in (torch.clone, to_column_major):
        check_call(33, apply_layout)
        plan_count = jitgemm.stats().plans
        for m in (34, 39, 48):
            check_call(m, apply_layout)
        assert jitgemm.stats().plans == plan_count


@pytest.mark.gpu
def test_gemm_with_copies_replays_in_a_graph():
    x, w = make_operands("cuda", 16, 520, 4100)
    jitgemm.gemm(x.q, w.q, x.scale, w.scale)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = jitgemm.gemm(x.q, w.q, x.scale, w.scale)
    for operand in (x, w):
        operand.q.copy_(operand.q.float().flip(0))
    graph.replay()
    assert_close(result, x.dequantized @ w.dequantized.T)
