"""Hugging Face checkpoints. Transformers is imported only by a call that needs it."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from jitgemm.problem.gemm import ScaleKind


def load_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    scales: ScaleKind | None = None,
    skip: str | Iterable[str] | Callable[[str, nn.Module], bool] = (),
    **from_pretrained_options: Any,
) -> Any:
    """Return a Transformers model that runs on jitgemm.

    An FP8 checkpoint keeps its values and scales. A 16-bit one is quantized as it loads, with `scales` ("row" by
    default). `skip` is as for `convert`, and the other options are passed to `from_pretrained`.
    """
    from jitgemm.nn.pretrained import loading

    return loading.load_model(name_or_path, scales, skip, from_pretrained_options)


def build_checkpoint_filter(model: nn.Module) -> Callable[[str, nn.Module], bool]:
    """Return a filter for the modules that a Transformers model in `model`, or its checkpoint, keeps unquantized."""
    model_class = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    excluded: set[nn.Module] = set()
    visited: set[nn.Module] = set()
    for module in model.modules():
        if isinstance(module, model_class) and module not in visited:
            from jitgemm.nn.pretrained import configs

            excluded.update(configs.list_unquantized_modules(module))
            visited.update(module.modules())
    return lambda _, module: module in excluded


def remove_decompression_hooks(model: nn.Module) -> None:
    """compressed-tensors would mark the model as decompressed in its first forward pass."""
    for module in model.modules():
        if hook := vars(module).pop("ct_decompress_hook", None):
            hook.remove()
