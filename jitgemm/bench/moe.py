"""Benchmarks a complete MoE layer. Every result is checked first."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitgemm.bench import bandwidth_baseline
from jitgemm.bench.comparison import Comparison, check_result, prepare_comparison
from jitgemm.bench.implementations import get_moe_implementations
from jitgemm.bench.inputs import list_checked_rows
from jitgemm.bench.results import Measurement
from jitgemm.problem.gemm import ceil_div
from jitgemm.problem.moe import MoeProblem
from jitgemm.problem.shapes import MoeShape
from jitgemm.runtime import moe_loading
from jitgemm.runtime.timing import Call, measure_kernel_time
from jitgemm.tensors.devices import DeviceContext
from jitgemm.tensors.moe import MoeArguments
from jitgemm.tensors.moe_reference import apply_activation
from jitgemm.tensors.reference import dequantize

_ROUTING_COUNT = 8  # successive calls select different experts, so that their weights are not in the GPU's caches
_TOLERANCE = 0.12  # quantizing the inputs of both GEMMs causes a relative error of about 0.05
_MAX_MEMORY_BOUND_TOKENS = 128


def measure_moe_layers(
    device_context: DeviceContext, shapes: Iterable[MoeShape], set_name: str
) -> Iterator[Measurement]:
    for shape in shapes:
        assert shape.tokens is not None
        problem = shape.make_problem(shape.tokens)
        arguments = moe_loading.make_random_moe_arguments(device_context, problem)
        generator = torch.Generator(device_context.device).manual_seed(1)
        routings = [moe_loading.make_random_routing(problem, generator) for _ in range(_ROUTING_COUNT)]
        active_experts = sum(len(ids.unique()) for _, ids in routings) / len(routings)
        weight_bytes = int(active_experts * 3 * problem.hidden * problem.inner)
        read_bytes = weight_bytes if problem.tokens <= _MAX_MEMORY_BOUND_TOKENS else 0
        yield prepare_moe_comparison(problem, arguments, routings).measure_kernels(
            f"{set_name}: {problem.tokens:>5} tokens",
            shape,
            moved_bytes=read_bytes,
            baseline_microseconds=_measure_read_time(device_context, read_bytes) if read_bytes else 0,
        )


def prepare_moe_comparison(
    problem: MoeProblem, arguments: MoeArguments, routings: list[tuple[Tensor, Tensor]]
) -> Comparison:
    """Each library has one call per routing."""
    factories, tokens = get_moe_implementations(), list_checked_rows(problem.tokens)
    expected = _compute_unquantized_result(arguments, tokens)

    def prepare_calls(name: str) -> tuple[list[Call], float]:
        layer = factories[name](problem, arguments)
        error = check_result(layer(arguments.topk_weights, arguments.topk_ids)[tokens], expected, _TOLERANCE)
        return [partial(layer, *routing) for routing in routings], error

    return prepare_comparison(factories, prepare_calls)


def _compute_unquantized_result(arguments: MoeArguments, tokens: list[int]) -> Tensor:
    """Return the rows `tokens` in float64. No activation is quantized, which would favor one library's rounding."""
    x, topk_weights = arguments.x[tokens].double(), arguments.topk_weights[tokens].double()
    topk_ids, result = arguments.topk_ids[tokens], torch.zeros_like(x)

    def project(rows: Tensor, w: Tensor, w_scale: Any, expert: int) -> Tensor:
        return rows @ dequantize(w[expert], w_scale[expert], torch.float64).T

    for expert in topk_ids.unique().tolist():
        activated = apply_activation("silu", project(x, arguments.w_gate_up, arguments.gate_up_scale, expert))
        expert_weights = (topk_weights * (topk_ids == expert)).sum(1, keepdim=True)
        result += expert_weights * project(activated, arguments.w_down, arguments.down_scale, expert)
    return result


def _measure_read_time(device_context: DeviceContext, byte_count: int) -> float:
    buffer_count = max(2, ceil_div(256 << 20, byte_count))  # together they exceed every GPU's caches
    buffers = [
        torch.randint(256, (byte_count,), dtype=torch.uint8, device=device_context.device)
        for _ in range(min(buffer_count, 64))
    ]
    read_buffer = bandwidth_baseline.bind_read_kernel(device_context, byte_count)
    return measure_kernel_time([partial(read_buffer, buffer) for buffer in buffers])
