"""Wrappers around the methods of other libraries that would lose or misrepresent FP8 weights.

Classes are wrapped, because a layer has no reference to the model that holds it. Objects with no jitgemm layer behave
as before.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, reduce, wraps
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

import torch

# While Accelerate assigns a value to a parameter: the value's dtype before Accelerate casts it to the parameter's.
assigned_value_dtype: ContextVar[torch.dtype | None] = ContextVar("assigned_value_dtype", default=None)

# The module, the class and the method, then the handler in this package. A handler receives the original method first.
_HOOKS = (
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", "pretrained.saving:save_transformers_model"),
    ("transformers.configuration_utils", "PreTrainedConfig", "save_pretrained", "pretrained.saving:save_config"),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", "pretrained.saving:save_dequantized_model"),
    ("peft.peft_model", "PeftModel", "save_pretrained", "pretrained.saving:save_adapter"),
    ("peft.utils.other", "ModulesToSaveWrapper", "update", "adapters:add_trainable_copy"),
    ("peft.tuners.lora.layer", "Linear", "merge", "adapters:merge_adapter"),
    ("peft.tuners.lora.layer", "Linear", "unmerge", "adapters:unmerge_adapter"),
    ("peft.tuners.lora.layer", "ParamWrapper", "merge", "adapters:merge_adapter"),
    ("peft.tuners.lora.layer", "ParamWrapper", "unmerge", "adapters:unmerge_adapter"),
)


def install_library_hooks() -> None:
    """Wrap the methods of the libraries that are already imported."""
    for module_name, class_name, method_name, handler_name in _HOOKS:
        owner: Any = getattr(sys.modules.get(module_name), class_name, None)
        method = getattr(owner, method_name, None)
        if method is not None and not _has_hook(method):
            setattr(owner, method_name, _wrap_method(method, handler_name))
    _wrap_accelerate_setter()
    if _AccelerateImportHook not in sys.meta_path:
        sys.meta_path.insert(0, _AccelerateImportHook)


def _has_hook(function: Any) -> bool:
    return hasattr(function, "has_jitgemm_hook")


class _AccelerateImportHook:
    """Wraps the setter during a later `import accelerate`, since nothing of a layer runs before the setter casts."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> None:
        if name.startswith("accelerate."):  # the package imports more modules after the setter's
            _wrap_accelerate_setter()


def _wrap_accelerate_setter() -> None:
    """Modify the function in place, because libraries and scripts hold references to it."""
    setter: Any = getattr(sys.modules.get("accelerate.utils.modeling"), "set_module_tensor_to_device", None)
    setter = inspect.unwrap(setter, stop=_has_hook)
    if not hasattr(setter, "__code__") or _has_hook(setter) or setter.__closure__:
        return
    original = FunctionType(setter.__code__, setter.__globals__, setter.__name__, setter.__defaults__)
    original.__kwdefaults__ = setter.__kwdefaults__

    def call_handler(*arguments: Any, jitgemm_handler: Callable[..., Any], **options: Any) -> Any:
        return jitgemm_handler(*arguments, **options)  # this code runs with Accelerate's globals

    setter.__kwdefaults__ = {"jitgemm_handler": partial(_set_module_tensor, original)}
    setter.__code__, setter.__wrapped__, setter.has_jitgemm_hook = call_handler.__code__, original, True


def _set_module_tensor(
    setter: Callable[..., Any],
    module: Any,
    tensor_name: str,
    device: Any,
    value: Any = None,
    dtype: Any = None,
    *others: Any,
    **options: Any,
) -> Any:
    *path, name = tensor_name.split(".")
    if "_scale" in name and hasattr(reduce(getattr, path, module), "jitgemm_shapes"):
        dtype = None  # as in `Module.to`, a scale stays fp32
    token = assigned_value_dtype.set(getattr(value, "dtype", None))
    try:
        return setter(module, tensor_name, device, value, dtype, *others, **options)
    finally:
        assigned_value_dtype.reset(token)


def _wrap_method(method: Callable[..., Any], handler_name: str) -> Callable[..., Any]:
    @wraps(method)
    def call_handler(self: Any, *arguments: Any, **options: Any) -> Any:
        return resolve_name(f"jitgemm.nn.{handler_name}")(method, self, *arguments, **options)

    call_handler.has_jitgemm_hook = True  # type: ignore[attr-defined]
    return call_handler
