"""The base class of modules with FP8 weights: assignment, moves, copies and state dicts.

Two invariants hold on every target. `state_dict()` returns plain e4m3fn tensors and scales that alias those that the
forward pass reads. A weight attribute has the compute dtype, and reads and writes as real values.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from jitgemm.nn import checkpoints, e4m3fnuz
from jitgemm.nn.library_hooks import install_library_hooks
from jitgemm.nn.quantized_weight import QuantizedWeight
from jitgemm.nn.weight_scales import quantize_weight
from jitgemm.problem.gemm import ScaleKind
from jitgemm.tensors.formats import FLOAT_DTYPES, FN, FNUZ, FP8_DTYPES, check_tensor
from jitgemm.tensors.preshuffle import unshuffle_if_preshuffled


class _ScaleBindingDict(dict[str, Any]):
    """A module's parameters. Accelerate and `functional_call` replace entries directly, bypassing the module."""

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        weight_name = name.removesuffix("_scale")
        weight, scale_name = self.get(weight_name), f"{weight_name}_scale"
        if isinstance(weight, QuantizedWeight) and scale_name in self:
            super().__setitem__(scale_name, weight.bind_scale(self[scale_name]))


class QuantizedModule(torch.nn.Module):
    """Has a `QuantizedWeight` for each of `weight_names`, and its fp32 scale under that name plus "_scale"."""

    weight_names: tuple[str, ...]
    scales: ScaleKind
    _parameters: dict[str, Any]
    is_transposed = False  # whether the weights are [..., K, N]

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)
        self._bind_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_parameters": dict(self._parameters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._bind_parameters()

    def _bind_parameters(self) -> None:
        parameters, self._parameters = self._parameters, _ScaleBindingDict()
        for name, parameter in parameters.items():
            self._parameters[name] = parameter
        install_library_hooks()

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        if not torch.compiler.is_compiling():
            install_library_hooks()  # a library that is imported after `convert` lists the modules before it uses them
        return super().named_modules(*arguments, **options)

    def set_weight(self, name: str, data: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        """Replace a weight and its scale. The module shares their storage where the layout allows."""
        with torch.inference_mode(False):
            data = data.mT.contiguous().mT if self.is_transposed else data.contiguous()
            self._parameters[name] = QuantizedWeight(_detach_for_storage(data), dtype=dtype)
        self.set_frozen_parameter(f"{name}_scale", scale)

    def set_frozen_parameter(self, name: str, tensor: Tensor) -> None:
        with torch.inference_mode(False):
            self._parameters[name] = Parameter(_detach_for_storage(tensor), requires_grad=False)

    def share_parameter(self, name: str, parameter: Tensor | None) -> None:
        """Keep the identity of another module's parameter, which an optimizer may hold."""
        if parameter is None or (isinstance(parameter, Parameter) and not parameter.is_inference()):
            self._parameters[name] = parameter
        else:
            self.set_frozen_parameter(name, parameter)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        weight_name = name.removesuffix("_scale")
        if param is None or weight_name not in self.weight_names:
            super().register_parameter(name, param)
        elif name != weight_name:
            scale, self.scales = checkpoints.read_weight_scale(name, param, self._get_shape(weight_name), self.scales)
            self.set_frozen_parameter(name, scale)
        elif isinstance(param, QuantizedWeight):
            scale = param.get_scale()
            self._parameters[name] = param.requires_grad_(False)
            self.share_parameter(f"{name}_scale", scale)
        else:
            self._assign_plain_weight(name, param)
            vars(self._parameters[name]).update(vars(param))  # Transformers marks loaded parameters with an attribute

    def _assign_plain_weight(self, name: str, weight: Tensor) -> None:
        check_tensor(name, weight, (*FLOAT_DTYPES, FN))
        if weight.dtype == FN:
            self.set_weight(name, weight, getattr(self, f"{name}_scale"), getattr(self, name).dtype)
        else:
            self.set_weight(name, *quantize_weight(weight, self.scales, self.is_transposed), weight.dtype)

    def _get_shape(self, weight_name: str) -> torch.Size:
        return getattr(self, weight_name).shape

    def get_operands(self, name: str) -> tuple[Tensor, Tensor] | None:
        """Return a weight's data and scale in the device's FP8 format, or None if it has been replaced by real values.

        `functional_call`, parametrizations and pruning replace a weight without an assignment to the module.
        """
        weight, scale = self._parameters.get(name), getattr(self, f"{name}_scale")
        if weight is None:
            weight = getattr(self, name)
        if isinstance(weight, QuantizedWeight):
            data = weight.fp8_data
            if weight.requires_grad and torch.is_grad_enabled():
                scale = scale + weight[:0].sum()  # the backward pass raises for a scale, and so for the weight
        elif weight.dtype == FN:
            data = unshuffle_if_preshuffled(weight.detach())  # the scan for -0 writes to plain storage
        else:
            return None
        return e4m3fnuz.view_as_e4m3fnuz(data, scale) if e4m3fnuz.requires_e4m3fnuz(data) else (data, scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weights = {name: weight for name, weight in self._parameters.items() if isinstance(weight, QuantizedWeight)}

        def apply_to_parameter(tensor: Tensor) -> Tensor:
            return _apply_without_cast(fn, tensor) if id(tensor) in scale_ids else fn(tensor)

        scale_ids = {id(tensor) for name, tensor in self._parameters.items() if "_scale" in name}
        with torch.inference_mode(False), torch.no_grad():
            try:
                # Hidden from torch, which would swap the objects and raise if one has other references.
                self._parameters.update(dict.fromkeys(weights))
                super()._apply(apply_to_parameter, recurse)
            finally:
                self._parameters.update(weights)
            for name, weight in weights.items():
                data = _apply_without_cast(fn, weight.fp8_data).detach()
                dtype = fn(weight.fp8_data.new_empty(0, dtype=weight.dtype)).dtype
                dtype = weight.dtype if dtype.itemsize == 1 else dtype
                if data.is_meta == weight.is_meta:
                    weight.replace_data(data, dtype)
                else:
                    weight = QuantizedWeight(data, dtype=dtype)
                self._parameters[name] = weight
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self._parameters.items():
            if isinstance(weight, QuantizedWeight) and not keep_vars:
                e4m3fnuz.invalidate_scan(weight.fp8_data)
                destination[prefix + name] = weight.fp8_data.detach()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        tensors = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        assign = local_metadata.get("assign_to_params_buffers", False)
        dtypes = (getattr(tensors.get(name), "dtype", None) for name in (*self.weight_names, "bias"))
        compute_dtype = next((dtype for dtype in dtypes if dtype in FLOAT_DTYPES), None)
        try:
            tensors = self.read_checkpoint(tensors, assign)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
            return
        self.allocate_parameters(tensors)
        for name in tensors.keys() & self.weight_names if assign else ():
            # Assigned here, because torch would assign the plain data, which has no compute dtype.
            scale = getattr(self, f"{name}_scale")
            self.set_weight(name, tensors[name], scale, compute_dtype or getattr(self, name).dtype)
            tensors[name] = getattr(self, name)
        state_dict = {prefix + name: tensor for name, tensor in tensors.items()}
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def read_checkpoint(self, tensors: dict[str, Any], assign: bool) -> dict[str, Tensor]:
        """Validate some or all of the module's tensors, and return them with the stored names, shapes and dtypes."""
        tensors = dict(tensors)
        for name in self.weight_names:
            scale_name, shape = f"{name}_scale", self._get_shape(name)
            scale_keys = [name + suffix for suffix in checkpoints.SCALE_SUFFIXES if name + suffix in tensors]
            if len(scale_keys) > 1:
                raise ValueError(f"{' and '.join(scale_keys)} are names for the same tensor; keep one of them")
            weight, scale = tensors.get(name), tensors.pop(scale_keys[0]) if scale_keys else None
            if isinstance(weight, QuantizedWeight):
                scale, weight = weight.get_scale() if scale is None else scale, weight.fp8_data
            if scale is not None:
                scale = checkpoints.read_weight_scale([*scale_keys, scale_name][0], scale, shape, self.scales)[0]
            if weight is not None:
                tensors[name], scale = self._read_weight(name, weight, scale, assign)
            if scale is not None:
                tensors[scale_name] = scale
        return tensors

    def _read_weight(self, name: str, weight: Any, scale: Tensor | None, assign: bool) -> tuple[Tensor, Tensor | None]:
        if scale is None:
            check_tensor(name, weight, (*FLOAT_DTYPES, *FP8_DTYPES))
        else:
            check_tensor(f"a {name} with a scale", weight, FP8_DTYPES)
        if weight.shape != (shape := self._get_shape(name)):
            raise ValueError(f"{name} has shape {list(weight.shape)}, but the module's is {list(shape)}")
        if scale is not None:
            return checkpoints.convert_to_e4m3fn(weight.detach(), scale)
        if weight.dtype == FNUZ:
            raise ValueError(f"an e4m3fnuz {name} must be loaded together with its {name}_scale")
        if weight.dtype == FN:
            return weight.detach(), None
        weight = weight if assign else weight.to(getattr(self, name).device)
        return quantize_weight(weight, self.scales, self.is_transposed)

    def allocate_parameters(self, tensors: dict[str, Tensor]) -> None:
        """Reallocate the scale parameters to match the scale kind of the validated `tensors`."""
        for name in self.weight_names:
            scale_name, weight = f"{name}_scale", getattr(self, name)
            if (scale := tensors.get(scale_name)) is not None and scale.shape != getattr(self, scale_name).shape:
                self.scales = checkpoints.read_weight_scale(f"{scale_name}_inv", scale, weight.shape, self.scales)[1]
                self.set_frozen_parameter(scale_name, torch.empty_like(scale, device=weight.device))


def _detach_for_storage(tensor: Tensor) -> Tensor:
    """An inference tensor could be neither loaded into nor saved for a backward pass, so it is copied."""
    return tensor.detach().clone() if tensor.is_inference() else tensor.detach()


def _apply_without_cast(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Viewed as integers, a tensor moves between devices but is unaffected by `half()` and `to(dtype)`."""
    bits = tensor.detach().view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])
    result_bits = function(bits)
    return result_bits.view(tensor.dtype) if result_bits.dtype == bits.dtype else tensor.to(result_bits.device)
