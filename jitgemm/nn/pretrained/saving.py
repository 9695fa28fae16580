"""Saving a converted model as a checkpoint that loads without jitgemm."""

import inspect
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jitgemm.nn import adoption
from jitgemm.nn.experts import Experts
from jitgemm.nn.linear import Linear
from jitgemm.nn.quantized_module import QuantizedModule
from jitgemm.nn.weight_scales import dequantize_weight, infer_scale_layout
from jitgemm.problem.gemm import SCALE_BLOCK, ScaleKind
from jitgemm.tensors.formats import FN
from jitgemm.tensors.scales import get_quantized_scale_shape

StateDict = dict[str, Tensor]
Scheme = tuple[ScaleKind, bool]  # the kind of weight scales, and whether the input scale is static

_TASK_HEAD_NAMES = ("lm_head", "score", "classifier")
# For each directory that holds an FP8 checkpoint: the model's config, and the entries that were added to its file.
_saved_configs: dict[Path, tuple[weakref.ref[Any], dict[str, Any]]] = {}


def list_quantized_modules(model: nn.Module) -> dict[str, QuantizedModule]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, QuantizedModule)}


@contextmanager
def dequantize_state_dict(module: QuantizedModule) -> Iterator[None]:
    """Within the context, the module's state dict is that of the unquantized module."""

    def dequantize_entries(module: QuantizedModule, state: StateDict, prefix: str, metadata: Any) -> None:
        _dequantize_module(module, state, prefix)

    with module.register_state_dict_post_hook(dequantize_entries):
        yield


def _dequantize_module(module: QuantizedModule, state: StateDict, prefix: str) -> None:
    for name in module.weight_names:
        data, scale = state[prefix + name], state.pop(f"{prefix}{name}_scale")
        if data.dtype == FN:
            values = dequantize_weight(data, scale, getattr(module, name).dtype)
            state[prefix + name] = values if values.is_meta else values.cpu()
    for name in ("input_scale", "input_scale_ub"):
        state.pop(prefix + name, None)


def save_dequantized_model(save: Callable[..., Any], model: nn.Module, *arguments: Any, **options: Any) -> Any:
    """For Diffusers, which has no FP8 format that loads without another library."""
    with ExitStack() as contexts:
        for module in set(list_quantized_modules(model).values()):
            contexts.enter_context(dequantize_state_dict(module))
        return save(model, *arguments, **options)


def save_adapter(save: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    """PEFT may store the output layer's weight with the adapter, and an unquantized model would ignore its scales."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    head_modules = set(head.modules()) if isinstance(head, nn.Module) else set()
    with ExitStack() as contexts:
        for name, module in list_quantized_modules(model).items():
            if module not in head_modules:
                continue
            if options.get("state_dict") is None:
                contexts.enter_context(dequantize_state_dict(module))
            elif f"{name}.weight_scale" in options["state_dict"]:
                options["state_dict"] = dict(options["state_dict"])
                _dequantize_module(module, options["state_dict"], f"{name}.")
        return save(model, *arguments, **options)


def save_config(save: Callable[..., Any], config: Any, save_directory: Any, *arguments: Any, **options: Any) -> Any:
    """Saving the config again over its model's checkpoint must not remove the `quantization_config` from the file."""
    from jitgemm.nn.pretrained.configs import list_config_sections

    reference, entries = _saved_configs.get(Path(save_directory).resolve(), (None, {}))
    with ExitStack() as contexts:
        if reference is not None and reference() is config:
            for section in list_config_sections(config):
                contexts.enter_context(_override_attributes(section, quantization_config=None))
            contexts.enter_context(_override_attributes(config, **entries))
        return save(config, save_directory, *arguments, **options)


def save_transformers_model(
    save: Callable[..., Any], model: Any, save_directory: Any, *arguments: Any, **options: Any
) -> Any:
    from jitgemm.nn.pretrained.configs import EXTENSION_KEY

    directory, arguments = Path(save_directory).resolve(), (save_directory, *arguments)
    if not list_quantized_modules(model):
        _saved_configs.pop(directory, None)
        return save(model, *arguments, **options)
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        return save_adapter(save, model, *arguments, **options)
    for name, module in model.named_modules():
        if adoption.is_adoptable(module):
            raise ValueError(f"{name} is another library's FP8 module; convert it too before save_pretrained")
    call = inspect.signature(save).bind(model, *arguments, **options)
    # The default layout is written: the conversions recorded at load time may include another quantizer's.
    with _override_attributes(model, _weight_conversions=None):
        state, quantization, extension = _build_checkpoint(model, call.arguments.get("state_dict"))
    call.arguments |= {"state_dict": state, "save_original_format": False}  # the names are the stored ones already
    entries = {"quantization_config": quantization, EXTENSION_KEY: extension if any(extension.values()) else None}
    _saved_configs[directory] = weakref.ref(model.config), entries  # `save_config` writes them
    with _override_attributes(model, hf_quantizer=None, hf_device_map=None):
        return save(*call.args, **call.kwargs)


@contextmanager
def _override_attributes(target: Any, **overrides: Any) -> Iterator[None]:
    """An override of None removes the attribute."""
    attributes = vars(target)
    originals = {name: attributes.pop(name) for name in overrides if name in attributes}
    attributes.update({name: value for name, value in overrides.items() if value is not None})
    try:
        yield
    finally:
        for name in overrides:
            attributes.pop(name, None)
        attributes.update(originals)


def _build_checkpoint(model: Any, state: StateDict | None) -> tuple[StateDict, dict[str, Any] | None, dict[str, Any]]:
    """Return the tensors by their stored names, the quantization config, and jitgemm's own config entry."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    state = remove_tied_weights_from_state_dict(dict(model.state_dict() if state is None else state), model)
    _load_offloaded_tensors(model, state)
    modules = list_quantized_modules(model)
    for key in (f"{name}.{weight_name}" for name, module in modules.items() for weight_name in module.weight_names):
        state[key] = getattr(state.get(key), "fp8_data", state.get(key))  # type: ignore[assignment]
        if getattr(state[key], "dtype", None) != FN or f"{key}_scale" not in state:
            raise ValueError(f"state_dict must hold {key} as e4m3fn with {key}_scale, as model.state_dict() does")
    uses_block_format = _select_block_format(model, modules, state)
    scale_suffix = "_scale_inv" if uses_block_format else "_scale"

    stored: StateDict = {}
    schemes: dict[str, Scheme] = {}
    extension: dict[str, Any] = {"dequantized_modules": {}, "input_scale_ub": {}}
    for name, module in modules.items():
        if (upper_bound := state.pop(f"{name}.input_scale_ub", None)) is not None:
            extension["input_scale_ub"][name] = upper_bound.item()
        matrices = _split_into_matrices(model, name, module, state, uses_block_format)
        if matrices is None or _is_dequantized_head(model, module):
            _dequantize_module(module, state, f"{name}.")
            extension["dequantized_modules"][name] = module.scales
            continue
        for weight_name in module.weight_names:
            del state[f"{name}.{weight_name}"], state[f"{name}.{weight_name}_scale"]
        input_scale = state.pop(f"{name}.input_scale", None)
        for key, (data, scale) in matrices.items():
            stored |= {key: data, key + scale_suffix: scale.reshape(1) if scale.dim() == 0 else scale}
            if input_scale is not None:
                stored[key.removesuffix("weight") + "input_scale"] = input_scale.reshape(1)
        schemes[name] = (_get_scale_kind(module), input_scale is not None)
        if isinstance(module, Experts):  # vLLM and SGLang look up the scheme by the name of one expert's projection
            schemes[rf"re:{re.escape(next(iter(matrices)).rsplit('.', 3)[0])}\..*"] = schemes[name]

    unquantized_names = [
        name for name, module in model.named_modules() if name not in schemes and _is_quantizable(module)
    ]
    if schemes and not uses_block_format:
        unquantized_names += _split_llama4_experts(model, state)
        unquantized_names += [_toggle_base_model_prefix(model, name) for name in unquantized_names]
    stored |= revert_weight_conversion(model, state)
    if not schemes:
        return stored, None, extension
    # A class for another task may load the checkpoint, and add a head that has no scales in it.
    listed_names = {*unquantized_names, *(name.rpartition(".")[2] for name in schemes)}
    unquantized_names += [name for name in _TASK_HEAD_NAMES if name not in listed_names]
    if uses_block_format:
        return stored, _build_block_config(unquantized_names), extension
    unquantized_names = [name for name in unquantized_names if name not in schemes]
    return stored, _build_compressed_tensors_config(schemes, unquantized_names), extension


def _is_dequantized_head(model: Any, module: QuantizedModule) -> bool:
    """vLLM and SGLang load the output head in 16 bits. A static input scale can only be stored with an FP8 weight."""
    return module is model.get_output_embeddings() and getattr(module, "input_scale", None) is None


def _toggle_base_model_prefix(model: Any, name: str) -> str:
    """Return the name that a module has in the base model if `model` has a head, and the reverse."""
    prefix = f"{model.base_model_prefix}."
    return name.removeprefix(prefix) if name.startswith(prefix) else prefix + name


def _split_llama4_experts(model: Any, state: StateDict) -> list[str]:
    """Transformers loads them from compressed-tensors only as a linear layer for each expert. Return those names."""
    weights: StateDict = {}
    for name, module in model.named_modules():
        if type(module).__name__ == "Llama4TextExperts":
            gate, up = state.pop(f"{name}.gate_up_proj").chunk(2, -1)
            stacks = {"gate_proj": gate, "up_proj": up, "down_proj": state.pop(f"{name}.down_proj")}
            for suffix, stack in stacks.items():
                weights |= {f"{name}.{index}.{suffix}": matrix.T.contiguous() for index, matrix in enumerate(stack)}
    state |= {f"{name}.weight": weight for name, weight in weights.items()}
    return list(weights)


def _load_offloaded_tensors(model: Any, state: StateDict) -> None:
    for prefix, module in model.named_modules():
        if (weights_map := getattr(getattr(module, "_hf_hook", None), "weights_map", None)) is not None:
            for name in module.state_dict():
                key = f"{prefix}.{name}".lstrip(".")
                if key in state and state[key].is_meta and (module._hf_hook.place_submodules or "." not in name):
                    state[key] = weights_map[name]


def _is_quantizable(module: nn.Module) -> bool:
    """Includes routers with only a weight parameter, which other loaders treat as linear layers."""
    return bool(adoption.get_weight_names(module)) or type(module).__name__.endswith(("Router", "Experts"))


def _get_scale_kind(module: QuantizedModule) -> ScaleKind:
    weight = getattr(module, module.weight_names[0])
    return infer_scale_layout(weight.scale, weight.shape)[0]


def _has_partial_blocks(shape: torch.Size) -> bool:
    """Without a GPU, Transformers would infer a wrong block size for such a weight in its own block format."""
    return any(size > SCALE_BLOCK and size % SCALE_BLOCK for size in shape[-2:])


def _select_block_format(model: Any, modules: dict[str, QuantizedModule], state: StateDict) -> bool:
    """Whether to write Transformers' block format, the only one in which it loads block-scaled experts."""
    experts = {name: module for name, module in modules.items() if isinstance(module, Experts)}
    if any(_split_into_matrices(model, name, module, state, True) for name, module in experts.items()):
        return True
    layers = [module for module in modules.values() if isinstance(module, Linear)]
    return bool(layers) and all(_fits_block_format(layer, layer.weight, layer.weight_scale) for layer in layers)


def _fits_block_format(module: QuantizedModule, data: Tensor, scale: Tensor) -> bool:
    is_dynamic = getattr(module, "input_scale", None) is None
    return (
        is_dynamic
        and scale.shape == get_quantized_scale_shape("block", data.shape)
        and not _has_partial_blocks(data.shape)
    )


def _split_into_matrices(
    model: Any, name: str, module: QuantizedModule, state: StateDict, uses_block_format: bool
) -> dict[str, tuple[Tensor, Tensor]] | None:
    """Return the module's data and scales by their stored names, or None if Transformers could not load them."""
    from transformers.core_model_loading import revert_weight_conversion

    kind = _get_scale_kind(module)
    if isinstance(module, Experts) and uses_block_format != (kind == "block"):
        return None
    matrices = {}
    for weight_name in module.weight_names:
        key = f"{name}.{weight_name}"
        data, scale = state[key], state[f"{key}_scale"]
        if weight_name == "gate_up_proj" and kind == "block" and data.shape[1] % (2 * SCALE_BLOCK):
            return None  # the gate and up halves share a block
        data_parts = revert_weight_conversion(model, {key: data})
        if isinstance(module, Linear):
            # A converter that does more than rename would have to be applied to the scales when they load.
            scale_parts = {part_key: scale for part_key, part in data_parts.items() if part is data}
        elif module.is_transposed:
            return None
        else:
            scale_parts = revert_weight_conversion(model, {key: scale})
        for part_key, part in data_parts.items():
            if part.dim() != 2 or not part_key.endswith(".weight") or part_key not in scale_parts:
                return None
            matrices[part_key] = part, scale_parts[part_key].reshape(get_quantized_scale_shape(kind, part.shape))
    fits_format = not uses_block_format or all(_fits_block_format(module, *pair) for pair in matrices.values())
    return matrices if fits_format else None


def _build_block_config(unquantized_names: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [SCALE_BLOCK, SCALE_BLOCK],
        "modules_to_not_convert": unquantized_names,
    }


def _build_compressed_tensors_config(schemes: dict[str, Scheme], unquantized_names: list[str]) -> dict[str, Any]:
    targets = defaultdict(list)
    for name, scheme in schemes.items():
        targets[scheme].append(name)
    groups = {}
    for index, ((kind, is_static), names) in enumerate(targets.items()):
        common_fields = {"num_bits": 8, "type": "float", "symmetric": True}
        weights: dict[str, Any] = {"strategy": "channel" if kind == "row" else kind, "dynamic": False}
        inputs: dict[str, Any] = {"strategy": "tensor" if is_static else "token", "dynamic": not is_static}
        if kind == "block":
            weights["block_structure"] = [SCALE_BLOCK, SCALE_BLOCK]
        groups[f"group_{index}"] = {
            "targets": ["Linear"] if len(targets) == 1 else names,
            "weights": common_fields | weights,
            "input_activations": common_fields | inputs,
        }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": unquantized_names,
    }
