"""The planner's `Instance` protocol, implemented for a Hopper schedule."""

from functools import cached_property

from jitgemm.backends.hopper import cost_model, launch_config
from jitgemm.backends.hopper.schedule import Schedule
from jitgemm.backends.hopper.tiles import MAX_ROW_SEGMENTS, MAX_WARP_SEGMENTS, QUANTIZER_WARPS, SEGMENT_K
from jitgemm.problem.gemm import GemmProblem, ScaleFormat, ceil_div
from jitgemm.problem.kernel import KernelSpec, LaunchConfig
from jitgemm.targets import GpuSpec


class Instance(Schedule):
    @cached_property
    def name(self) -> str:
        """The name omits the scale format, because the two binaries differ only in the promotion step."""
        if self.splits > 1:
            return f"{self.shape.name}_split{self.splits}"
        return self.shape.name + (f"_cluster{self.cluster_m}x{self.cluster_n}" if self.cluster_size > 1 else "")

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.shape.m, self.shape.n, self.shape.k

    def get_unsupported_reason(self, problem: GemmProblem) -> str | None:
        if problem.batch_invariant and self.splits > 1:  # every other instance sums K blocks of 128 in order
            return "split-K changes the order of summation, which batch invariance forbids"
        if problem.quantization and not self._fits_quantizer(problem, MAX_WARP_SEGMENTS):
            return "a CTA's part of x does not fit in the registers of its quantizer warps"
        if self.shape.supports_scale_format(problem.scale_format):
            return None
        return f"a swapped tile of {self.shape.m} rows has too few registers for block scales"

    def estimate_microseconds(self, problem: GemmProblem, gpu_spec: GpuSpec) -> float:
        return cost_model.estimate_microseconds(self, problem, gpu_spec.compute_units)

    def list_kernels(self, problem: GemmProblem) -> tuple[KernelSpec, ...]:
        return (self.shape.get_kernel(problem.scale_format, bool(problem.quantization)),)

    def build_launches(self, problem: GemmProblem, gpu_spec: GpuSpec) -> tuple[LaunchConfig, ...]:
        return (launch_config.build_launch_config(self, problem, gpu_spec.compute_units),)

    def get_workspace_bytes(self, problem: GemmProblem) -> int:
        return 0

    @property
    def has_fused_kernel(self) -> bool:
        return self.shape.has_fused_kernel

    def prefers_fusion(self, problem: GemmProblem, gpu_spec: GpuSpec) -> bool:
        """Every CTA quantizes x again, which soon costs more than a launch. Row scales add a serial reduction."""
        is_reduction_hidden = problem.m <= (8 if self.splits > 1 else 2) or problem.m * problem.k <= 8192 * self.splits
        return self._fits_quantizer(problem, 1) and (is_reduction_hidden or problem.scale_format is ScaleFormat.BLOCK)

    def _fits_quantizer(self, problem: GemmProblem, warp_segments: int) -> bool:
        """Whether no quantizer warp holds more than `warp_segments` segments of x."""
        warps_per_row = QUANTIZER_WARPS >> (problem.m - 1).bit_length()
        return ceil_div(problem.k, self.splits * SEGMENT_K) <= min(MAX_ROW_SEGMENTS, warps_per_row * warp_segments)
