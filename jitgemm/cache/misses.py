"""Explains a cache miss by comparing the request with the most similar entry."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jitgemm.cache import entries, layout
from jitgemm.cache.entries import CompileRequest, Manifest
from jitgemm.compiler.files import SOURCE
from jitgemm.targets import TARGETS

_MAX_SIMILAR_KERNELS = 16  # bounds the number of manifests that a miss reads in a large cache
_MAX_REPORTED_DIFFERENCES = 4


def explain_miss(request: CompileRequest, cache_dirs: Sequence[Path], identity: Mapping[str, str] | None = None) -> str:
    comparisons = []
    for entry in _list_similar_entries(request, cache_dirs):
        manifest = entries.read_manifest(entry)
        if entry.name.startswith(request.key) and entries.read_binary(entry) is None:
            return f"its entry in {entry} is corrupt or unreadable"
        if manifest:
            comparisons.append((_list_differences(request, identity, manifest), manifest))
    if not comparisons:
        return _describe_cache_contents(request, cache_dirs)
    kernel = request.kernel
    differences, nearest = min(
        comparisons,
        key=lambda pair: (pair[1]["kernel"] != kernel.name, pair[1]["template"] != kernel.template, len(pair[0])),
    )
    if not differences:
        return "its entry was published after the lookup"
    summary = ", ".join(differences[:_MAX_REPORTED_DIFFERENCES])
    omitted_count = len(differences) - _MAX_REPORTED_DIFFERENCES
    subject = "the nearest entry" if nearest["kernel"] == kernel.name else f"the nearest entry, {nearest['kernel']},"
    return f"{subject} differs in {summary}" + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _list_similar_entries(request: CompileRequest, cache_dirs: Sequence[Path]) -> Iterator[Path]:
    """Yield the entries with this kernel name for any target, and those with the most similar names for its target."""
    kernel = request.kernel
    tokens = set(kernel.name.split("_"))
    for cache_dir in cache_dirs:
        kernels_directory = layout.get_subdirectory(cache_dir, layout.KERNELS)
        names = layout.list_directory(kernels_directory / kernel.target)
        similar_names = heapq.nsmallest(_MAX_SIMILAR_KERNELS, names, key=lambda name: len(tokens ^ {*name.split("_")}))
        directories = [kernels_directory / target / kernel.name for target in TARGETS]
        directories += [kernels_directory / kernel.target / name for name in similar_names]
        for directory in dict.fromkeys(directories):
            yield from (directory / name for name in layout.list_directory(directory))


def _list_differences(request: CompileRequest, identity: Mapping[str, str] | None, manifest: Manifest) -> list[str]:
    kernel = request.kernel
    if manifest["target"] != kernel.target:
        return _diff_fields({"target": manifest["target"]}, {"target": kernel.target})
    if manifest["template"] != kernel.template:  # the other fields are not comparable across templates
        return _diff_fields({"template": manifest["template"]}, {"template": kernel.template})
    differences = _diff_fields(manifest["constants"], {name: int(value) for name, value in kernel.constants})
    if not differences and manifest["kernel"] != kernel.name:
        differences.append("name")
    if not differences and manifest["sha256"][SOURCE] != request.source_sha256:
        differences.append(f"source (it was built from another version of {kernel.template} or its headers)")
    if manifest["flags"] != request.flags:
        removed = " ".join(flag for flag in manifest["flags"] if flag not in request.flags)
        added = " ".join(flag for flag in request.flags if flag not in manifest["flags"])
        differences += _diff_fields({"flags": removed or None}, {"flags": added or None}) or ["the order of flags"]
    return differences + (_diff_fields(manifest["toolchain"], identity) if identity and not differences else [])


def _diff_fields(cached: Mapping[str, Any], requested: Mapping[str, Any]) -> list[str]:
    pairs = {name: (cached.get(name), requested.get(name)) for name in {**requested, **cached}}
    return [f"{name} (cached: {old}; needed: {new})" for name, (old, new) in pairs.items() if old != new]


def _describe_cache_contents(request: CompileRequest, cache_dirs: Sequence[Path]) -> str:
    """Explain a miss for which no similar entry exists."""
    target = request.kernel.target
    kernels_directories = (layout.get_subdirectory(cache_dir, layout.KERNELS) for cache_dir in cache_dirs)
    targets = {name for directory in kernels_directories for name in layout.list_directory(directory)}
    if other_targets := sorted(targets - {target}):
        return f"the cache's entries differ in target (cached: {', '.join(other_targets)}; needed: {target})"
    formats = {name for cache_dir in cache_dirs for name in layout.list_directory(cache_dir, "v") if name[1:].isdigit()}
    if other_formats := sorted(formats - {f"v{layout.FORMAT}"}):
        return f"the cache's entries differ in format (cached: {', '.join(other_formats)}; needed: v{layout.FORMAT})"
    return "the cache is empty"
