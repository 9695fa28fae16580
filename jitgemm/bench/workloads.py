"""The shapes that the benchmarks run. A weight is (N, K)."""

from collections.abc import Iterable
from dataclasses import replace

from jitgemm.problem.shapes import MoeShape, Shape

SCALES = ("row", "tensor", "block")

# Hopper's cost model is fitted to these, and to random shapes.
TUNED_M = (1, 16, 64, 128, 512, 4096)
TUNED_WEIGHTS = (
    *((1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)),  # Llama-3-70B on 8 GPUs
    *((2112, 7168), (7168, 2048), (8192, 3696), (8192, 8192)),
)

# No kernel, tile or cost model may be tuned to these, or to the held-out MoE layers. The README's figures use them.
HELD_OUT_M = (1, 12, 100, 320, 900, 3000)
HELD_OUT_WEIGHTS = (
    (768, 4096),  # Qwen3-235B-A22B on 16 GPUs
    (5120, 2048),  # Qwen3-32B on 4
    (2048, 5376),  # Gemma-3-27B on 4
    (21504, 5376),  # Gemma-3-27B on 2
    (3840, 15360),  # Gemma-3-12B on 1
)

UNTUNED_M = (3, 24, 200, 777, 7857)
_UNTUNED_ROW_WEIGHTS = (
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),  # Llama-3-8B on 1 GPU
    *((3072, 4096), (4096, 2048), (14336, 4096), (4096, 7168)),  # and on 2
    *((2560, 8192), (8192, 2048), (14336, 8192), (8192, 7168)),  # Llama-3-70B on 4
    *((2304, 16384), (16384, 2048), (13312, 16384), (16384, 6656)),  # Llama-3.1-405B on 8
    *((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),  # Qwen2.5-7B on 1
    *((1152, 3584), (3584, 896), (9472, 3584), (3584, 4736)),  # and on 4
    *((14784, 8192), (8192, 7392), (7392, 8192)),  # Qwen2.5-72B on 4 and 8
)
_UNTUNED_BLOCK_WEIGHTS = (  # DeepSeek-V3 on 1 and 8 GPUs
    *((24576, 1536), (32768, 512), (7168, 16384), (36864, 7168), (7168, 18432), (4096, 7168)),
    *((3072, 1536), (4096, 512), (4608, 7168), (7168, 2304), (512, 7168), (7168, 256)),
)

# (groups, N, K) of DeepSeek-V3's and Mixtral's experts.
_EXPERT_WEIGHTS = ((32, 4096, 7168), (32, 7168, 2048), (8, 28672, 4096), (8, 4096, 14336))
_ROWS_PER_EXPERT = (1, 8, 32, 128, 512)
_ATTENTION_WEIGHTS = ((128, 512, 128), (128, 128, 512))  # DeepSeek-V3's attention, with its up-projections absorbed

MOE_TOKENS = (1, 16, 128, 4096)
# Inner size, hidden size, experts and top-k of one rank.
MOE_LAYERS = {
    "tuned": ((384, 4096, 128, 8), (256, 2048, 512, 10), (2048, 7168, 32, 8), (1792, 4096, 8, 2)),
    "other": ((768, 2048, 128, 8), (256, 7168, 256, 8), (1408, 2048, 64, 6), (7168, 4096, 8, 2)),
    # MiniMax-M2 on 4 GPUs, Qwen3-Next on 4, and Qwen3-235B-A22B on 2.
    "held-out": ((384, 3072, 256, 8), (128, 2048, 512, 10), (768, 4096, 128, 8)),
}


def list_tuned_shapes(m_values: Iterable[int] = TUNED_M, scales: Iterable[str] = SCALES) -> list[Shape]:
    return [Shape(m, n, k, kind) for kind in scales for n, k in TUNED_WEIGHTS for m in m_values]


def list_held_out_shapes(m_values: Iterable[int] = HELD_OUT_M, scales: Iterable[str] = SCALES) -> list[Shape]:
    return [Shape(m, n, k, kind) for kind in scales for n, k in HELD_OUT_WEIGHTS for m in m_values]


def list_linear_shapes() -> dict[str, list[Shape]]:
    scales = ("row", "block")
    return {"held-out": list_held_out_shapes((1, 12), scales), "tuned": list_tuned_shapes((1, 16), scales)}


def list_untuned_shapes() -> list[Shape]:
    weights = {"row": _UNTUNED_ROW_WEIGHTS, "tensor": _UNTUNED_ROW_WEIGHTS, "block": _UNTUNED_BLOCK_WEIGHTS}
    return [Shape(m, n, k, kind) for kind in SCALES for n, k in weights[kind] for m in UNTUNED_M]


def list_grouped_shapes() -> list[Shape]:
    return [
        Shape(row_count * groups, n, k, kind, "grouped", groups)
        for kind in ("row", "block")
        for groups, n, k in _EXPERT_WEIGHTS
        for row_count in _ROWS_PER_EXPERT
    ]


def list_batched_shapes() -> list[Shape]:
    batched_weights = (*_ATTENTION_WEIGHTS, *_EXPERT_WEIGHTS)
    return [Shape(m, n, k, "row", "batched", groups) for groups, n, k in batched_weights for m in _ROWS_PER_EXPERT]


def list_moe_shapes(set_name: str, scales: str) -> list[MoeShape]:
    return [
        MoeShape(tokens, inner, hidden, experts, scales, top_k)
        for inner, hidden, experts, top_k in MOE_LAYERS[set_name]
        for tokens in MOE_TOKENS
    ]


def expand_m(shapes: Iterable[Shape | MoeShape]) -> list[Shape]:
    gemm_shapes = []
    for shape in shapes:
        if isinstance(shape, MoeShape):
            raise ValueError("`jitgemm bench` times GEMMs; for a shape with the mode moe, run `jitgemm bench moe`")
        gemm_shapes.append(shape)
    return [replace(shape, m=m) for shape in gemm_shapes for m in (TUNED_M if shape.m is None else (shape.m,))]
