"""The compiler options that affect an AMD binary. None contains a path, because they are part of the cache key."""

from jitgemm.problem.kernel import KernelSpec
from jitgemm.targets import get_target

_CK_FEATURES = (
    *(f"ENABLE_{kind}" for kind in ("ALL_DTYPES", "INT8", "FP8", "BF8", "FP16", "BF16", "FP32", "FP64")),
    "USE_XDL",
    "USE_GFX94",
)

# CK schedules its mainloops explicitly, so every call must be inlined and no later pass may reorder instructions.
_CK_LLVM_OPTIONS = ("-amdgpu-early-inline-all=true", "-amdgpu-function-calls=false", "-enable-post-misched=0")

# AMD's clang 19 and 20 pack 8-bit values into registers with this option, which CK's own build passes. Other clangs
# reject it. `get_compiler_flags` omits it, because a cache key must not depend on which compiler is installed.
COERCION_OPTION = "-amdgpu-coerce-illegal-types=1"


def needs_ck(kernel: KernelSpec) -> bool:
    return kernel.template.startswith("amd/ck_")


def get_compiler_flags(kernel: KernelSpec) -> tuple[str, ...]:
    common_flags = (
        "-std=c++20",
        "-O3",
        f"--offload-arch={kernel.target}",
        "--genco",
        "--no-gpu-bundle-output",
        "-mcode-object-version=5",  # torch's runtime may be older than hipcc
    )
    if not needs_ck(kernel):
        return (*common_flags, "-nogpuinc", "-nogpulib")
    return (*common_flags, "-w", *(argument for option in _CK_LLVM_OPTIONS for argument in ("-mllvm", option)))


def render_ck_config(target: str) -> str:
    """Return the ck/config.h that CK's build system would generate. Raise ValueError for an unknown `target`."""
    features = (*_CK_FEATURES, "USE_OCP_FP8") if get_target(target).uses_ocp_fp8 else _CK_FEATURES
    return "#pragma once\n" + "".join(f"#define CK_{feature} 1\n" for feature in features)
