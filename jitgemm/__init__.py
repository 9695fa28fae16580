"""FP8 matrix multiply for PyTorch, compiled at first call.

Names resolve on first use, so importing the package imports no torch and initializes no driver.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_DEFINING_MODULES = {
    "JitGemmError": "errors",
    "batched_gemm": "ops.gemm_api",
    "configure": "settings",
    "convert_fp8": "ops.conversions",
    "convert_scale": "tensors.formats",
    "dequantize": "ops.conversions",
    "explain": "ops.explain",
    "fp8_dtype": "tensors.formats",
    "fused_moe": "ops.api",
    "gemm": "ops.gemm_api",
    "grouped_gemm": "ops.gemm_api",
    "linear": "ops.api",
    "prepare": "ops.prepare",
    "preshuffle_weight": "ops.preshuffle",
    "quantize": "ops.api",
    "scaled_mm": "ops.scaled_mm",
    "stats": "counters",
    "warm": "deploy.warm",
}
_SUBMODULES = ("emulator", "fbgemm", "nn", "testing")

# Type checkers must not see `__getattr__`, or they would accept any misspelled name.
if TYPE_CHECKING:
    from jitgemm import emulator as emulator
    from jitgemm import fbgemm as fbgemm
    from jitgemm import nn as nn
    from jitgemm import testing as testing
    from jitgemm.counters import stats as stats
    from jitgemm.deploy.warm import warm as warm
    from jitgemm.errors import JitGemmError as JitGemmError
    from jitgemm.ops.api import batched_gemm as batched_gemm
    from jitgemm.ops.api import fused_moe as fused_moe
    from jitgemm.ops.api import gemm as gemm
    from jitgemm.ops.api import grouped_gemm as grouped_gemm
    from jitgemm.ops.api import linear as linear
    from jitgemm.ops.api import quantize as quantize
    from jitgemm.ops.conversions import convert_fp8 as convert_fp8
    from jitgemm.ops.conversions import dequantize as dequantize
    from jitgemm.ops.explain import explain as explain
    from jitgemm.ops.prepare import prepare as prepare
    from jitgemm.ops.preshuffle import preshuffle_weight as preshuffle_weight
    from jitgemm.ops.scaled_mm import scaled_mm as scaled_mm
    from jitgemm.settings import configure as configure
    from jitgemm.tensors.formats import convert_scale as convert_scale
    from jitgemm.tensors.formats import fp8_dtype as fp8_dtype
else:
    __all__ = list(_DEFINING_MODULES)

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _DEFINING_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*_DEFINING_MODULES, *_SUBMODULES]
