"""Whether jitgemm can run on vLLM's current platform, and in which mode."""

import torch
from vllm import envs
from vllm.platforms import current_platform

from jitgemm.plugins import support
from jitgemm.tensors.formats import fp8_dtype


def apply_batch_invariance() -> None:
    """vLLM loads plugins before a worker's environment is final, so read its variable as each layer loads."""
    if envs.VLLM_BATCH_INVARIANT:
        support.enable_batch_invariance()


def find_platform_reason() -> str | None:
    device = torch.device(current_platform.device_type)
    if reason := support.find_device_reason(device):
        return reason
    if current_platform.fp8_dtype() != fp8_dtype(device):
        return f"vLLM quantizes to {current_platform.fp8_dtype()}, but the device multiplies {fp8_dtype(device)}"
    return None
