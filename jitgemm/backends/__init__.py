"""The protocols that each backend implements to select, compile, load and launch kernels."""

import struct
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, Protocol

from jitgemm.problem.gemm import GemmProblem, ScaleFormat, WeightLayout
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.targets import GpuSpec, get_target

if TYPE_CHECKING:  # a process that runs no MoE layer does not pay for this import
    from jitgemm.problem.moe import MoeProblem, Projection
    from jitgemm.problem.moe_launches import MoeWorkspace, Tiling

Launcher = Callable[[int, tuple[Any, ...]], None]  # (stream handle, the call's pointers and floats)


class Instance(Protocol):
    """A tile shape with its compile-time and launch-time parameters, such as the split-K count."""

    @property
    def name(self) -> str:
        """Unique within the target. Tuning results and bans refer to it."""

    @property
    def tile(self) -> tuple[int, int, int]: ...

    def get_unsupported_reason(self, problem: GemmProblem) -> str | None:
        """Return why the instance cannot run `problem`, or None if it can. Only fusion may depend on M."""

    def estimate_microseconds(self, problem: GemmProblem, gpu_spec: GpuSpec) -> float:
        """Return the cost model's estimate, which depends only on the sizes, mode and scale kinds."""

    def list_kernels(self, problem: GemmProblem) -> tuple[KernelSpec, ...]:
        """Return the kernels that `build_launches` uses, the GEMM kernel first."""

    def build_launches(self, problem: GemmProblem, gpu_spec: GpuSpec) -> tuple[LaunchConfig, ...]: ...

    def get_workspace_bytes(self, problem: GemmProblem) -> int: ...

    @property
    def has_fused_kernel(self) -> bool:
        """Whether `list_kernels` and `build_launches` support `problem.quantization`, with the bits of `quantize`.

        Such a problem is dense, its M is at most the tile's, K is a multiple of 16, and x's rows are 16-byte aligned.
        Its kernels may depend on x's dtype, but not on the kind of quantization.
        `get_unsupported_reason` may still reject it, for example if x is too large.
        """

    def prefers_fusion(self, problem: GemmProblem, gpu_spec: GpuSpec) -> bool:
        """Whether the fused kernel is faster than the quantizer and the GEMM, given the sizes and the scale format."""


class InstanceRegistry(Protocol):
    """If the target `has_preshuffled_layout`, the `list_*` functions without a problem also take `is_preshuffled`."""

    def find_required_copies(self, problem: GemmProblem) -> dict[str, str]:
        """Map each operand whose layout no kernel supports to the reason."""

    def list_candidate_instances(self, problem: GemmProblem, target: str) -> Sequence[Instance]:
        """Return the instances for the cost model to rank. `problem` has the layouts of the required copies."""

    def get_fallback_instance(self, problem: GemmProblem, target: str) -> Instance | None:
        """Return an instance that compiles quickly, or None if all of the backend's kernels do."""

    def list_kernels(self, target: str, scale_format: ScaleFormat) -> Sequence[KernelSpec]:
        """Return every kernel that an instance of `scale_format` can use."""

    def list_instances(self, target: str, scale_format: ScaleFormat) -> Sequence[Instance]:
        """Return every instance that `list_candidate_instances` can return for `scale_format`."""


class MoeInstance(Protocol):
    """A tile shape and split-K count for one projection of a MoE layer."""

    @property
    def name(self) -> str:
        """Unique within the target. Tuning results and bans refer to it."""

    @property
    def kernel(self) -> KernelSpec: ...

    @property
    def splits(self) -> int: ...

    @property
    def is_unsorted(self) -> bool:
        """Whether it reads `topk_ids` and quantizes its input itself. Both instances of a layer must agree on this."""

    def get_tiling(self, problem: "MoeProblem", projection: "Projection") -> "Tiling": ...

    def estimate_microseconds(self, problem: "MoeProblem", projection: "Projection", gpu_spec: GpuSpec) -> float:
        """Include the time that the next kernel takes to read the result."""

    def build_launch(self, workspace: "MoeWorkspace", projection: "Projection", gpu_spec: GpuSpec) -> LaunchConfig: ...


class MoeRegistry(Protocol):
    ROUTE_PREFETCH_BYTES: int  # how much of w_gate_up the routing kernel prefetches into L2

    def list_moe_instances(self, target: str) -> Sequence[MoeInstance]: ...


class Compiler(Protocol):
    """Must be hashable. `get_identity` raises ToolchainError if the compiler is unusable."""

    @property
    def needs_high_memory(self) -> bool:
        """Whether a compile takes many seconds and gigabytes of memory."""

    def get_locations(self) -> dict[str, str]:
        """Return the path of each component, for diagnostics."""

    def compute_fingerprint(self) -> str:
        """Return a hash that changes whenever the identity may have. Starts no process and reads no header."""

    def get_identity(self, cancel_event: Event | None = None) -> dict[str, str]:
        """Return versions and content hashes, without paths."""

    def compile(self, kernel: KernelSpec, source: str, directory: Path, /, cancel_event: Event | None = None) -> bytes:
        """Compile `source` in the empty `directory`, and write the command line and the log there.

        Raise `jitgemm.compiler.waiting.Canceled` when `cancel_event` is set.
        """


class Toolchain(Protocol):
    def get_compiler_flags(self, kernel: KernelSpec) -> tuple[str, ...]:
        """Return the flags that affect the binary. Requires no installed compiler."""

    def find_compiler(self, kernel: KernelSpec) -> Compiler:
        """Raise ToolchainError, with installation instructions, if this machine cannot compile `kernel`."""


class Driver(Protocol):
    def load(self, binary: bytes, kernel: KernelSpec) -> Any:
        """Load `binary` on the current device. It stays loaded until the process exits."""

    def bind(self, function: Any, launch: LaunchConfig, operands: struct.Struct) -> Launcher:
        """Return a launcher that any number of threads may use at once. This runs at each new M, so it must be fast."""


def get_registry(target: str) -> InstanceRegistry:
    return _import_backend_module(target, "registry")


def get_moe_registry(target: str) -> MoeRegistry:
    return _import_backend_module(target, "moe")


def list_instances(target: str, scale_format: ScaleFormat, weight_layout: WeightLayout) -> Sequence[Instance]:
    return _list_for_layout(get_registry(target).list_instances, target, weight_layout, scale_format)


def list_kernels(target: str, scale_format: ScaleFormat, weight_layout: WeightLayout) -> Sequence[KernelSpec]:
    return _list_for_layout(get_registry(target).list_kernels, target, weight_layout, scale_format)


def list_moe_instances(target: str, weight_layout: WeightLayout) -> Sequence[MoeInstance]:
    return _list_for_layout(get_moe_registry(target).list_moe_instances, target, weight_layout)


def get_toolchain(target: str) -> Toolchain:
    return _import_backend_module(target, "toolchain")


def get_driver(target: str) -> Driver:
    return _import_backend_module(target, "driver")


def _list_for_layout[Item](
    list_items: Callable[..., Sequence[Item]], target: str, weight_layout: WeightLayout, *arguments: Any
) -> Sequence[Item]:
    """Call a registry's `list_*` function. The result is empty if the target has no kernels for the layout."""
    if weight_layout == "plain":
        return list_items(target, *arguments)
    return list_items(target, *arguments, is_preshuffled=True) if get_target(target).has_preshuffled_layout else ()


def _import_backend_module(target: str, module_name: str) -> Any:
    return import_module(f"jitgemm.backends.{get_target(target).backend}.{module_name}")
