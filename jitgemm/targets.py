"""The GPU architectures that jitgemm compiles for, and the properties of each."""

from typing import NamedTuple


class Target(NamedTuple):
    name: str
    backend: str  # the package in jitgemm.backends that compiles and launches its kernels
    product_names: tuple[str, ...]
    compute_units: tuple[int, ...]  # the counts of those GPUs, the most common first
    fp8: str  # the name of the e4m3 dtype that its matrix instructions read
    warp_size: int  # a wave on AMD
    shared_bytes_per_compute_unit: int  # LDS on AMD
    max_shared_bytes_per_workgroup: int
    max_cluster_size: int  # workgroups that can synchronize and access each other's shared memory
    cache_eviction_bytes: int  # a benchmark reads this much between two uses of a weight, so that it is not cached
    requires_self_test: bool  # each kernel's result is checked before its first use on hardware

    @property
    def uses_ocp_fp8(self) -> bool:
        """Whether `fp8` is the OCP format (e4m3fn) rather than e4m3fnuz."""
        return self.fp8 == "float8_e4m3fn"

    @property
    def has_preshuffled_layout(self) -> bool:
        """Whether it has kernels for preshuffled weights. If not, `preshuffle_weight` returns its argument."""
        return self.backend == "amd"


TARGETS = {
    target.name: target
    for target in (
        Target(
            name="gfx942",
            backend="amd",
            product_names=("MI300", "MI325"),
            compute_units=(304, 228, 80),  # MI300X and MI325X, MI300A, MI308X
            fp8="float8_e4m3fnuz",
            warp_size=64,
            shared_bytes_per_compute_unit=64 << 10,
            max_shared_bytes_per_workgroup=64 << 10,
            max_cluster_size=1,
            cache_eviction_bytes=512 << 20,  # twice the Infinity Cache
            requires_self_test=True,  # some hipcc releases have miscompiled CK
        ),
        Target(
            name="gfx950",
            backend="amd",
            product_names=("MI350", "MI355"),
            compute_units=(256,),
            fp8="float8_e4m3fn",
            warp_size=64,
            shared_bytes_per_compute_unit=160 << 10,
            max_shared_bytes_per_workgroup=160 << 10,
            max_cluster_size=1,
            cache_eviction_bytes=512 << 20,
            requires_self_test=True,
        ),
        Target(
            name="sm90",
            backend="hopper",
            product_names=("H100", "H200", "H20"),
            compute_units=(132, 114, 78),  # H100 SXM and H200, H100 PCIe, H20
            fp8="float8_e4m3fn",
            warp_size=32,
            shared_bytes_per_compute_unit=228 << 10,
            max_shared_bytes_per_workgroup=227 << 10,  # CUDA reserves 1 KiB per CTA
            max_cluster_size=8,
            cache_eviction_bytes=256 << 20,  # five times an H100's L2
            requires_self_test=False,
        ),
    )
}
AMD_TARGETS = tuple(name for name, target in TARGETS.items() if target.backend == "amd")
(HOPPER_TARGET,) = (name for name, target in TARGETS.items() if target.backend == "hopper")
DEFAULT_TARGET = AMD_TARGETS[0]  # used when there is no GPU and no target is specified


class GpuSpec(NamedTuple):
    target: str
    compute_units: int


def get_target(name: str) -> Target:
    """Return the target called `name`, ignoring letter case. Raise ValueError if there is none."""
    try:
        return TARGETS[str(name).strip().lower()]
    except KeyError:
        raise ValueError(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}") from None


def format_supported_gpus() -> str:
    """List each target with its product names, for error messages."""
    return ", ".join(f"{target.name} ({', '.join(target.product_names)})" for target in TARGETS.values())


def list_gpu_specs(target: str) -> list[GpuSpec]:
    """Return one spec per known compute unit count of `target`, the most common first."""
    properties = get_target(target)
    return [GpuSpec(properties.name, count) for count in properties.compute_units]


def find_nearest_gpu_spec(gpu_spec: GpuSpec) -> GpuSpec:
    """Return the known spec with the nearest compute unit count.

    A partitioned or unlisted GPU selects the same kernels as that spec, so a cache warmed for the target covers it.
    """
    known_counts = get_target(gpu_spec.target).compute_units
    if gpu_spec.compute_units in known_counts:
        return gpu_spec
    return GpuSpec(gpu_spec.target, min(known_counts, key=lambda count: abs(count - gpu_spec.compute_units)))
