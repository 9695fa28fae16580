"""The implementations that each benchmark times, by column name. A name that ends in "fast" has fast accumulation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jitgemm.bench.inputs import BenchmarkInputs
from jitgemm.bench.peers import deepgemm, humming, mslk, pytorch, sglang, vllm
from jitgemm.bench.peers.interface import GemmFactory, Implementation, LinearFactory, MoeFactory
from jitgemm.bench.results import JITGEMM
from jitgemm.ops import api
from jitgemm.problem.gemm import ScaleKind


def get_gemm_implementations(inputs: BenchmarkInputs) -> dict[str, GemmFactory]:
    return {JITGEMM: _prepare_jitgemm} | _get_gemm_peers(inputs.shape.mode, inputs.w_kind == "block")


def get_linear_implementations(kind: ScaleKind) -> dict[str, LinearFactory]:
    factories: dict[str, LinearFactory] = {JITGEMM: lambda w, w_scale, _: lambda x: api.linear(x, w, w_scale)}
    if kind == "row":
        factories |= _add_fast_variants(torch=pytorch.prepare_linear, mslk=mslk.prepare_linear)
    return factories | {"sglang": sglang.prepare_linear, "vllm": vllm.prepare_linear, "humming": humming.prepare_linear}


def get_moe_implementations() -> dict[str, MoeFactory]:
    return {
        JITGEMM: lambda _, arguments: partial(api.fused_moe, *arguments[:5]),
        "vllm": vllm.prepare_moe,
        "sglang": sglang.prepare_moe,
        "vllm humming": humming.prepare_indexed_moe,
        "humming": humming.prepare_grouped_moe,
        "torch bf16": pytorch.prepare_bf16_moe,
    }


def _get_gemm_peers(mode: str, has_block_scales: bool) -> dict[str, GemmFactory]:
    """Block scales are applied after every 128 products, so no library has a fast accumulation for them."""
    if mode == "batched":
        return _add_fast_variants(torch=pytorch.prepare_batched_gemm) | {"mslk fast": mslk.prepare_batched_gemm}
    if mode == "grouped":
        peers: dict[str, GemmFactory] = {"mslk": mslk.prepare_grouped_gemm, "humming": humming.prepare_gemm}
        if has_block_scales:
            return peers | {
                "deepgemm": deepgemm.prepare_contiguous_gemm,
                "deepgemm masked": deepgemm.prepare_masked_gemm,
            }
        return peers | _add_fast_variants(torch=pytorch.prepare_grouped_gemm)
    peers = {"vllm": vllm.prepare_gemm, "humming": humming.prepare_gemm}
    if has_block_scales:
        return {"torch": pytorch.prepare_gemm, "mslk": mslk.prepare_gemm, "deepgemm": deepgemm.prepare_gemm, **peers}
    return (
        _add_fast_variants(torch=pytorch.prepare_gemm, mslk=mslk.prepare_gemm) | {"sglang": sglang.prepare_gemm} | peers
    )


def _add_fast_variants(**factories: Callable[..., Any]) -> dict[str, Any]:
    return {
        name + suffix: partial(factory, use_fast_accum=bool(suffix))
        for name, factory in factories.items()
        for suffix in ("", " fast")
    }


def _prepare_jitgemm(inputs: BenchmarkInputs) -> Implementation:
    gemm_by_mode: dict[str, Any] = {"dense": api.gemm, "batched": api.batched_gemm, "grouped": api.grouped_gemm}
    group_sizes = (inputs.make_device_tensor(inputs.group_sizes),) if inputs.shape.mode == "grouped" else ()
    return Implementation(
        lambda w, w_scale: partial(gemm_by_mode[inputs.shape.mode], inputs.x, w, inputs.x_scale, w_scale, *group_sizes)
    )
