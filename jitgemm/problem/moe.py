"""A mixture-of-experts (MoE) layer's sizes, layouts and types, with no tensors."""

from enum import IntEnum
from math import ceil, exp, sqrt
from typing import Literal, NamedTuple

from jitgemm.problem.gemm import (
    BROADCAST,
    SCALE_BLOCK,
    VECTOR_BYTES,
    Layout,
    ScaleKind,
    ScaleLayout,
    WeightLayout,
    make_packed_scale,
    round_up,
)

# In the order of `enum Activation` in kernel_src/moe/activation.h.
Activation = Literal["silu", "gelu", "gelu_tanh", "swigluoai", "swigluoai_interleaved"]

MAX_EXPERTS = 1024  # the routing kernel keeps a counter for each in shared memory
MAX_TOP_K = 1024
MAX_WIDTH = 2**17  # of the hidden and the inner size
MAX_PAIRS = 2**24
MAX_ACTIVATION_ELEMENTS = 2**31  # exclusive; AMD buffer offsets have 31 bits


class Projection(IntEnum):
    GATE_UP = 0
    DOWN = 1


class ExpertWeights(NamedTuple):
    """The layouts of one projection's weights, scales and bias."""

    layout: Layout
    scale: ScaleLayout
    bias_dtype: str | None = None
    bias: Layout = BROADCAST


class MoeProblem(NamedTuple):
    """A layer whose operands need no more copies. No size is zero."""

    tokens: int
    experts: int
    top_k: int
    hidden: int
    inner: int
    weights: tuple[ExpertWeights, ExpertWeights]  # indexed by Projection
    x_row_stride: int
    out_row_stride: int
    x_dtype: str = "bfloat16"
    activation: Activation = "silu"
    topk_weights_dtype: str = "float32"
    id_bytes: int = 4
    global_experts: int = 0  # the length of expert_map, or 0 if there is none
    expert_map_bytes: int = 4
    batch_invariant: bool = False  # a token's result must not depend on the other tokens

    @property
    def label(self) -> str:
        return f"{self.tokens} tokens, top {self.top_k} of {self.experts} experts of {self.hidden}×{self.inner}"

    @property
    def pair_count(self) -> int:
        """The number of (token, slot) entries, and so an upper bound on the rows of each projection."""
        return self.tokens * self.top_k

    def get_weight_shape(self, projection: Projection) -> tuple[int, int]:
        """Return N and K of one expert."""
        return (self.hidden, self.inner) if projection is Projection.DOWN else (2 * self.inner, self.hidden)

    def has_block_scales(self, projection: Projection) -> bool:
        return self.weights[projection].scale.kind == "block"

    def get_weight_layout(self, projection: Projection) -> WeightLayout:
        return self.weights[projection].layout.weight_layout

    def estimate_rows(self) -> float:
        """Return the expected number of pairs with a local expert."""
        return self.pair_count * min(1, self.experts / (self.global_experts or self.experts))

    def estimate_active_experts(self) -> float:
        """Return the expected number of local experts with a row, if each token selects distinct random experts."""
        return self.experts * (1 - (1 - min(1, self.estimate_rows() / self.tokens / self.experts)) ** self.tokens)

    def estimate_row_tiles(self, tile_height: int) -> float:
        """Return the expected number of row tiles. Row counts are binomial, approximated by a logistic curve."""
        active_experts = self.estimate_active_experts()
        mean = self.estimate_rows() / active_experts
        logistic_scale = 0.55 * sqrt(mean * max(0, 1 - mean / self.tokens)) + 0.01
        full_tiles = max(1, ceil((mean - 8 * logistic_scale) / tile_height))
        boundaries = range(full_tiles * tile_height, ceil(mean + 8 * logistic_scale), tile_height)
        return active_experts * (
            full_tiles + sum(1 / (1 + exp((rows + 0.5 - mean) / logistic_scale)) for rows in boundaries)
        )


def make_packed_moe_problem(
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    inner: int,
    scale_kind: ScaleKind = "block",
    weight_layout: WeightLayout = "plain",
) -> MoeProblem:
    """Return the problem for contiguous, aligned tensors of these sizes."""
    check_moe_limits(tokens, experts, top_k, hidden, inner)

    def make_weights(n: int, k: int) -> ExpertWeights:
        make_layout = Layout.make_preshuffled if weight_layout == "preshuffled" else Layout.make_packed
        layout = make_layout(n, round_up(k, VECTOR_BYTES), stacked=True)
        return ExpertWeights(layout, make_packed_scale(scale_kind, n, k, stacked=True))

    weights = make_weights(2 * inner, hidden), make_weights(hidden, inner)
    row_stride = round_up(hidden, VECTOR_BYTES)
    return MoeProblem(tokens, experts, top_k, hidden, inner, weights, row_stride, row_stride)


def check_moe_limits(tokens: int, experts: int, top_k: int, hidden: int, inner: int) -> None:
    padded_hidden, padded_inner = round_up(hidden, SCALE_BLOCK), round_up(inner, SCALE_BLOCK)
    for name, size, limit, hint in (
        ("the local expert count", experts, MAX_EXPERTS, "divide the experts among calls with expert_map"),
        ("top_k", top_k, MAX_TOP_K, "divide the slots among calls"),
        ("the hidden size", hidden, MAX_WIDTH, "use grouped_gemm"),
        ("the inner size", inner, MAX_WIDTH, "use grouped_gemm"),
        ("tokens × top_k", tokens * top_k, MAX_PAIRS, "divide the tokens among calls"),
        ("tokens × hidden", tokens * padded_hidden, MAX_ACTIVATION_ELEMENTS - 1, "divide the tokens among calls"),
        (
            "tokens × top_k × (hidden + inner)",
            tokens * top_k * (padded_hidden + padded_inner),
            8 * MAX_ACTIVATION_ELEMENTS,  # kernels count vectors of 8 elements in 32 bits
            "divide the tokens among calls",
        ),
    ):
        if size > limit:
            raise ValueError(f"{name} is {size:,}, above fused_moe's limit of {limit:,}; {hint}")
