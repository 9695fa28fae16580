"""Validation of `fused_moe`'s arguments, and the views of them that its kernels read."""

from typing import Any, NamedTuple, get_args

import torch

from jitgemm.problem.gemm import VECTOR_BYTES, Layout, ScaleKind
from jitgemm.problem.moe import Activation, ExpertWeights, MoeProblem, check_moe_limits
from jitgemm.tensors import views
from jitgemm.tensors.formats import FLOAT_DTYPES, FP8_DTYPES, QUANTIZE_HINT, check_tensor, get_dtype_name
from jitgemm.tensors.scales import ScaleGranularity, ScaleLike, infer_scale_granularities, view_scale_as_batch
from jitgemm.tensors.validation import check_out_is_disjoint, check_output, check_storage_and_devices

MATRIX_NAMES = ("x", "w_gate_up", "w_down", "out")
_ROUTING_NAMES = ("topk_weights", "topk_ids", "expert_map")
_INDEX_DTYPES = (torch.int32, torch.int64)
_MAX_ROW_STRIDE = 2**23  # of a weight; AMD kernels address a tile's rows with 31-bit offsets


class MoeArguments(NamedTuple):
    """In the order of the kernels' pointers."""

    x: torch.Tensor
    w_gate_up: torch.Tensor
    w_down: torch.Tensor
    gate_up_scale: ScaleLike
    down_scale: ScaleLike
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    expert_map: torch.Tensor | None = None
    out: torch.Tensor | None = None


class MoeSignature(NamedTuple):
    """A validated call."""

    tokens: int
    experts: int
    top_k: int
    hidden: int
    inner: int
    gate_up_granularity: ScaleGranularity
    down_granularity: ScaleGranularity
    activation: Activation
    is_empty: bool  # no kernel has any work


def check_moe(arguments: MoeArguments, activation: Activation) -> MoeSignature:
    x, w_gate_up, w_down, gate_up_scale, down_scale, topk_weights, topk_ids, *_, expert_map, out = arguments
    check_activation(activation)
    check_tensor("x", x, (torch.bfloat16, torch.float16))
    check_tensor("w_gate_up", w_gate_up, FP8_DTYPES, QUANTIZE_HINT)
    check_tensor("w_down", w_down, FP8_DTYPES, QUANTIZE_HINT)
    check_tensor("topk_weights", topk_weights, FLOAT_DTYPES)
    check_tensor("topk_ids", topk_ids, _INDEX_DTYPES)
    if w_gate_up.dtype != w_down.dtype:
        raise TypeError(f"w_gate_up is {w_gate_up.dtype} but w_down is {w_down.dtype}; use jitgemm.convert_fp8")
    if x.dim() != 2:
        raise ValueError(f"x must be [T, H], but it is {list(x.shape)}; flatten its leading axes")
    tokens, hidden = x.shape
    experts, _, inner = w_down.shape if w_down.dim() == 3 else (-1, -1, -1)
    if w_gate_up.shape != (experts, 2 * inner, hidden) or w_down.shape != (experts, hidden, inner):
        raise ValueError(
            f"w_gate_up must be [E, 2I, H] and w_down [E, H, I], with x's H of {hidden}, "
            f"but they are {list(w_gate_up.shape)} and {list(w_down.shape)}"
        )
    if topk_ids.dim() != 2 or topk_ids.shape[0] != tokens or topk_weights.shape != topk_ids.shape:
        raise ValueError(
            f"topk_weights and topk_ids must both be [T, top_k], with x's T of {tokens}, "
            f"but they are {list(topk_weights.shape)} and {list(topk_ids.shape)}"
        )
    top_k = topk_ids.shape[1]
    check_moe_limits(tokens, experts, top_k, hidden, inner)
    _check_bias("gate_up_bias", arguments.gate_up_bias, (experts, 2 * inner))
    _check_bias("down_bias", arguments.down_bias, (experts, hidden))
    if expert_map is not None:
        check_tensor("expert_map", expert_map, _INDEX_DTYPES)
        if expert_map.dim() != 1:
            raise ValueError(f"expert_map must have one entry per global expert, but it is {list(expert_map.shape)}")
    gate_up_granularity = infer_weight_granularity("gate_up_scale", gate_up_scale, w_gate_up)
    down_granularity = infer_weight_granularity("down_scale", down_scale, w_down)
    check_output(out, (tokens, hidden), x.dtype)
    check_storage_and_devices(**arguments._asdict())
    check_out_is_disjoint(**arguments._replace(x=None)._asdict())  # type: ignore[arg-type]
    sizes = (tokens, experts, top_k, hidden, inner)
    is_empty = 0 in sizes or (expert_map is not None and not expert_map.numel())
    return MoeSignature(*sizes, gate_up_granularity, down_granularity, activation, is_empty)


def check_activation(activation: Any) -> None:
    if activation not in get_args(Activation):
        raise ValueError(f"activation must be one of {', '.join(map(repr, get_args(Activation)))}, not {activation!r}")


def view_expert_scale(scale: ScaleLike, granularity: ScaleGranularity, w: torch.Tensor) -> tuple[ScaleLike, ScaleKind]:
    """Return a tensor scale as [E, height, width]."""
    return view_scale_as_batch(scale, granularity, *w.shape) if isinstance(scale, torch.Tensor) else (scale, "tensor")


def list_noncontiguous_names(arguments: MoeArguments) -> list[str]:
    """Return the names of the arguments that need a copy by torch, because the copy kernel transposes only bytes."""
    names = [
        name for name in _ROUTING_NAMES if (value := getattr(arguments, name)) is not None and not value.is_contiguous()
    ]
    rows = {"x": arguments.x, "out": arguments.out}
    return names + [name for name, value in rows.items() if value is not None and _get_layout(value).column_stride != 1]


def find_unaligned_matrices(arguments: MoeArguments) -> dict[str, torch.Tensor]:
    """Return a view of three dimensions, by name, of each argument that needs the copy kernel. `out` is required."""
    tensors = {name: getattr(arguments, name) for name in MATRIX_NAMES}
    return {name: _view_as_batch(tensor) for name, tensor in tensors.items() if not _has_aligned_rows(tensor)}


def make_moe_problem(signature: MoeSignature, arguments: MoeArguments) -> MoeProblem:
    """`arguments` need no copy, and include `out`."""

    def describe_weights(w: torch.Tensor, scale: ScaleLike, granularity: ScaleGranularity, bias: Any) -> ExpertWeights:
        scale, kind = view_expert_scale(scale, granularity, w)
        return ExpertWeights(
            views.get_matrix_layout(w),
            views.get_scale_layout(kind, scale),
            None if bias is None else get_dtype_name(bias.dtype),
            views.get_broadcast_layout(None if bias is None else bias.reshape(bias.shape[0], 1, bias.shape[1])),
        )

    x, w_gate_up, w_down, gate_up_scale, down_scale, topk_weights, topk_ids, *biases, expert_map, out = arguments
    assert out is not None
    return MoeProblem(
        *signature[:5],
        weights=(
            describe_weights(w_gate_up, gate_up_scale, signature.gate_up_granularity, biases[0]),
            describe_weights(w_down, down_scale, signature.down_granularity, biases[1]),
        ),
        x_row_stride=_get_layout(x).row_stride,
        out_row_stride=_get_layout(out).row_stride,
        x_dtype=get_dtype_name(x.dtype),
        activation=signature.activation,
        topk_weights_dtype=get_dtype_name(topk_weights.dtype),
        id_bytes=topk_ids.element_size(),
        global_experts=0 if expert_map is None else expert_map.numel(),
        expert_map_bytes=4 if expert_map is None else expert_map.element_size(),
    )


def _check_bias(name: str, bias: torch.Tensor | None, shape: tuple[int, int]) -> None:
    if bias is not None:
        check_tensor(name, bias, FLOAT_DTYPES)
        if bias.shape != shape:
            raise ValueError(f"{name} must be {list(shape)}, one row per local expert, but it is {list(bias.shape)}")


def infer_weight_granularity(name: str, scale: ScaleLike, w: torch.Tensor) -> ScaleGranularity:
    for granularity in infer_scale_granularities(name, scale, w.shape, stacked=True):
        if granularity.kind != "group":
            return granularity
    raise ValueError(f'{name} is per 1×128 group, which a weight cannot be; quantize it with per="block" or "row"')


def _view_as_batch(matrices: torch.Tensor) -> torch.Tensor:
    return matrices if matrices.dim() == 3 else matrices.reshape(1, *matrices.shape)


def _get_layout(matrices: torch.Tensor) -> Layout:
    return views.get_matrix_layout(_view_as_batch(matrices))


def _has_aligned_rows(matrices: torch.Tensor) -> bool:
    """Whether every row is a contiguous sequence of aligned 16-byte vectors."""
    layout = _get_layout(matrices)
    element_counts = (matrices.shape[-1], layout.row_stride, layout.group_stride)
    return layout.is_preshuffled or (
        layout.column_stride == 1
        and layout.alignment == VECTOR_BYTES
        and not any(count * matrices.element_size() % VECTOR_BYTES for count in element_counts)
        and (matrices.dim() == 2 or layout.row_stride <= _MAX_ROW_STRIDE)
    )
