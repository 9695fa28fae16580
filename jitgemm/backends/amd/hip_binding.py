"""hip-python, bound to the HIP runtime that this process already uses.

A ROCm torch bundles its own libamdhip64, and hip-python's loader would open another. With two, launches work on the
default stream and fail on every other.
"""

import os
import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from jitgemm.errors import DeviceError

_RUNTIME_FILE = re.compile(rb" (/.*/libamdhip64[^/\n]*\.so[.\w-]*)(?: \(deleted\))?$")


class Binding(NamedTuple):
    """The hip-python API, with the argument types that it accepts without a per-call conversion."""

    api: Any
    kernel_params: Callable[[int], Any]
    no_extra: Any


def list_mapped_runtimes() -> list[str]:
    """Return the path of each libamdhip64 that this process has loaded."""
    lines = [line for line in Path("/proc/self/maps").read_bytes().split(b"\n") if b"libamdhip64" in line]
    return sorted({os.fsdecode(match[1]) for line in lines if (match := _RUNTIME_FILE.search(line))})


@cache
def get_binding() -> Binding:
    library = _get_single_runtime()
    try:
        package = import_module("hip")
    except ImportError as error:
        raise DeviceError(f"hip-python cannot be imported ({error}); run `pip install hip-python`") from error
    binding = _bind_library(package, library)
    try:
        binding.api.hipRuntimeGetVersion()  # the first call opens the library
    except RuntimeError as error:
        raise DeviceError(f"no HIP runtime could be loaded ({error}); install a ROCm build of torch") from error
    _get_single_runtime()
    return binding


def _get_single_runtime() -> str | None:
    """Return the loaded HIP runtime's path, or None. Raise DeviceError if there are several."""
    runtime_paths = list_mapped_runtimes()
    if len(runtime_paths) > 1:
        raise DeviceError(
            f"this process has {len(runtime_paths)} HIP runtimes, which cannot share streams: "
            f"{', '.join(runtime_paths)}. Import torch first, and make no hip-python call before jitgemm's first, "
            "or point ROCM_PATH and LD_LIBRARY_PATH at torch's copy"
        )
    return runtime_paths[0] if runtime_paths else None


def _bind_library(package: Any, library: str | None) -> Binding:
    if library:
        paths: Any = import_module("rocm.bindings.util.paths")
        get_library_path, library_path = paths.get_library_path, os.fsencode(library)
        paths.get_library_path = lambda name, *args, **kwargs: (
            library_path if name == "amdhip64" else get_library_path(name, *args, **kwargs)
        )
    no_extra = import_module("rocm.bindings._hip_helpers").HipModuleLaunchKernel_extra(None)
    return Binding(package.hip, import_module("rocm.bindings.util.types").ListOfPointer, no_extra)
