"""Reads the weights' scale kinds from a checkpoint's `quantization_config`."""

import re
from collections.abc import Iterator
from typing import Any

from jitgemm.problem.gemm import SCALE_BLOCK

_SCALE_KIND_BY_METHOD = {"fp8": "tensor", "fbgemm_fp8": "row"}
_SCHEME_KEYS = ("weights", "weight")  # of compressed-tensors and AMD Quark, once for each group of layers


def list_scale_kinds(quantization: dict[str, Any]) -> list[str]:
    """The scale kinds of all layers. An unknown scheme selects both scale formats, to avoid a cache miss."""
    if not quantization:
        return ["row"]
    if _has_block_scales(quantization):
        return ["block"]
    if kind := _SCALE_KIND_BY_METHOD.get(str(quantization.get("quant_method"))):
        return [kind]
    return sorted(
        {_get_scale_kind(scheme) for scheme in _find_weight_schemes(quantization) if _is_fp8_scheme(scheme)}
    ) or ["block", "row"]


def _find_weight_schemes(quantization: dict[str, Any]) -> Iterator[dict[str, Any]]:
    sections = [quantization]
    while sections:
        for key, value in sections.pop().items():
            if isinstance(value, dict) and key in _SCHEME_KEYS:
                yield value
            elif isinstance(value, dict):
                sections.append(value)


def _is_fp8_scheme(scheme: dict[str, Any]) -> bool:
    """False for the INT4, INT8 and FP4 layers of a mixed-precision checkpoint, which jitgemm does not run."""
    if dtype := scheme.get("dtype"):  # AMD Quark
        return str(dtype).lower().startswith("fp8")
    return str(scheme.get("type", "float")).lower() == "float" and str(scheme.get("num_bits", 8)) in ("8", "8.0")


def _get_scale_kind(scheme: dict[str, Any]) -> str:
    if _has_block_scales(scheme):
        return "block"
    strategy = str(scheme.get("strategy") or scheme.get("qscheme")).removeprefix("per_")
    return strategy if strategy in ("block", "tensor") else "row"


def _has_block_scales(scheme: dict[str, Any]) -> bool:
    block_size = scheme.get("weight_block_size") or scheme.get("block_structure") or scheme.get("block_size")
    sizes = re.findall(r"\d+(?:\.\d+)?", str(block_size))  # a list, or text such as "128x128"
    if block_size and list(map(float, sizes)) != [SCALE_BLOCK] * 2:
        raise ValueError(f"its scale blocks are {block_size}; jitgemm's are {SCALE_BLOCK}×{SCALE_BLOCK}")
    return bool(block_size)
