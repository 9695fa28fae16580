"""The log line that lists which FP8 layers of a model run on jitgemm."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable

import torch

from jitgemm.tensors.formats import FP8_DTYPES

_WEIGHT_NAMES = ("weight", "w13_weight")  # of linear and MoE layers, in both engines


def describe_layers(model: torch.nn.Module, get_unsupported_reason: Callable[[torch.nn.Module], str | None]) -> str:
    """`get_unsupported_reason` returns None for an FP8 layer that runs on jitgemm, and otherwise why it does not."""
    patterns_by_reason: dict[str | None, Counter[str]] = defaultdict(Counter)
    for name, layer in model.named_modules():
        if _has_fp8_weight(layer):
            patterns_by_reason[get_unsupported_reason(layer)][re.sub(r"(?<![^.])\d+(?![^.])", "*", name)] += 1
    layer_count = sum(patterns.total() for patterns in patterns_by_reason.values())
    accepted = patterns_by_reason.pop(None, Counter())
    summary = f"jitgemm runs {accepted.total()} of {layer_count} FP8 layers"
    sentences = [f"{summary}: {_format_patterns(accepted)}" if accepted else summary]
    for reason, patterns in patterns_by_reason.items():
        sentences.append(f"The engine runs {_format_patterns(patterns)}: {reason}")
    return ". ".join(sentences)


def _has_fp8_weight(layer: torch.nn.Module) -> bool:
    return any(
        name in _WEIGHT_NAMES and parameter.dtype in FP8_DTYPES
        for name, parameter in layer.named_parameters(recurse=False)
    )


def _format_patterns(patterns: Counter[str]) -> str:
    return ", ".join(f"{pattern} ({count})" for pattern, count in patterns.items())
