"""Replacing a model's linear layers and stacked experts with FP8 ones."""

import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from jitgemm.nn import adoption, pretrained
from jitgemm.nn.quantized_module import QuantizedModule
from jitgemm.nn.weight_scales import check_scale_kind
from jitgemm.problem.gemm import ScaleKind
from jitgemm.tensors.formats import FLOAT_DTYPES

ModuleFilter = Callable[[str, nn.Module], bool]
SkipOption = str | Iterable[str] | ModuleFilter

_logger = logging.getLogger("jitgemm")
_PACKAGE_PREFIXES = (str(Path(__file__).parent),)
_MAX_UNCONVERTED_FRACTION = 0.1
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
_HOOK_ATTRIBUTES = (
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_is_full_backward_hook",
)


def convert(model: nn.Module, scales: ScaleKind = "row", *, skip: SkipOption = ()) -> nn.Module:
    """Replace the model's linear layers and experts with FP8 modules, in place, and return the root module.

    A layer that is already FP8 keeps its values and its scales. `skip` names the modules to leave unchanged, as in
    "lm_head" or "layers.0" or "*_proj", or is a function of a module's name and the module.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    check_scale_kind(scales)
    is_skipped, is_excluded = build_skip_filter(model, skip), pretrained.build_checkpoint_filter(model)
    selected = select_modules(model, lambda name, module: is_skipped(name, module) or is_excluded(name, module))

    # Adoption can fail, so it runs before the model is modified.
    dtype = _find_compute_dtype(model)
    adopted = {names[0]: _adopt_named_module(model, names[0], scales, dtype) for names in selected}
    # By name, so that each 16-bit weight is freed as soon as its module is replaced.
    for names in selected:
        replacement = adopted[names[0]] or adoption.quantize_module(model.get_submodule(names[0]), scales)
        model = replace_module(model, names, replacement)

    disable_fused_encoder_paths(model)
    if any(adopted.values()) and not any(map(adoption.is_adoptable, model.modules())):
        pretrained.remove_decompression_hooks(model)
    warn_about_unconverted_weights(model)
    return model


def build_skip_filter(model: nn.Module, skip: SkipOption) -> ModuleFilter:
    def matches_pattern(name: str, pattern: str) -> bool:
        return f".{pattern}." in f".{name}." or fnmatchcase(f".{name}.", f"*.{pattern}.*")

    if callable(skip):
        return skip
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must be names or a function of a name and a module, but it holds {pattern!r}")
        if not any(matches_pattern(name, pattern) for name in names):
            raise ValueError(f"skip has {pattern!r}, which names no module; see model.named_modules()")
    return lambda name, _: any(matches_pattern(name, pattern) for pattern in patterns)


def select_modules(model: nn.Module, is_skipped: ModuleFilter, include_routers: bool = False) -> list[list[str]]:
    """Return all the names of each module to replace."""
    module_names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        module_names[module].append(name)
    owner_counts = Counter(id(tensor) for module in module_names for tensor in module.parameters(recurse=False))
    exclusions = dict.fromkeys(_list_adapter_modules(model), "it is an adapter")
    for parent in module_names:
        if isinstance(parent, nn.MultiheadAttention):
            exclusions[parent.out_proj] = "MultiheadAttention reads its weight and never calls it"
        elif hasattr(parent, "experts") and not include_routers:
            routers = (child for name, child in parent.named_children() if name in _ROUTER_NAMES)
            exclusions |= dict.fromkeys(routers, "it routes tokens to experts")

    def find_exclusion_reason(module: nn.Module) -> str | None:
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            return "Accelerate has offloaded its weight; convert the model first"
        if adoption.is_adoptable(module):
            return None
        if any(owner_counts[id(getattr(module, name, None))] > 1 for name in adoption.get_weight_names(module)):
            return "its weight is tied to another module's"
        return exclusions.get(module) or adoption.find_unsupported_reason(module)

    selected = []
    for module, names in module_names.items():
        is_candidate = adoption.get_weight_names(module) and not isinstance(module, QuantizedModule)
        if not is_candidate:
            continue
        is_named = any(is_skipped(name, module) for name in names)
        if reason := "skip, its model or its checkpoint excludes it" if is_named else find_exclusion_reason(module):
            _logger.info("%s is not converted: %s", names[0] or "the layer", reason)
        else:
            selected.append(names)
    return selected


def replace_module(model: nn.Module, names: list[str], replacement: nn.Module) -> nn.Module:
    """Set `replacement` at each of `names`, with the hooks of the module that it replaces. Return the root."""
    source = model.get_submodule(names[0])
    for attribute in _HOOK_ATTRIBUTES:
        setattr(replacement, attribute, getattr(source, attribute))  # shared, so that handles still remove hooks
    weights = ((getattr(source, name), getattr(replacement, name)) for name in adoption.get_weight_names(source))
    for original, converted in ((source, replacement), *weights):
        if getattr(original, "_is_hf_initialized", False):  # without it, Transformers would initialize the weight again
            vars(converted)["_is_hf_initialized"] = True
    if hook := getattr(source, "_hf_hook", None):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(replacement, hook)
    replacement.train(source.training)
    if names == [""]:
        return replacement
    for name in names:
        model.set_submodule(name, replacement)
    return model


def disable_fused_encoder_paths(model: nn.Module) -> None:
    """Torch's encoder would pass dequantized weights to one fused kernel, and never call the layers."""
    for parent in model.modules():
        is_encoder = isinstance(parent, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(isinstance(module, QuantizedModule) for module in parent.modules()):
            if isinstance(parent, nn.TransformerEncoder):
                parent.use_nested_tensor = False
            else:
                parent.activation_relu_or_gelu = 0  # type: ignore[assignment]


def warn_about_unconverted_weights(model: nn.Module, ignored: Iterable[nn.Module] = ()) -> None:
    """Adapters and embedding tables, also those that a linear layer shares, do not count."""
    ignored = {*ignored, *_list_adapter_modules(model)}
    embedding_ids = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    converted_count, unconverted_counts = 0, Counter[str]()
    for name, module in model.named_modules():
        weights = [] if module in ignored else _list_weights(name, module)
        count = sum(weight.numel() for weight in weights if id(weight) not in embedding_ids)
        if isinstance(module, QuantizedModule):
            converted_count += count
        elif count:
            unconverted_counts[name] = count

    hint = 'the "jitgemm" logger gives reasons at level INFO'
    if not any(isinstance(module, QuantizedModule) for module in model.modules()):
        warnings.warn(f"jitgemm converted no layer; {hint}", skip_file_prefixes=_PACKAGE_PREFIXES)
    elif (count := unconverted_counts.total()) > _MAX_UNCONVERTED_FRACTION * (converted_count + count):
        warnings.warn(
            f"jitgemm left {count / (converted_count + count):.0%} of the linear and expert weights unconverted, "
            f"the largest in {unconverted_counts.most_common(1)[0][0]}; {hint}",
            skip_file_prefixes=_PACKAGE_PREFIXES,
        )


def _list_weights(name: str, module: nn.Module) -> list[Any]:
    """Includes the weights of experts modules that `convert` does not support."""
    if weight_names := adoption.get_weight_names(module):
        weights = [getattr(module, weight_name, None) for weight_name in weight_names]
        return [weight for weight in weights if weight is not None and not nn.parameter.is_lazy(weight)]
    is_experts = "expert" in type(module).__name__.lower() or name.endswith("experts")
    return [weight for weight in module.parameters(recurse=False) if is_experts and weight.dim() > 1]


def _list_adapter_modules(model: nn.Module) -> list[nn.Module]:
    """PEFT lists the trainable children of each wrapper in `adapter_layer_names`."""
    containers = (
        parent._modules.get(name)
        for parent in model.modules()
        for name in (*getattr(parent, "adapter_layer_names", ()), "prompt_encoder")
    )
    return [module for container in containers if container is not None for module in container.modules()]


def _adopt_named_module(model: nn.Module, name: str, scales: ScaleKind, dtype: torch.dtype) -> nn.Module | None:
    module = model.get_submodule(name)
    try:
        return adoption.adopt_module(module, scales, dtype) if adoption.is_adoptable(module) else None
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot convert {name or 'the layer'}: {error}. skip= leaves it unchanged") from None


def _find_compute_dtype(model: nn.Module) -> torch.dtype:
    """For adopted weights, whose own dtype is FP8."""
    dtypes = (parameter.dtype for name, parameter in model.named_parameters() if "_scale" not in name)
    return next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), torch.bfloat16)
