"""Host time of warm calls through each interface. The shape is small enough that the host is the bottleneck."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from jitgemm import fbgemm, nn
from jitgemm.bench import implementations, plan_cache
from jitgemm.bench.comparison import check_result
from jitgemm.bench.inputs import BenchmarkInputs, make_random_tensor
from jitgemm.bench.results import JITGEMM, Measurement
from jitgemm.display import Table
from jitgemm.ops.api import gemm, linear
from jitgemm.ops.prepare import prepare
from jitgemm.ops.scaled_mm import scaled_mm
from jitgemm.problem.shapes import Shape
from jitgemm.runtime.timing import Call, measure_wall_time

_SHAPE = Shape(16, 1024, 1024)
_WEIGHT_COUNT = 8  # consecutive calls use different weights, as in a model
_TOLERANCE = 0.06  # allows the quantization of a layer's input and weight
_MAX_M = 1024


class HostRatio(NamedTuple):
    """The host time of one call over that of another."""

    call: str
    baseline: str
    microseconds: float
    baseline_microseconds: float

    @property
    def ratio(self) -> float:
        return self.microseconds / self.baseline_microseconds


def measure_against_torch() -> Iterator[Measurement]:
    """Compare `gemm` with `torch._scaled_mm`, and the layer with torch's bf16 layer."""
    inputs = BenchmarkInputs(_SHAPE)
    factories = implementations.get_gemm_implementations(inputs)
    gemms = {name: factories[name](inputs) for name in (JITGEMM, "torch")}
    out = inputs.x_bf16.new_empty(inputs.m, inputs.n)
    for variant, options in (("without out=", {}), ("with out=", {"out": out})):
        calls = {
            name: [partial(implementation.bind_weight(*weight), **options) for weight in inputs.weights]
            for name, implementation in gemms.items()
        }
        for call_list in calls.values():
            out.fill_(torch.nan)
            check_result(call_list[0]()[inputs.checked_rows], inputs.expected, _TOLERANCE)
        yield Measurement(f"host time of gemm {variant}", _SHAPE, _measure_calls(calls))
    yield from _measure_layers(inputs.x_bf16)


def measure_ratios() -> Iterator[HostRatio]:
    """Compare jitgemm's calls with each other."""
    inputs = BenchmarkInputs(_SHAPE)
    x, (w, w_scale) = inputs.x, inputs.weights[0]
    x_scale = torch.ones(inputs.m, 1, device=x.device)
    prepare(w, w_scale)
    rowwise = nn.functional.ScalingType.RowWise
    functions = {
        "gemm": partial(gemm, x, w, x_scale, w_scale),
        "linear": partial(linear, inputs.x_bf16, w, w_scale),
        "gemm, bf16 scales": partial(gemm, x, w, x_scale.bfloat16(), w_scale.bfloat16()),
        "linear, bf16 scales": partial(linear, inputs.x_bf16, w, w_scale.bfloat16()),
        "scaled_mm": partial(scaled_mm, x, w.t(), x_scale, w_scale.t(), out_dtype=torch.bfloat16),
        "nn.functional.scaled_mm": partial(nn.functional.scaled_mm, x, w.t(), x_scale, rowwise, w_scale.t(), rowwise),
        "fbgemm.f8f8bf16_rowwise": partial(fbgemm.f8f8bf16_rowwise, x, w, x_scale, w_scale),
    }
    times = _measure_calls({name: [function] for name, function in functions.items()})
    for name, microseconds in times.items():
        if name != (baseline := "linear" if name.startswith("linear") else "gemm"):
            yield HostRatio(name, baseline, microseconds, times[baseline])
    for name, times in plan_cache.measure_plan_cache(None, _MAX_M, ("gemm", "linear", "fused_moe")).items():
        yield HostRatio(f"{name}, new M", "one warm call", times["new_m"], times["warm"])
        yield HostRatio(f"{name}, new thread", "one warm call", times["new_thread"], times["warm"])


def build_table(ratios: Sequence[HostRatio]) -> Table:
    rows = [
        (row.call, f"{row.microseconds:.1f}", row.baseline, f"{row.baseline_microseconds:.1f}", f"{row.ratio:.2f}×")
        for row in ratios
    ]
    return Table("Host time relative to a plain warm call", ("call", "µs", "baseline", "µs", "ratio"), rows)


def _measure_layers(x: torch.Tensor) -> Iterator[Measurement]:
    def make_layer(name: str, seed: int) -> torch.nn.Module:
        layer = torch.nn.Linear(_SHAPE.k, _SHAPE.n, device=x.device, dtype=x.dtype)
        layer.weight = torch.nn.Parameter(make_random_tensor(_SHAPE.n, _SHAPE.k, seed=seed), requires_grad=False)
        torch.nn.init.ones_(layer.bias)
        return nn.convert(torch.nn.Sequential(layer))[0] if name == JITGEMM else layer  # type: ignore[index]

    layers = {name: [make_layer(name, seed) for seed in range(_WEIGHT_COUNT)] for name in (JITGEMM, "torch")}
    x_with_gradient, upstream = x.clone().requires_grad_(), x.new_ones(len(x), _SHAPE.n)

    def bind_forward(layer: torch.nn.Module) -> Call:
        return partial(layer, x)

    def bind_backward(layer: Any) -> Call:
        return lambda: torch.autograd.grad(layer(x_with_gradient), (x_with_gradient, layer.bias), upstream)[0]

    for variant, is_grad_enabled, bind_layer in (
        ("eager", False, bind_forward),
        ("with a trainable bias", True, bind_forward),
        ("forward and backward", True, bind_backward),
        ("compiled", False, lambda layer: partial(torch.compile(layer), x)),
    ):
        calls: dict[str, list[Any]] = {name: [*map(bind_layer, layer_list)] for name, layer_list in layers.items()}
        with torch.set_grad_enabled(is_grad_enabled):
            check_result(calls[JITGEMM][0]().detach(), calls["torch"][0]().detach(), _TOLERANCE)
            microseconds = _measure_calls(calls)
        yield Measurement(f"host time of the layer, {variant}", _SHAPE, microseconds)


def _measure_calls(calls: Mapping[str, Sequence[Call]]) -> dict[str, float]:
    return measure_wall_time(calls, sample_count=31, calls_per_sample=100, wait_for_gpu=False)
