"""Reading a checkpoint's `quantization_config`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from jitgemm.nn import adoption
from jitgemm.problem.gemm import SCALE_BLOCK

# The entry of a model's config for what the standard formats cannot express. Other libraries ignore it.
EXTENSION_KEY = "jitgemm"

_METHODS = ("fp8", "compressed-tensors", "fbgemm_fp8", "quark")
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude")
_SCHEME_KEYS = ("weights", "weight")  # of compressed-tensors and Quark


def list_config_sections(config: Any) -> list[Any]:
    """Return the configs in which Transformers looks for a `quantization_config`."""
    return [config, config.get_text_config(decoder=True)]


def get_quantization_config(config: Any) -> dict[str, Any]:
    for section in list_config_sections(config):
        if quantization := getattr(section, "quantization_config", None):
            return quantization if isinstance(quantization, dict) else quantization.to_dict()
    return {}


def check_quantization_config(quantization: dict[str, Any]) -> None:
    method = quantization.get("quant_method")
    if method not in _METHODS:
        raise ValueError(f"its quant_method is {method!r}; the supported ones are {', '.join(_METHODS)}")
    if quantization.get("expert_dtype", "fp8") != "fp8":
        raise ValueError(f"its expert_dtype is {quantization['expert_dtype']!r}, and only FP8 is supported")
    if quantization.get("transform_config"):
        raise ValueError("it has a transform_config, whose rotations jitgemm does not apply")
    if (sparse_format := (quantization.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"its sparsity format is {sparse_format!r}, and only dense weights are supported")
    _check_block_size(quantization.get("weight_block_size"))
    for scheme in _list_weight_schemes(quantization):
        dtype = scheme.get("dtype") or f"{scheme.get('type')}{scheme.get('num_bits')}"
        if dtype not in ("float8", "fp8_e4m3"):
            raise ValueError(f"its {method} weights are {dtype}, and only FP8 e4m3 is supported")
        strategy = str(scheme.get("strategy") or scheme.get("qscheme"))
        if "group" in strategy:
            raise ValueError(f"its weight strategy is {strategy!r}; scales must be per tensor, channel or block")
        _check_block_size(scheme.get("block_structure") or scheme.get("block_size"))


def _check_block_size(block_size: Any) -> None:
    if block_size and re.findall(r"\d+", str(block_size)) != [str(SCALE_BLOCK)] * 2:  # a list, or text like "128x128"
        raise ValueError(f"its scale blocks are {block_size}, and only 128×128 is supported")


def _list_weight_schemes(section: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for key, value in section.items():
        if key in _SCHEME_KEYS and value:
            yield from value if isinstance(value, list) else [value]
        elif isinstance(value, dict):
            yield from _list_weight_schemes(value)


def list_fp32_modules(model: Any) -> list[nn.Module]:
    """Return the modules that the model's class lists in `_keep_in_fp32_modules`."""
    patterns = getattr(model, "_keep_in_fp32_modules", None) or ()
    return [module for name, module in model.named_modules() if any(_matches_pattern(name, item) for item in patterns)]


def list_unquantized_modules(model: Any) -> list[nn.Module]:
    """Return the modules that the model's class keeps in fp32, and those that its FP8 checkpoint left in 16 bits."""
    excluded = set(list_fp32_modules(model))
    if quantization := get_quantization_config(model.config) or _read_stored_quantization_config(model):
        patterns = [pattern for key in _EXCLUSION_KEYS for pattern in quantization.get(key) or ()]
        renamings = get_model_conversion_mapping(model)
        patterns += [_rename_module(pattern, renamings) for pattern in patterns if not pattern.startswith("re:")]
        dequantized_names = getattr(model.config, EXTENSION_KEY, {}).get("dequantized_modules", {})
        excluded.add(model.get_output_embeddings())  # quantizers leave it in 16 bits without listing it
        for name, module in model.named_modules():
            name = name.replace(".base_layer", "")  # of a PEFT wrapper
            if adoption.get_weight_names(module) and name not in dequantized_names:
                excluded.update(module for pattern in patterns if _matches_pattern(name, pattern))
    return [module for module in model.modules() if module in excluded and not adoption.is_adoptable(module)]


def _read_stored_quantization_config(model: Any) -> dict[str, Any]:
    """Transformers deletes the model's copy when it dequantizes a checkpoint, as it does without a GPU."""
    with suppress(OSError, ValueError):
        if model.config.name_or_path:
            stored = PreTrainedConfig.get_config_dict(model.config.name_or_path, local_files_only=True)[0]
            return stored.get("quantization_config") or stored.get("text_config", {}).get("quantization_config") or {}
    return {}


def _rename_module(stored_name: str, renamings: list[Any]) -> str:
    name = f"{stored_name}.weight"
    for renaming in renamings:
        name = renaming.rename_source_key(name)[0]
    return name.rpartition(".")[0]


def _matches_pattern(name: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), name) is not None
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
