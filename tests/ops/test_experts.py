"""`batched_gemm` and `grouped_gemm`."""

import random

import pytest
import torch
from gemm_helpers import Operand, compute_grouped_reference, embed_in_nans, make_guarded_output, to_column_major

import jitgemm
from jitgemm.tensors import reference
from jitgemm.testing import assert_close

SCALE_KINDS = {"row": ("row", "row"), "block": ("group", "block")}
parametrize_scale_formats = pytest.mark.parametrize("scale_kinds", SCALE_KINDS.values(), ids=SCALE_KINDS)


def make_group_sizes(routing, group_count, row_count):
    generator = random.Random(0)
    group_weights = {
        "even": [1] * group_count,
        "skewed": [1 / rank**2 for rank in range(1, group_count + 1)],
        "mostly_empty": [index % 37 == group_count // 2 % 37 for index in range(group_count)],
    }[routing]
    group_indices = generator.choices(range(group_count), group_weights, k=row_count)
    return [group_indices.count(group) for group in range(group_count)]


def check_grouped_gemm(device, group_sizes, m, n, k, scale_kinds, group_sizes_dtype=torch.int32, dtype=torch.bfloat16):
    x, w = (
        Operand((m, k), scale_kinds[0], device, seed=1),
        Operand((len(group_sizes), n, k), scale_kinds[1], device, seed=2),
    )
    out, assert_guards_intact = make_guarded_output((m, n), device, dtype)
    jitgemm.grouped_gemm(
        x.q, w.q, x.scale, w.scale, torch.tensor(group_sizes, dtype=group_sizes_dtype, device=device), out=out
    )
    assert_close(out, compute_grouped_reference(x, w, group_sizes))
    assert_guards_intact()


@parametrize_scale_formats
@pytest.mark.parametrize("routing", ["even", "skewed", "mostly_empty"])
@pytest.mark.parametrize("group_count", [1, 7, 256])
def test_grouped_gemm_supports_any_routing(device, scale_kinds, routing, group_count):
    check_grouped_gemm(device, make_group_sizes(routing, group_count, 40), 40, 16, 144, scale_kinds)


@parametrize_scale_formats
@pytest.mark.parametrize("k", [0, 144])
@pytest.mark.parametrize("bias_shape", [(24,), (4, 24)])
def test_grouped_gemm_adds_bias_to_rows_in_groups(device, scale_kinds, k, bias_shape):
    x, w = Operand((40, k), scale_kinds[0], device, seed=1), Operand((4, 24, k), scale_kinds[1], device, seed=2)
    group_sizes = torch.tensor([5, 0, 20, 9], device=device)
    bias = torch.linspace(-20, 20, torch.Size(bias_shape).numel(), device=device).reshape(bias_shape).bfloat16()
    expected = compute_grouped_reference(x, w, group_sizes.tolist())
    expected[:34] += bias.expand(4, 24).repeat_interleave(group_sizes, dim=0)
    assert_close(jitgemm.grouped_gemm(x.q, w.q, x.scale, w.scale, group_sizes, bias=bias), expected)


@pytest.mark.gpu
@parametrize_scale_formats
@pytest.mark.parametrize("routing", ["even", "skewed", "mostly_empty"])
@pytest.mark.parametrize(("group_count", "m"), [(1, 300), (8, 5000), (32, 32), (32, 2048), (256, 1000), (256, 20000)])
def test_grouped_gemm_supports_any_routing_at_model_size(scale_kinds, routing, group_count, m):
    check_grouped_gemm(torch.device("cuda"), make_group_sizes(routing, group_count, m - 3), m, 576, 1040, scale_kinds)


@parametrize_scale_formats
@pytest.mark.parametrize(
    "group_sizes", [[3, 0, 4], [0, 0, 0], [-5, 9, -(2**31)], [30, 2**31 - 1, 2**31 - 1], [99, 1, 1]]
)
def test_grouped_gemm_zeroes_unassigned_rows_and_clamps_group_sizes(device, scale_kinds, group_sizes):
    check_grouped_gemm(device, group_sizes, 40, 16, 144, scale_kinds)


def test_grouped_gemm_supports_int64_sizes_odd_shapes_and_fp32_output(device):
    check_grouped_gemm(device, [2, -(2**40), 2**32 + 1], 9, 7, 130, SCALE_KINDS["row"], torch.int64, torch.float32)


@pytest.mark.parametrize("scale_kinds", [("float", "tensor"), ("tensor", "float"), ("block", "block")])
def test_grouped_gemm_supports_tensor_and_block_scales(device, scale_kinds):
    check_grouped_gemm(device, [100, 35], 140, 16, 144, scale_kinds)


def test_grouped_gemm_returns_zeros_without_groups(device):
    check_grouped_gemm(device, [], 4, 16, 144, SCALE_KINDS["row"])


@pytest.mark.gpu
@parametrize_scale_formats
def test_grouped_gemm_replays_in_graph_with_new_group_sizes(scale_kinds):
    device = torch.device("cuda")
    x, w = Operand((500, 512), scale_kinds[0], device, seed=1), Operand((16, 256, 512), scale_kinds[1], device, seed=2)
    group_sizes, graph = torch.zeros(16, dtype=torch.int32, device=device), torch.cuda.CUDAGraph()
    jitgemm.prepare(w.q, w.scale)
    with torch.cuda.graph(graph):
        result = jitgemm.grouped_gemm(x.q, w.q, x.scale, w.scale, group_sizes)
    for routing, row_count in (("even", 500), ("skewed", 300), ("mostly_empty", 7)):
        group_sizes.copy_(torch.tensor(make_group_sizes(routing, 16, row_count)))
        graph.replay()
        assert_close(result, compute_grouped_reference(x, w, group_sizes.tolist()))


@pytest.mark.parametrize("scale_kinds", [*SCALE_KINDS.values(), ("tensor", "float"), ("block", "block")], ids=str)
@pytest.mark.parametrize("bias_shape", [None, (136,), (3, 136)], ids=str)
def test_batched_gemm_supports_shared_and_per_batch_bias(device, scale_kinds, bias_shape):
    x, w = Operand((3, 5, 144), scale_kinds[0], device, seed=1), Operand((3, 136, 144), scale_kinds[1], device, seed=2)
    bias = bias_shape and 10 * torch.randn(bias_shape, generator=torch.Generator().manual_seed(0)).to(device)
    out, assert_guards_intact = make_guarded_output((3, 5, 136), device)
    jitgemm.batched_gemm(x.q, w.q, x.scale, w.scale, bias=bias, out=out)
    assert_close(out, x.dequantized @ w.dequantized.mT + (0 if bias is None else bias.double().view(-1, 1, 136)))
    assert_guards_intact()


@parametrize_scale_formats
def test_batched_gemm_processes_large_batch_in_chunks_on_cpu(scale_kinds, monkeypatch):
    monkeypatch.setattr(reference, "_MAX_CHUNK_ELEMENTS", 2 * 16 * 144)
    x, w = Operand((5, 3, 144), scale_kinds[0], "cpu", seed=1), Operand((5, 16, 144), scale_kinds[1], "cpu", seed=2)
    assert_close(jitgemm.batched_gemm(x.q, w.q, x.scale, w.scale), x.dequantized @ w.dequantized.mT)


@parametrize_scale_formats
def test_batched_gemm_supports_any_layout(device, scale_kinds):
    x, w = Operand((3, 5, 144), scale_kinds[0], device, seed=1), Operand((3, 16, 144), scale_kinds[1], device, seed=2)

    def interleave_batches(tensor):
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)

    for apply_layout in (interleave_batches, to_column_major, embed_in_nans(1, 2)):
        out = apply_layout(torch.empty(3, 5, 16, device=device))
        jitgemm.batched_gemm(*map(apply_layout, (x.q, w.q, x.scale, w.scale)), out=out)
        assert_close(out, x.dequantized @ w.dequantized.mT)
    broadcast_result = jitgemm.batched_gemm(x.q, w.q[:1].expand(3, -1, -1), x.scale, w.scale[:1].expand(3, -1, -1))
    assert_close(broadcast_result, x.dequantized @ w.dequantized[0].T)


@pytest.mark.gpu
@parametrize_scale_formats
@pytest.mark.parametrize(("batch_size", "m"), [(1, 300), (16, 7), (5, 1000), (256, 33)])
def test_batched_gemm_matches_reference_at_model_size(scale_kinds, batch_size, m):
    device = torch.device("cuda")
    x, w = (
        Operand((batch_size, m, 1040), scale_kinds[0], device, seed=1),
        Operand((batch_size, 576, 1040), scale_kinds[1], device, seed=2),
    )
    assert_close(jitgemm.batched_gemm(x.q, w.q, x.scale, w.scale), x.dequantized @ w.dequantized.mT)
