"""Benchmarks Llama-3-8B-sized decoder blocks in bf16, and with each library's FP8 linear layers."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jitgemm.bench.comparison import Comparison, check_result, prepare_comparison, prepare_supported
from jitgemm.bench.implementations import get_linear_implementations
from jitgemm.bench.inputs import list_checked_rows
from jitgemm.bench.peers.interface import LinearFactory
from jitgemm.bench.results import JITGEMM, Measurement
from jitgemm.nn import convert
from jitgemm.ops.api import quantize
from jitgemm.problem.shapes import Shape
from jitgemm.runtime.timing import Call

BATCH_SIZES = (1, 16, 128, 2048)
BLOCK_COUNT = 4  # their FP8 weights are 870 MB, so each is evicted from the GPU's caches before its next use
HIDDEN_SIZE = 4096
_PASS_COUNT = 4
_TOLERANCE = 0.2  # relative error of a row after the last block


class DecoderBlock(nn.Module):
    """A decoder block with fused projections. A copy of the queries replaces attention, which no library changes."""

    def __init__(
        self, hidden_size: int = HIDDEN_SIZE, intermediate_size: int = 14336, kv_size: int = 1024, **factory_kwargs: Any
    ) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(hidden_size, eps=1e-5, **factory_kwargs)
        self.qkv = nn.Linear(hidden_size, hidden_size + 2 * kv_size, bias=False, **factory_kwargs)
        self.out = nn.Linear(hidden_size, hidden_size, bias=False, **factory_kwargs)
        self.gate_up = nn.Linear(hidden_size, 2 * intermediate_size, bias=False, **factory_kwargs)
        self.down = nn.Linear(intermediate_size, hidden_size, bias=False, **factory_kwargs)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(self.qkv(self.norm(x))[:, : x.shape[1]].clone(memory_format=torch.contiguous_format))
        gate, up = self.gate_up(self.norm(x)).chunk(2, dim=1)
        return x + self.down(nn.functional.silu(gate) * up)


class PeerLinear(nn.Module):
    def __init__(self, prepare_linear: LinearFactory, weight: Tensor) -> None:
        super().__init__()
        self.run_linear = prepare_linear(*quantize(weight), "row")

    def forward(self, x: Tensor) -> Tensor:
        return self.run_linear(x)


def build_models(**block_options: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """Return models with the same weights by implementation name, and the reason that each other one is skipped."""
    bf16_model = nn.Sequential(*(DecoderBlock(dtype=torch.bfloat16, **block_options) for _ in range(BLOCK_COUNT)))
    factories = get_linear_implementations("row")

    def build_model(name: str) -> nn.Module:
        model = copy.deepcopy(bf16_model)
        if name == JITGEMM:
            return convert(model)
        for block in model:
            for layer_name, layer in list(block.named_children()):
                if isinstance(layer, nn.Linear):
                    block.add_module(layer_name, PeerLinear(factories[name], layer.weight))
        return model

    models, skip_reasons = prepare_supported(factories, build_model)
    return models | {"bf16": bf16_model}, skip_reasons


def prepare_layer_comparison(models: dict[str, Any], x: Tensor) -> Comparison:
    """Compare the residual updates only, because x would dominate the outputs and hide errors."""
    rows = list_checked_rows(len(x))
    checked_x = expected = x[rows].double()
    for block in models["bf16"]:
        expected = copy.deepcopy(block).double()(expected)

    def prepare_calls(name: str) -> tuple[list[Call], float]:
        error = check_result(models[name](x)[rows] - checked_x, expected - checked_x, _TOLERANCE)
        return [partial(models[name], x)], error

    return prepare_comparison(models, prepare_calls)


@torch.inference_mode()
def measure_layers() -> Iterator[Measurement]:
    torch.manual_seed(0)
    models, skip_reasons = build_models(device="cuda")
    for batch_size in BATCH_SIZES:
        x = torch.randn(batch_size, HIDDEN_SIZE, dtype=torch.bfloat16, device="cuda")
        comparison, shape = prepare_layer_comparison(models, x), Shape(batch_size, HIDDEN_SIZE, HIDDEN_SIZE)
        comparison.skip_reasons.update(skip_reasons)
        category, name = f"batch {batch_size:>4}", f"{BLOCK_COUNT} Llama-3-8B blocks"
        yield comparison.measure_kernels(f"{category}, in a graph", shape, name=name)
        yield comparison.measure_eagerly(f"{category}, eager", shape, _PASS_COUNT, name=name)
