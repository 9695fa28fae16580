"""What both adapters share. Each `find_*_reason` returns None, or the reason why a layer cannot run on jitgemm."""

from collections.abc import Sequence

import torch

from jitgemm import settings
from jitgemm.errors import DeviceError
from jitgemm.problem.gemm import SCALE_BLOCK
from jitgemm.problem.moe import check_moe_limits
from jitgemm.tensors.devices import get_device_context

SWIGLU_LIMIT, SWIGLU_ALPHA = 7.0, 1.702  # of fused_moe's "swigluoai" activations


def enable_batch_invariance() -> None:
    """The setting is process-wide, as the engines' own are. Call this before `prepare`, which follows it."""
    if not settings.get_settings().batch_invariant:
        settings.configure(batch_invariant=True)


def find_device_reason(device: torch.device) -> str | None:
    try:
        get_device_context(device)
    except DeviceError as error:
        return str(error)
    return None


def find_block_shape_reason(block_shape: Sequence[int] | None) -> str | None:
    if block_shape is None or tuple(block_shape) == (SCALE_BLOCK, SCALE_BLOCK):
        return None
    return f"the scale blocks are {'×'.join(map(str, block_shape))}, not {SCALE_BLOCK}×{SCALE_BLOCK}"


def find_experts_reason(
    dtype: torch.dtype, expert_count: int, top_k: int, hidden_size: int, inner_size: int, has_block_scales: bool
) -> str | None:
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the activations are {dtype}, not bf16 or fp16"
    if has_block_scales and inner_size % SCALE_BLOCK:  # the engines then start a new block at the first up row
        return f"a rank's intermediate size {inner_size} is not a multiple of {SCALE_BLOCK}"
    try:
        check_moe_limits(1, expert_count, top_k, hidden_size, inner_size)
    except ValueError as error:
        return str(error).partition(";")[0]
    return None
