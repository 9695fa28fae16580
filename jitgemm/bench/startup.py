"""Latency of a new process's first GEMM, and of each later kernel, with a warm disk cache."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
from itertools import chain, cycle
from pathlib import Path
from statistics import median

from jitgemm import backends, settings
from jitgemm.cache import entries, identities, layout
from jitgemm.display import Table
from jitgemm.errors import JitGemmError
from jitgemm.jit import binaries
from jitgemm.ops.explain import explain
from jitgemm.planner.selection import M_BUCKETS
from jitgemm.problem import quantizers
from jitgemm.problem.gemm import ScaleFormat
from jitgemm.targets import TARGETS

ENTRY_COUNTS = (10, 10_000)
SHAPE_COUNT = 3
N, K = 4096, 1024
RUNTIME_PACKAGES = {"amd": "hip.hip", "hopper": "cuda.bindings.driver"}


def run_startup_benchmark(run_count: int, as_json: bool) -> None:
    import torch

    from jitgemm.tensors.devices import get_default_device

    device = get_default_device().type
    plans = {plan.kernel: plan for plan in (explain(m, N, K) for m in reversed(M_BUCKETS))}
    selected_plans = list(plans.values())[-SHAPE_COUNT:]
    kernels = list(dict.fromkeys(kernel for plan in selected_plans for kernel in plan.kernels))
    binaries.compile_kernels(kernels)
    bundles = [binaries.export_entry(kernel) for kernel in kernels]
    target = TARGETS[kernels[0].target]
    third_party_modules = [
        "cachetools",
        "platformdirs",
        *([RUNTIME_PACKAGES[target.backend]] if device == "cuda" else []),
    ]
    arguments = json.dumps(
        [device, target.fp8, [(plan.problem.m, N, K) for plan in selected_plans], third_party_modules]
    )

    compileall.compile_dir(Path(__file__).parents[1], quiet=2)  # as pip does, except in an editable install
    results = []
    for entry_count in ENTRY_COUNTS:
        with (
            tempfile.TemporaryDirectory(prefix="jitgemm-") as cache_directory,
            settings.configure(cache_dir=cache_directory),
        ):
            for bundle in bundles:
                binaries.import_entry(bundle)
            for kernel in kernels:  # cache the toolchain identity, as `warm` does
                compiler = backends.get_toolchain(kernel.target).find_compiler(kernel)
                identities.query_identity(compiler, [Path(cache_directory)])
            _add_stale_entries(Path(cache_directory), target.name, entry_count - len(kernels))
            environment = {
                "JITGEMM_CACHE_DIR": cache_directory,
                "JITGEMM_EMULATE": target.name if device == "cpu" else "",
            }
            times = [_run_probe(arguments, environment) for _ in range(run_count)]
        first_ms, later_ms = median(run[0] for run in times), median(time for run in times for time in run[1:])
        results.append(
            {"entries": entry_count, "first_gemm_ms": round(first_ms, 2), "further_kernel_ms": round(later_ms, 2)}
        )

    device_name = torch.cuda.get_device_name() if device == "cuda" else f"{target.name}, with no load or launch"
    columns = ("entries", "first GEMM (ms)", "each further kernel (ms)")
    table = Table(
        f"A new process on {device_name}; median of {run_count}", columns, [list(row.values()) for row in results]
    )
    print(json.dumps({"device": device_name, "results": results}, indent=2) if as_json else table)


def _add_stale_entries(cache: Path, target: str, count: int) -> None:
    """Earlier versions of the target's kernels. A lookup never lists other kernels' entries."""
    families = (backends.get_registry(target).list_kernels(target, scale_format) for scale_format in ScaleFormat)
    kernels = [*chain(*families), *quantizers.list_kernels(target)]
    for version, kernel in zip(range(count), cycle(kernels)):
        request = entries.CompileRequest(kernel._replace(constants=(("VERSION", version),)))
        files = {entries.BINARY: b"old", entries.SOURCE: request.source.encode()}
        manifest = request.make_manifest({}, files, created=0, compile_seconds=0)
        entries.publish_entries(
            cache,
            [(entries.compute_entry_path(manifest), {entries.MANIFEST: layout.encode_checksummed_json(manifest)})],
        )


def _run_probe(arguments: str, environment: dict[str, str]) -> list[float]:
    script = Path(__file__).with_name("startup_probe.py").read_text(encoding="utf-8")
    command = [sys.executable, "-c", script, arguments]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        raise JitGemmError(f"the timed process failed:\n{process.stderr}")
    return json.loads(process.stdout)
