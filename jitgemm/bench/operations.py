"""Each operation's benchmark. Every result is checked before it is timed."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitgemm.bench import bandwidth_baseline, implementations
from jitgemm.bench.comparison import Comparison, check_result, prepare_comparison
from jitgemm.bench.inputs import BenchmarkInputs, make_random_tensor
from jitgemm.bench.peers import mslk
from jitgemm.bench.peers.interface import GemmFactory
from jitgemm.bench.results import JITGEMM, Measurement
from jitgemm.ops import api
from jitgemm.problem.gemm import VECTOR_BYTES
from jitgemm.problem.shapes import Shape
from jitgemm.runtime.timing import Call, measure_kernel_time
from jitgemm.tensors.devices import get_device_context
from jitgemm.tensors.reference import dequantize

# Allows fast accumulation and the quantization of x, so that only an incorrect library is skipped.
_TOLERANCE = 0.06
_GRAPH_MICROSECONDS = 1000  # long enough to amortize the graph launch
_EAGER_CALL_COUNT = 32


def measure_gemms(shapes: Iterable[Shape], set_name: str) -> Iterator[Measurement]:
    for shape in shapes:
        inputs = BenchmarkInputs(shape)
        comparison = _prepare_gemm_comparison(inputs, implementations.get_gemm_implementations(inputs))
        active_group_count = sum(size > 0 for size in inputs.group_sizes) if shape.mode == "grouped" else shape.groups
        is_memory_bound = inputs.m <= 128 * (shape.groups if shape.mode == "grouped" else 1)
        weight_bytes = active_group_count * shape.n * shape.k if is_memory_bound else 0
        yield comparison.measure_kernels(
            f"{set_name}: {_format_category(inputs)}",
            shape,
            moved_bytes=weight_bytes,
            baseline_microseconds=_measure_bandwidth_baseline(inputs, weight_bytes),
        )


def measure_linear(shapes: Iterable[Shape], set_name: str) -> Iterator[Measurement]:
    for shape in shapes:
        inputs = BenchmarkInputs(shape)
        comparison = _prepare_linear_comparison(inputs)
        category = f"{set_name}: linear, {'M ≤ 16' if inputs.m <= 16 else 'M > 16'}, {shape.scales} scales"
        baseline_microseconds = _measure_bandwidth_baseline(inputs, weight_bytes := shape.n * shape.k)
        yield comparison.measure_kernels(
            f"{category}, in a graph", shape, moved_bytes=weight_bytes, baseline_microseconds=baseline_microseconds
        )
        yield comparison.measure_eagerly(f"{category}, eager", shape, _EAGER_CALL_COUNT)


def measure_quantizers(row_count: int = 4096, k: int = 8192) -> Iterator[Measurement]:
    x_batch = make_random_tensor(8, row_count, k, seed=0)
    for per in ("row", "group", "block", "tensor"):

        def prepare_calls(name: str, per: Any = per) -> tuple[Sequence[Call], float]:
            quantize = partial(api.quantize, per=per) if name == JITGEMM else mslk.load_quantizers()[per]
            error = check_result(dequantize(*quantize(x_batch[0])), x_batch[0], _TOLERANCE)
            return [partial(quantize, x) for x in x_batch] * 3, error

        yield prepare_comparison((JITGEMM, "mslk"), prepare_calls).measure_kernels(
            f"quantize per {per}", Shape(row_count, 1, k), moved_bytes=3 * row_count * k, name=f"{row_count}×{k}"
        )


def _measure_bandwidth_baseline(inputs: BenchmarkInputs, weight_bytes: int) -> float:
    device_context = get_device_context(inputs.x.device)
    if device_context is None or weight_bytes < VECTOR_BYTES:
        return 0
    read_weight = bandwidth_baseline.bind_read_kernel(device_context, weight_bytes)
    return measure_kernel_time([partial(read_weight, w) for w, _ in inputs.weights] * _get_pass_count(inputs))


def _get_pass_count(inputs: BenchmarkInputs) -> int:
    """The number of passes over the weight copies in one graph."""
    estimated_microseconds = inputs.weights[0][0].numel() / 3e6 + inputs.x.numel() * inputs.n / 7e8
    return max(1, min(64, int(_GRAPH_MICROSECONDS / estimated_microseconds)) // len(inputs.weights))


def _format_category(inputs: BenchmarkInputs) -> str:
    if inputs.shape.mode != "dense":
        return f"{inputs.shape.mode}, {inputs.shape.scales} scales"
    m_range = "M ≤ 128" if inputs.m <= 128 else "M ≥ 512" if inputs.m >= 512 else "128 < M < 512"
    return f"{m_range}, {'row' if inputs.w_kind == 'row' else 'block or per-tensor'} scales"


def _prepare_gemm_comparison(inputs: BenchmarkInputs, factories: dict[str, GemmFactory]) -> Comparison:
    def prepare_calls(name: str) -> tuple[Sequence[Call], float]:
        implementation = factories[name](inputs)
        calls = [implementation.bind_weight(*weight) for weight in inputs.weights] * _get_pass_count(inputs)
        return calls, _check_output(name, implementation.get_output(calls[0]()), inputs)

    return prepare_comparison(factories, prepare_calls)


def _prepare_linear_comparison(inputs: BenchmarkInputs) -> Comparison:
    """Each library quantizes x itself, so the reference has the unquantized x."""
    factories, x, rows = implementations.get_linear_implementations(inputs.w_kind), inputs.x_bf16, inputs.checked_rows
    expected = x[rows].double() @ dequantize(*inputs.weights[0], torch.float64).T

    def prepare_calls(name: str) -> tuple[Sequence[Call], float]:
        calls = [partial(factories[name](*weight, inputs.w_kind), x) for weight in inputs.weights]
        return calls * _get_pass_count(inputs), check_result(calls[0]()[rows], expected, _TOLERANCE)

    return prepare_comparison(factories, prepare_calls)


def _check_output(name: str, result: Tensor, inputs: BenchmarkInputs) -> float:
    return check_result(result[..., inputs.checked_rows, :], inputs.expected, None if name == JITGEMM else _TOLERANCE)
