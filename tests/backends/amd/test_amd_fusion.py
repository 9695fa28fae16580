"""The AMD kernels that quantize x themselves. tests/ops/test_fused_linear.py covers special values and scales."""

import pytest
import torch
from gemm_helpers import Operand

import jitgemm
from jitgemm import emulator
from jitgemm.backends.amd import fusion
from jitgemm.backends.amd.instance import Instance
from jitgemm.bench.compile_listing import read_listing
from jitgemm.bench.compile_trace import count_trace
from jitgemm.emulator.code_object import read_kernel_metadata
from jitgemm.jit import binaries
from jitgemm.ops import linear
from jitgemm.ops.gemm import run_with_instance
from jitgemm.problem.gemm import Quantization, make_packed_problem
from jitgemm.targets import AMD_TARGETS, GpuSpec
from jitgemm.tensors.devices import get_device_context
from jitgemm.tensors.preshuffle import get_kernel_operand

CPU = torch.device("cpu")
MI300X = GpuSpec("gfx942", 304)
TILES = {tile.prefix: tile for tile in sorted(fusion.FUSED_TILES)}

parametrize_tiles = pytest.mark.parametrize(
    ("target", "tile"),
    [
        pytest.param(target, tile, id=f"{target}-{name}", marks=[] if target == "gfx942" else pytest.mark.exhaustive)
        for target in AMD_TARGETS
        for name, tile in TILES.items()
    ],
)


def run_fused_and_separate(instance, m, k, dtype=torch.bfloat16, scale_dtype=torch.float32):
    """Assert equal bits, and return how many more instructions the fused kernel executes than the GEMM kernel."""
    x_kind, w_kind = ("group", "block") if instance.shape.family == "ck_block" else ("row", "row")
    generator = torch.Generator().manual_seed(m + k)
    x = (torch.randn(m, k, generator=generator) * torch.rand(k, generator=generator).cumsum(0) / k).to(dtype)
    with jitgemm.configure(emulate=instance.target):
        w = Operand((43, k), w_kind, CPU, seed=2)
        weight = get_kernel_operand(jitgemm.preshuffle_weight(w.q)) if instance.shape.is_preshuffled else w.q
        arguments = linear.LinearArguments(x, weight, w.scale.to(scale_dtype), None, None, None, None)
        q, q_scale = jitgemm.quantize(x, x_kind)
        with emulator.record_traces() as separate_traces:
            expected = run_with_instance(instance, q, weight, q_scale, arguments.w_scale, out_dtype=dtype)
        with emulator.record_traces() as fused_traces:
            result = linear.bind_with_instance(get_device_context(CPU), instance, arguments, is_fused=True)(*arguments)
    assert expected.isfinite().all() and torch.equal(result, expected)
    assert len(fused_traces) == len(separate_traces)
    return count_trace(fused_traces[0]).total.instructions - count_trace(separate_traces[0]).total.instructions


@parametrize_tiles
def test_fused_kernel_matches_separate_calls_for_each_division_of_rows(jitgemm_shared_cache, target, tile):
    """Covers four, two and one waves per row, an idle wave, two rows per wave, and two batches per row."""
    for m, k, splits in ((1, 2064, 1), (2, 8208, 1), (3, 144, 1), (4, 4112, 1), (5, 1168, 2), (16, 528, 4)):
        run_fused_and_separate(Instance(target, tile, splits), m, k, torch.float16 if m % 2 else torch.bfloat16)
    run_fused_and_separate(Instance(target, tile), 2, 400, scale_dtype=torch.bfloat16)


@parametrize_tiles
@pytest.mark.parametrize(("m", "k", "splits"), [(1, 4096, 1), (4, 4096, 1), (4, 4096, 4), (8, 1024, 1)])
def test_estimate_extra_instructions_matches_trace(jitgemm_shared_cache, target, tile, m, k, splits):
    executed = run_fused_and_separate(Instance(target, tile, splits), m, k)
    assert fusion.estimate_extra_instructions(tile, m, k, k // splits) == pytest.approx(executed, rel=0.25)


@parametrize_tiles
def test_count_shared_bytes_bounds_kernel_without_spills(jitgemm_shared_cache, target, tile):
    binary = binaries.get_or_compile_binary(fusion.get_fused_kernel(tile, target))
    assert read_kernel_metadata(binary)[0][".group_segment_fixed_size"] <= fusion.count_shared_bytes(tile, 0, tile.k)
    assert not any(loop.spills for loop in read_listing(binary, target).loops)


@pytest.mark.parametrize(
    ("m", "n", "k", "expected"),
    [
        (4, 8192, 3584, True),
        (8, 8192, 1024, True),
        (16, 8192, 1024, False),  # four rows per wave
        (4, 8192, 8192, False),  # sixteen vectors per lane
        (4, 28672, 1024, False),  # three workgroups per compute unit
    ],
)
def test_prefers_fusion_bounds_repeated_quantization(m, n, k, expected):
    assert Instance("gfx942", TILES["ck_row"]).prefers_fusion(make_packed_problem(m, n, k), MI300X) == expected


def test_get_unsupported_reason_rejects_x_that_exceeds_lds():
    problem = make_packed_problem(16, 64, 4096)._replace(quantization=Quantization.DYNAMIC)
    assert "LDS" in Instance("gfx942", TILES["ck_row"]).get_unsupported_reason(problem)
    assert Instance("gfx942", TILES["ck_row"], splits=2).get_unsupported_reason(problem) is None
    assert Instance("gfx950", TILES["ck_row"]).get_unsupported_reason(problem) is None
