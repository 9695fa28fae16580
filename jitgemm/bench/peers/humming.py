"""Humming, a JIT-compiled GEMM library that both engines can dispatch to."""

import json
from functools import cache, partial
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from jitgemm.bench.inputs import BenchmarkInputs
from jitgemm.bench.peers.interface import (
    BF16,
    GroupedProjection,
    Implementation,
    LinearLayer,
    MoeLayer,
    compose_moe_layer,
    expand_to_row_scales,
    get_moe_scale_kind,
)
from jitgemm.problem.gemm import SCALE_BLOCK, ScaleKind
from jitgemm.problem.moe import MoeProblem
from jitgemm.tensors.moe import MoeArguments


def prepare_gemm(inputs: BenchmarkInputs) -> Implementation:
    """Prepare a dense or grouped GEMM."""
    x_scale = inputs.x_scale if inputs.w_kind == "block" else expand_to_row_scales(inputs.x_scale, inputs.x)
    gemm_type, options = "dense", dict[str, Any](input_scale=x_scale)
    if inputs.shape.mode == "grouped":
        gemm_type = "grouped_contiguous"
        group_offsets = list(accumulate(inputs.group_sizes, initial=0))
        options["expert_layout"] = inputs.make_device_tensor(group_offsets, torch.int64)

    def bind_weight(w: Tensor, w_scale: Tensor) -> partial[Tensor]:
        layer = _load_layer(w, w_scale, inputs.w_kind)
        return partial(layer, inputs.x, **options, **_select_kernel(layer, gemm_type, inputs.m))

    return Implementation(bind_weight)


def prepare_linear(w: Tensor, w_scale: Tensor, kind: ScaleKind) -> LinearLayer:
    layer = _load_layer(w, w_scale, kind)
    select_kernel = cache(partial(_select_kernel, layer, "dense"))
    return lambda x: layer(x, **select_kernel(len(x)))


def prepare_grouped_moe(problem: MoeProblem, arguments: MoeArguments) -> MoeLayer:
    def prepare_projection(layer: Any) -> GroupedProjection:
        options = _select_kernel(layer, "grouped_contiguous", problem.tokens * problem.top_k)
        return lambda rows, end_rows: layer(
            rows, expert_layout=torch.nn.functional.pad(end_rows, (1, 0)).long(), **options
        )

    return compose_moe_layer(arguments, *map(prepare_projection, _load_moe_layers(problem, arguments)))


def prepare_indexed_moe(problem: MoeProblem, arguments: MoeArguments) -> MoeLayer:
    """The launches of vLLM's Humming backend: its alignment and sum around Humming's indexed GEMMs and activation."""
    package = "vllm.model_executor.layers"
    align_pairs = import_module(f"{package}.fused_moe.moe_align_block_size").moe_align_block_size
    sum_pairs = import_module(f"{package}.fused_moe.moe_fused_mul_sum").moe_fused_mul_sum
    silu = import_module(f"{package}.fused_moe.activation").MoEActivation.SILU
    activation = import_module(f"{package}.quantization.utils.humming.activation").get_humming_activation(silu)
    process_input = import_module("humming.forward").may_process_input
    gate_up, down = _load_moe_layers(problem, arguments)
    gate_up_kernel, down_kernel = (
        _select_kernel(layer, "indexed", problem.tokens * problem.top_k) for layer in (gate_up, down)
    )
    gate_up_rows, down_rows = (
        json.loads(kernel["tuning_config"])["block_shape"][0] for kernel in (gate_up_kernel, down_kernel)
    )

    def run_layer(topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        routings = {
            row_count: dict(
                zip(
                    ("sorted_ids", "expert_ids", "num_tokens_padded"),
                    align_pairs(topk_ids, row_count, problem.experts, ignore_invalid_experts=True),
                    strict=True,
                )
            )
            for row_count in {gate_up_rows, down_rows}
        }
        rows = gate_up(arguments.x, top_k=problem.top_k, **routings[gate_up_rows], **gate_up_kernel)
        rows, group_scales, row_scales = process_input(down.humming_config, rows, **activation)
        scales = row_scales if group_scales is None else group_scales
        rows = down(rows, input_scale=scales, **routings[down_rows], **down_kernel)
        return sum_pairs(rows.view(*topk_ids.shape, -1), topk_weights)

    return run_layer


def _load_moe_layers(problem: MoeProblem, arguments: MoeArguments) -> tuple[Any, Any]:
    kind = get_moe_scale_kind(problem)
    return (
        _load_layer(arguments.w_gate_up, arguments.gate_up_scale, kind),
        _load_layer(arguments.w_down, arguments.down_scale, kind),
    )


def _load_layer(w: Tensor, w_scale: Any, kind: ScaleKind) -> Any:
    """Return a `HummingLayer` with a repacked copy of `w`. It rounds row scales to bf16."""
    input_config: dict[str, Any] = {"dtype": "float8e4m3"}
    weight_config = dict(input_config)
    if kind == "block":
        input_config["group_size"] = weight_config["group_size"] = weight_config["group_size_n"] = SCALE_BLOCK
    else:
        w_scale = expand_to_row_scales(w_scale, w)
    layer_type, expert_count = import_module("humming.layer").HummingLayer, len(w) if w.dim() == 3 else None
    with w.device:
        layer = layer_type(*w.shape[-2:], weight_config, input_config, num_experts=expert_count, torch_dtype=BF16)
    layer.load_from_tensors({"weight": w.view(torch.int32), "weight_scale": w_scale})
    layer.transform()
    return layer


def _select_kernel(layer: Any, gemm_type: str, m: int) -> dict[str, Any]:
    """Return the options that name Humming's own choice for `m`. Without them it compiles a kernel for every M."""
    intervals = import_module("humming.tune").get_heuristics_config(layer.humming_config, gemm_type=gemm_type)
    config = next(config for min_m, max_m, config in intervals if min_m < m <= max_m)
    return {
        "compute_config": json.dumps({"gemm_type": gemm_type}),
        "tuning_config": json.dumps(config),
        "valid_shape_m": m,
    }
