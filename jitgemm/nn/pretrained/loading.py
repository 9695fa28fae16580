"""Loading a checkpoint through a Transformers quantizer that builds jitgemm's modules.

Every checkpoint is presented as unquantized, so Transformers reads one parameter at a time, casts it to the compute
dtype (which is exact for FP8 data) and passes it to `_WeightLoader`.
"""

import copy
import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.base import SequentialLlama4TextExperts, get_keys_to_not_convert
from transformers.utils.quantization_config import QuantizationConfigMixin

from jitgemm.nn import adoption, checkpoints, conversion
from jitgemm.nn.linear import Linear
from jitgemm.nn.pretrained import configs, saving
from jitgemm.nn.pretrained.stored_weights import StoredWeight, find_stored_weights, read_headers
from jitgemm.nn.weight_scales import check_scale_kind, quantize_weight
from jitgemm.problem.gemm import ScaleKind
from jitgemm.tensors.formats import FNUZ
from jitgemm.tensors.scales import get_quantized_scale_shape

_METHOD = "jitgemm"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SCALE_KEY_PATTERN = r"(_scale|_scale_inv|_scale_ub|_zero_point|\.scale)$"


def load_model(name_or_path: Any, scales: ScaleKind | None, skip: Any, options: dict[str, Any]) -> Any:
    check_scale_kind(scales := "row" if scales is None else scales)
    if "quantization_config" in options:
        raise TypeError("load_pretrained takes no quantization_config; use scales= and skip=")
    config, options = _load_config(name_or_path, options)
    quantization = configs.get_quantization_config(config)
    for section in configs.list_config_sections(config):
        vars(section).pop("quantization_config", None)
    request = _LoadRequest(str(name_or_path), quantization, scales, skip, options.get("key_mapping"))
    if quantization:
        request.validate(configs.check_quantization_config, quantization)

    returns_loading_info = options.pop("output_loading_info", False)
    model, loading_info = _find_model_class(config, options).from_pretrained(
        name_or_path, config=config, quantization_config=request, output_loading_info=True, **options
    )
    if quantization and (missing_keys := sorted(loading_info["missing_keys"])):
        raise ValueError(f"cannot load {name_or_path}: it has no tensor that jitgemm can use for {missing_keys[0]}")
    conversion.warn_about_unconverted_weights(model, model.hf_quantizer.ignored_modules)
    _remove_quantizer(model)
    if quantization and saving.list_quantized_modules(model):
        model.config.quantization_config = quantization  # for `convert`; saving writes a new one
    return (model, loading_info) if returns_loading_info else model


def _load_config(name_or_path: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config with the options that override its fields applied, and the other options."""
    options = dict(options)
    config = options.pop("config", name_or_path)
    if isinstance(config, transformers.PreTrainedConfig):
        return copy.deepcopy(config), options
    hub_options = {name: options[name] for name in (*_HUB_OPTIONS, "trust_remote_code") if name in options}
    config = transformers.AutoConfig.from_pretrained(config, **hub_options)
    reserved_names = {
        "dtype",
        "torch_dtype",
        *inspect.signature(transformers.PreTrainedModel.from_pretrained).parameters,
    }
    config.update({name: options.pop(name) for name in options.keys() - reserved_names if hasattr(config, name)})
    return config, options


def _find_model_class(config: Any, options: dict[str, Any]) -> Any:
    if not (options.get("trust_remote_code") and hasattr(config, "auto_map")):
        for name in config.architectures or ():
            if hasattr(transformers, name):
                return getattr(transformers, name)
    return transformers.AutoModelForCausalLM


def _remove_quantizer(model: Any) -> None:
    """Match the result of `convert`. Transformers forbids casts of a model that is marked as quantized."""
    for name in ("hf_quantizer", "quantization_method", "is_quantized", "_weight_conversions"):
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)


@register_quantization_config(_METHOD)
class _LoadRequest(QuantizationConfigMixin):
    """The arguments of `load_pretrained`."""

    def __init__(self, name: str, quantization: dict[str, Any], scales: ScaleKind, skip: Any, key_mapping: Any) -> None:
        self.quant_method = _METHOD  # type: ignore[assignment]
        self.name, self.quantization, self.scales, self.key_mapping = name, quantization, scales, key_mapping
        self.skip = skip if callable(skip) or isinstance(skip, str) else list(skip)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def validate(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load {self.name}: {error}") from None


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: _LoadRequest
    is_trainable = True

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        return False

    def get_quantize_ops(self) -> "_WeightLoader":
        return _WeightLoader(self)

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return param_name in self.stored_weights or param_name in self.quantized_names

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if param_name in self.quantized_names else param.element_size()

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        request, self.checkpoint_paths = self.quantization_config, set(map(Path, checkpoint_files))
        if request.quantization.get("quant_method") == "compressed-tensors":
            _split_llama4_experts(model)
        with ExitStack() as open_files, torch.device("cpu"):
            headers = read_headers(checkpoint_files, open_files)
            self.stored_weights = request.validate(find_stored_weights, model, headers, request.key_mapping)
        if request.quantization and not self.stored_weights:
            raise ValueError(f"cannot load {request.name}: it has a quantization_config, but no FP8 weights")
        if self.stored_weights:
            ignored_keys = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored_keys, _SCALE_KEY_PATTERN}

        self.extension = vars(model.config).pop(configs.EXTENSION_KEY, {})
        self.quantized_names: set[str] = set()
        self.input_scales: dict[str, dict[str, Tensor]] = {}
        self.state_dict_hooks = ExitStack()
        for names, kind in self._select_modules(model):
            module = adoption.quantize_module(model.get_submodule(names[0]), kind)
            conversion.replace_module(model, names, module)
            # Transformers casts each stored tensor to the dtype that it finds in the state dict.
            self.state_dict_hooks.enter_context(saving.dequantize_state_dict(module))
            for name in names:
                self.quantized_names.update(f"{name}.{weight_name}" for weight_name in module.weight_names)
                self.input_scales[name] = self._find_input_scales(name) if isinstance(module, Linear) else {}
                for scale_name, scale in self.input_scales[name].items():
                    module.set_frozen_parameter(scale_name, scale.to("meta"))

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        self.state_dict_hooks.close()
        conversion.disable_fused_encoder_paths(model)
        if "disk" in getattr(model, "hf_device_map", {}).values():
            self._write_offloaded_weights(model)
        return model

    def _write_offloaded_weights(self, model: Any) -> None:
        """Transformers offloads a weight to disk by referring to the checkpoint's tensor, which is not converted."""
        from accelerate.utils import offload_weight

        hooks = (module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook"))
        store = next(hook.weights_map.dataset for hook in hooks if getattr(hook, "weights_map", None) is not None)
        for key in self.quantized_names | self.stored_weights.keys():
            if Path(store.index.get(key, {}).get("safetensors_file", "")) in self.checkpoint_paths:
                if store.save_folder is None:
                    raise ValueError("device_map puts FP8 weights on disk, which requires offload_folder")
                values = store[key].to(model.get_parameter(key).dtype)
                for name, tensor in _WeightLoader(self).convert({key: values}, model).items():
                    offload_weight(tensor, name, store.save_folder, store.index)

    def _select_modules(self, model: Any) -> list[tuple[list[str], ScaleKind]]:
        """An FP8 weight whose module is not selected is dequantized."""
        request, requested_kinds = self.quantization_config, self.extension.get("dequantized_modules", {})
        is_prequantized = bool(self.stored_weights)
        modules = dict(model.named_modules())
        if is_prequantized:
            quantized_names = {*requested_kinds, *(key.rpartition(".")[0] for key in self.stored_weights)}
            self.ignored_modules = {module for name, module in modules.items() if name not in quantized_names}
        else:
            default_skips = [modules[name] for name in get_keys_to_not_convert(model) if name in modules]
            requested_modules = {modules.get(name) for name in requested_kinds}
            self.ignored_modules = {*default_skips, *configs.list_fp32_modules(model)} - requested_modules
        # Weights are tied only after they have loaded.
        tied_names = {key.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for key in pair}
        is_skipped = conversion.build_skip_filter(model, request.skip)

        def is_excluded(name: str, module: nn.Module) -> bool:
            return name in tied_names or module in self.ignored_modules or is_skipped(name, module)

        def find_scale_kind(name: str) -> ScaleKind | None:
            if not is_prequantized or name in requested_kinds:
                return requested_kinds.get(name, request.scales)
            kinds = {
                _find_stored_kind(modules[name], weight_name, self.stored_weights.get(f"{name}.{weight_name}"))
                for weight_name in adoption.get_weight_names(modules[name])
            }
            return None if None in kinds else "block" if "block" in kinds else kinds.pop()

        selected = conversion.select_modules(model, is_excluded, include_routers=is_prequantized)
        return [(names, kind) for names in selected if (kind := find_scale_kind(names[0]))]

    def _find_input_scales(self, name: str) -> dict[str, Tensor]:
        stored = self.stored_weights.get(f"{name}.weight")
        if stored and "input_scale" in stored.input_scales:
            return {"input_scale": stored.input_scales["input_scale"] / (2 if stored.dtype == FNUZ else 1)}
        default_upper_bound = self.quantization_config.quantization.get("activation_scale_ub")  # FBGEMM's
        if upper_bound := self.extension.get("input_scale_ub", {}).get(name, default_upper_bound):
            return {"input_scale_ub": torch.tensor(upper_bound, dtype=torch.float32, device="cpu")}
        return stored.input_scales if stored else {}


def _split_llama4_experts(model: Any) -> None:
    """Their compressed-tensors checkpoints hold a linear layer for each expert, which Transformers does not stack."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Llama4TextExperts":
            model.set_submodule(name, SequentialLlama4TextExperts(model.config.get_text_config()))


def _find_stored_kind(module: nn.Module, name: str, stored: StoredWeight | None) -> ScaleKind | None:
    """Return the kind of the stored scales, or None if no kernel supports their layout."""
    if stored is None:
        return None
    scale, weight = stored.scale, getattr(module, name)
    if getattr(module, "is_transposed", False):
        scale, weight = scale.mT, weight.mT
    if scale.shape[-2:] == (1, 1):
        return "tensor" if weight.dim() == 2 else "row"
    kinds: tuple[ScaleKind, ...] = ("row", "block")
    return next((kind for kind in kinds if scale.shape == get_quantized_scale_shape(kind, weight.shape)), None)


class _WeightLoader(ConversionOps):
    def __init__(self, quantizer: _Quantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any = None, **options: Any) -> dict[str, Tensor]:  # type: ignore[override]
        result: dict[str, Tensor] = {}
        for key, value in input_dict.items():
            values = value[0] if isinstance(value, list) else value
            stored = self.quantizer.stored_weights.get(key)
            if values.shape != (shape := model.get_parameter(key).shape):
                raise ValueError(f"{key} has shape {list(values.shape)}, but the model's is {list(shape)}")
            if key in self.quantizer.quantized_names:
                result |= self._quantize_weight(model, key, values, stored)
            else:
                result[key] = stored.dequantize(values) if stored else values
        return result

    def _quantize_weight(self, model: Any, key: str, values: Tensor, stored: StoredWeight | None) -> dict[str, Tensor]:
        module_name = key.rpartition(".")[0]
        module = model.get_submodule(module_name)
        if stored is None:
            data, scale = quantize_weight(values, module.scales, module.is_transposed)
        else:
            shape = model.get_parameter(f"{key}_scale").shape
            scale = stored.scale.expand(shape).contiguous() if shape else stored.scale.reshape(())
            data, scale = checkpoints.convert_to_e4m3fn(values.to(stored.dtype), scale)
        input_scales = self.quantizer.input_scales[module_name].items()
        tensors = {key: data, f"{key}_scale": scale} | {f"{module_name}.{name}": value for name, value in input_scales}
        return {name: tensor.to(values.device).contiguous() for name, tensor in tensors.items()}
