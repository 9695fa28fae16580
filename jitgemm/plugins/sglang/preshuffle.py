"""Preshuffles block-scale weights as a model loads, unless an SGLang option needs their memory in the plain layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from sglang.srt.runtime_context import get_server_args

from jitgemm.plugins import preshuffle

# With any other value, these options offload, send or slice weights, or pass them to SGLang's own kernels.
_REQUIRED_OPTIONS = {
    "cpu_offload_gb": 0,
    "offload_group_size": -1,
    "enable_eplb": False,
    "elastic_ep_backend": None,
    "dwdp_size": 1,
    "dense_dwdp_size": None,
    "shared_experts_dwdp_size": None,
    "enable_cp_decode_attn_tp": False,
    "enable_amd_monokernel": False,
    "weight_cache_mode": "off",
    "modelexpress_config": None,
    "remote_instance_weight_loader_start_seed_via_transfer_engine": False,
}
_is_enabled = ContextVar("is_preshuffle_enabled", default=False)


@contextmanager
def enable_for_model(model_config: Any) -> Iterator[None]:
    options = get_server_args()
    token = _is_enabled.set(
        preshuffle.should_preshuffle_model(getattr(model_config, "hf_config", None))
        and options.load_format != "remote_instance"
        and all(getattr(options, name, value) == value for name, value in _REQUIRED_OPTIONS.items())
    )
    try:
        yield
    finally:
        _is_enabled.reset(token)


def preshuffle_weights(layer: Any, *names: str) -> None:
    """For weights with block scales. SGLang's models set `keep_plain_weight_layout` if they read a weight's memory."""
    if _is_enabled.get() and not getattr(layer, "keep_plain_weight_layout", False):
        for name in names:
            preshuffle.preshuffle_parameter(layer, name)
