"""A tensor subclass that stores e4m3fn data, and reads and writes as real values in the compute dtype."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitgemm.nn import e4m3fnuz
from jitgemm.nn.library_hooks import assigned_value_dtype
from jitgemm.nn.weight_scales import dequantize_weight, infer_scale_layout, quantize_weight, requantize_weight
from jitgemm.tensors import torch_internals
from jitgemm.tensors.formats import FLOAT_DTYPES, FN, FP8_DTYPES
from jitgemm.tensors.preshuffle import unshuffle_if_preshuffled
from jitgemm.tensors.wrappers import WrapperTensor, list_written_wrappers

aten = torch.ops.aten
_INCREMENT_OPERATORS = re.compile("add|sub|lerp")  # by name, with their `_foreach` and matrix forms


class _DequantizingTensor(WrapperTensor):
    """Runs each operator on dequantized values, and quantizes those that the operator wrote."""

    DATA_ASSIGNMENT_ERROR = (
        "the data of a plain tensor cannot be an FP8 weight; assign weight.dequantize(), or use copy_(weight)"
    )

    def get_weight(self) -> "QuantizedWeight":
        raise NotImplementedError

    def apply_view(self, weight_values: Tensor) -> Tensor:
        """Return the part of `weight_values` that this tensor refers to."""
        return weight_values

    def dequantize(self) -> Tensor:
        weight = self.get_weight()
        return self.apply_view(weight.compute_values(weight.dtype))

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # a write to this copy would not modify the weight
        return array

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if isinstance(args[0], QuantizedWeight) and (handler := _WEIGHT_HANDLERS.get(operator)):
            return handler(*args, **kwargs)
        if operator is torch_internals.foreach_copy_operator:
            for destination, source in zip(*args[:2], strict=True):
                destination.copy_(source)
            return None
        if operator is aten.copy_.default and isinstance(args[0], WeightView) and args[1].dtype in FP8_DTYPES:
            return args[0].store_fp8_data(args[1])
        if torch.Tag.inplace_view in operator.tags:
            raise RuntimeError(f"{operator} would change the shape or storage of an FP8 weight; assign a new weight")
        # A tracer cannot represent a WeightView, so it gets a view of the dequantized values.
        if operator.is_view and type(args[0].get_weight().fp8_data) is Tensor:
            return _create_views(args[0], lambda values: operator(values, *args[1:], **kwargs))
        return _run_on_values(operator, args, kwargs)


class QuantizedWeight(_DequantizingTensor):
    """A module's weight. `scale` is the module's scale parameter, which the module keeps bound."""

    fp8_data: Tensor
    scale: Tensor | None
    unquantized_values: Tensor | None = None  # to be quantized when a module binds its scale
    _scale_alias: Tensor | None = None

    def __new__(
        cls, data: Tensor, requires_grad: bool = False, *, scale: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> "QuantizedWeight":
        """Accelerate calls this as it would `Parameter`, with a state dict's tensor cast to the compute dtype."""
        values = None
        if isinstance(data, QuantizedWeight):
            scale, dtype, data = data.scale, data.dtype, data.fp8_data
        elif data.dtype != FN:
            values, data, dtype = data, data.to(FN), data.dtype
        with torch.inference_mode(False):  # a view of a normal tensor must be a normal tensor
            data = unshuffle_if_preshuffled(data)  # the state dict aliases it, and must be plain
            weight = torch_internals.make_wrapper_subclass(
                cls, data.shape, dtype=dtype, device=data.device, requires_grad=requires_grad
            )
        weight.fp8_data, weight.scale = data, scale
        if values is not None and not values.is_meta and not _is_cast_from_fp8(values):
            weight.unquantized_values = values
        return weight

    def get_weight(self) -> "QuantizedWeight":
        return self

    def get_scale(self) -> Tensor:
        if self.scale is None:
            raise RuntimeError("this FP8 weight has no scale, because it belongs to no module")
        return self.scale

    def compute_values(self, dtype: torch.dtype) -> Tensor:
        return dequantize_weight(self.fp8_data, self.get_scale().detach(), dtype)

    def store_values(self, source: Tensor, non_blocking: bool = False, is_increment: bool = False) -> "QuantizedWeight":
        """Write in place. An FP8 `source` is a checkpoint's data, so the scale is kept; any other is quantized."""
        if self.is_meta:
            return self
        scale = self.get_scale()
        if isinstance(source, QuantizedWeight) and source.get_scale().shape == scale.shape:
            data, new_scale = source.fp8_data, source.get_scale()
        elif source.dtype in FP8_DTYPES:
            data, new_scale = source.to(torch.bfloat16) if source.dtype != FN else source, scale
        else:
            values = source.dequantize() if isinstance(source, _DequantizingTensor) else source.detach()
            values = values.to(self.device, values.dtype if values.dtype in FLOAT_DTYPES else torch.float32)
            data, new_scale = requantize_weight(values.expand(self.shape), self.fp8_data, scale.detach(), is_increment)
        with torch.no_grad():
            self.fp8_data.copy_(data)
            scale.copy_(new_scale)
        torch.autograd.graph.increment_version([self.fp8_data, scale])  # not automatic below autograd's dispatch key
        e4m3fnuz.notify_write(self.fp8_data)
        return self

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        scale = None if self.scale is None else function(self.scale.detach())
        return QuantizedWeight(function(self.fp8_data), scale=scale, dtype=self.dtype)

    def replace_data(self, fp8_data: Tensor, dtype: torch.dtype) -> None:
        """Change the storage, device and compute dtype, and keep this object's identity."""
        Tensor.data.__set__(self, QuantizedWeight(fp8_data, dtype=dtype))  # type: ignore[attr-defined]
        self.fp8_data = fp8_data

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, source: Tensor) -> None:
        if source.shape != self.shape:
            raise ValueError(
                f"the data of an FP8 weight of shape {list(self.shape)} cannot have shape {list(source.shape)}; "
                "assign a new Parameter to the module instead"
            )
        scale = self.get_scale()
        if isinstance(source, QuantizedWeight):
            self.replace_data(source.fp8_data, source.dtype)
            scale.data = source.get_scale().detach()
            return
        # As for any tensor, the old storage is left unmodified for existing references to it.
        with torch.inference_mode(False):
            dtype = source.dtype if source.dtype in FLOAT_DTYPES else self.dtype
            self.replace_data(self.fp8_data.to(source.device, copy=True), dtype)
            scale.data = scale.detach().to(source.device, copy=True)
        self.store_values(source)

    def bind_scale(self, scale: Tensor | None) -> Tensor | None:
        """Bind the module's `scale`, or a new one of the same layout if there are values to quantize. Return it."""
        if self.unquantized_values is not None and scale is not None:
            self.fp8_data, scale = quantize_weight(self.unquantized_values, *infer_scale_layout(scale, self.shape))
            self.unquantized_values, scale = None, torch.nn.Parameter(scale, requires_grad=False)
        self.scale, self._scale_alias, self._is_param = scale, None, True
        return scale

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        with torch.inference_mode(False):
            data, scale = copy.deepcopy((self.fp8_data, self.scale), memo)
        return QuantizedWeight(data, self.requires_grad, scale=scale, dtype=self.dtype)

    @property
    def scale_data(self) -> Tensor:
        """The scale as a plain tensor: `run_decompositions` rejects a `Parameter` as an inner tensor."""
        scale, alias = self.get_scale(), self._scale_alias
        if type(scale) is not torch.nn.Parameter:
            return scale
        # Dynamo's guards require the same object from each access.
        if alias is None or alias.untyped_storage() is not scale.untyped_storage() or alias.shape != scale.shape:
            alias = self._scale_alias = torch_internals.detach_without_tracing(scale)
        return alias

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["fp8_data"] if self.scale is None else ["fp8_data", "scale_data"], self.dtype

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], dtype: torch.dtype, *layout: Any) -> "QuantizedWeight":
        return QuantizedWeight(tensors["fp8_data"], scale=tensors.get("scale_data"), dtype=dtype)


class WeightView(_DequantizingTensor):
    """A view of a `QuantizedWeight`, such as `weight[0]` or `weight.T`. A write to it modifies the weight."""

    source: _DequantizingTensor
    view_function: Callable[[Tensor], Tensor]

    def __new__(
        cls, source: _DequantizingTensor, view_function: Callable[[Tensor], Tensor], layout: Tensor
    ) -> "WeightView":
        with torch.inference_mode(False):
            view = torch_internals.make_wrapper_subclass(
                cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=source.device
            )
        view.source, view.view_function = source, view_function
        return view

    def get_weight(self) -> QuantizedWeight:
        return self.source.get_weight()

    def apply_view(self, weight_values: Tensor) -> Tensor:
        return self.view_function(self.source.apply_view(weight_values))

    def store_fp8_data(self, source: Tensor) -> "WeightView":
        """Write a slice of a checkpoint's data. The scale is unchanged, as in `QuantizedWeight.store_values`."""
        weight = self.get_weight()
        unscaled_values = weight.fp8_data.to(weight.dtype, memory_format=torch.contiguous_format)
        self.apply_view(unscaled_values).copy_(source)
        weight.store_values(unscaled_values.to(FN))
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.dequantize()


def _is_cast_from_fp8(values: Tensor) -> bool:
    """Whether `values` are a checkpoint's FP8 data in the compute dtype, as opposed to real values."""
    if (source_dtype := assigned_value_dtype.get()) is not None or values.dtype in FP8_DTYPES:
        return (source_dtype or values.dtype) in FP8_DTYPES
    if values.any() and values.to(FN).to(values.dtype).allclose(values, 0, 0, equal_nan=True):
        raise ValueError(
            f"a {values.dtype} weight whose elements are all exact in e4m3fn can be FP8 data or real values; "
            "write it with weight.copy_(value)"
        )
    return False


def _create_views(source: _DequantizingTensor, view_function: Callable[[Tensor], Any]) -> Any:
    weight = source.get_weight()
    layouts = view_function(source.apply_view(torch.empty(weight.shape, dtype=weight.dtype, device="meta")))
    if isinstance(layouts, Tensor):
        return WeightView(source, view_function, layouts)
    return [
        WeightView(source, lambda values, index=index: view_function(values)[index], layout)  # type: ignore[misc]
        for index, layout in enumerate(layouts)
    ]


def _run_on_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    weight_values: dict[int, Tensor] = {}
    sources: dict[int, Tensor] = {}

    def read_values(tensor: _DequantizingTensor) -> Tensor:
        weight = tensor.get_weight()
        if id(weight) not in weight_values:
            weight_values[id(weight)] = weight.compute_values(weight.dtype)
        values = tensor.apply_view(weight_values[id(weight)])
        sources[id(values)] = tensor
        return values

    plain_args, plain_kwargs = torch_internals.tree_map_only(_DequantizingTensor, read_values, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    outputs = list_written_wrappers(operator, args, kwargs, result)
    written = [tensor.get_weight() for tensor in outputs if isinstance(tensor, _DequantizingTensor)]
    for weight in written:
        is_increment = type(weight.fp8_data) is Tensor and _INCREMENT_OPERATORS.search(operator.name()) is not None
        weight.store_values(weight_values[id(weight)], is_increment=is_increment)
    return sources.get(id(result), result) if written else result


def _copy_weight(weight: QuantizedWeight, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    """A move or a clone stays quantized, and so is exact. A cast returns a plain tensor."""
    options.pop("memory_format", None)
    if dtype in (None, weight.dtype):
        return weight.map_tensors(lambda tensor: torch_internals.to_copy_operator(tensor, **options))
    values = weight.compute_values(dtype if dtype in (*FLOAT_DTYPES, torch.float64) else torch.float32)
    return torch_internals.to_copy_operator(values, dtype=dtype, **options)


def _detach_weight(weight: QuantizedWeight) -> QuantizedWeight:
    """The result has its own alias of the scale, so it keeps its values when `weight.data` is assigned."""
    return QuantizedWeight(
        weight.fp8_data, scale=None if weight.scale is None else weight.scale.detach(), dtype=weight.dtype
    )


def _record_stream(weight: QuantizedWeight, stream: Any) -> None:
    for tensor in (weight.fp8_data, weight.get_scale()):
        aten.record_stream(tensor, stream)


_WEIGHT_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _detach_weight,
    aten.alias.default: _detach_weight,
    aten.clone.default: _copy_weight,
    torch_internals.to_copy_operator: _copy_weight,
    aten.copy_.default: QuantizedWeight.store_values,
    aten.record_stream.default: _record_stream,
}

torch.serialization.add_safe_globals([QuantizedWeight])
