"""Benchmarks of the copy kernel and the transposing quantizer. Every result is checked before it is timed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from jitgemm.bench.comparison import Comparison, check_result, prepare_comparison
from jitgemm.bench.inputs import BenchmarkInputs, make_random_tensor
from jitgemm.bench.results import JITGEMM, Measurement
from jitgemm.ops.api import gemm, quantize
from jitgemm.ops.conversions import convert_fp8, dequantize
from jitgemm.problem.gemm import ScaleKind
from jitgemm.problem.shapes import Shape
from jitgemm.runtime.timing import Call
from jitgemm.tensors import reference
from jitgemm.tensors.formats import FN, FNUZ

_TOLERANCE = 0.06  # includes the quantization error
_MATRIX_COUNT = 8  # so that no input is in L2
_PASS_COUNT = 3
_EAGER_CALL_COUNT = 200


def measure_conversions(row_count: int = 4096, k: int = 8192) -> Iterator[Measurement]:
    x_batch = make_random_tensor(_MATRIX_COUNT, row_count, k, seed=0)

    def measure_calls(
        category: str, function: Callable[..., Any], inputs: Sequence[tuple[Any, ...]], bytes_per_element: int
    ) -> Measurement:
        calls = [partial(function, *arguments) for arguments in inputs] * _PASS_COUNT
        result = calls[0]()
        values = reference.dequantize(*result) if isinstance(result, tuple) else result
        return _make_comparison(calls, values, x_batch[0], _TOLERANCE).measure_kernels(
            category, Shape(row_count, 1, k), moved_bytes=bytes_per_element * row_count * k, name=f"{row_count}×{k}"
        )

    scale_kinds: tuple[ScaleKind, ...] = ("row", "block")
    for per in scale_kinds:
        inputs = [(x.T.contiguous().T, per) for x in x_batch]
        yield measure_calls(f"quantize per {per}, transposed view", quantize, inputs, 3)
    for per in scale_kinds:
        quantized = [(*quantize(x, per), torch.bfloat16) for x in x_batch]
        yield measure_calls(f"dequantize per {per}, to bf16", dequantize, quantized, 3)
    yield measure_calls("convert_fp8", convert_fp8, [(*quantize(x, dtype=FN), FNUZ) for x in x_batch], 2)


def measure_operand_copies(m: int = 16, n: int = 8192, k: int = 4096) -> Iterator[Measurement]:
    """With 4 more columns, x and w are copied at each call."""
    for shape in (Shape(m, n, k), Shape(m, n, k + 4)):
        inputs = BenchmarkInputs(shape)
        calls = [partial(gemm, inputs.x, w, inputs.x_scale, w_scale) for w, w_scale in inputs.weights] * _PASS_COUNT
        comparison = _make_comparison(calls, calls[0]()[inputs.checked_rows], inputs.expected, None)
        yield comparison.measure_kernels(f"gemm with K = {shape.k}, in a graph", shape)
        yield comparison.measure_eagerly(f"gemm with K = {shape.k}, eager", shape, _EAGER_CALL_COUNT)


def _make_comparison(
    calls: Sequence[Call], result: torch.Tensor, expected: torch.Tensor, tolerance: float | None
) -> Comparison:
    return prepare_comparison((JITGEMM,), lambda _: (calls, check_result(result, expected, tolerance)))
