"""Runs the AMD kernel tests with each supported clang, and prints the table of docs/amd.md.

`make test-compilers` runs it. Each compiler is installed under DIRECTORY and has a separate kernel cache there, so
that one compiler's binary can never replace another's failed build.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

import jitgemm
from jitgemm.backends.amd.fusion import FUSED_TILES, get_fused_kernel
from jitgemm.backends.amd.moe import list_moe_instances
from jitgemm.backends.amd.tiles import CK_TILES
from jitgemm.backends.amd.toolchain import TESTED_CLANG_VERSIONS
from jitgemm.bench.compile_listing import read_listing
from jitgemm.jit import binaries
from jitgemm.problem.kernel import KernelSpec
from jitgemm.targets import AMD_TARGETS

REPOSITORY = Path(__file__).resolve().parents[1]
KERNEL_TESTS = (
    "tests/backends/amd/test_amd_instances.py",
    "tests/backends/amd/test_amd_preshuffled_instances.py",
    "tests/backends/amd/test_amd_epilogue.py",
    "tests/backends/amd/test_amd_fusion.py",
    "tests/ops/test_quantize.py",
    "tests/ops/test_quantize_transposed.py",
    "tests/ops/test_conversions.py",
    "tests/backends/test_moe_instances.py",
)
MIN_CLANG_VERSIONS = {"gfx942": 19, "gfx950": 20}
MIN_SPILL_FREE_CLANG_VERSION = 22


def run_kernel_tests(hipcc: Path, cache_directory: Path, target: str) -> bool:
    """The emulator fails a test on an incorrect result, a data race or an out-of-bounds access."""
    excluded = " or ".join(("older_ck", "cpu", "matches_trace", *(other for other in AMD_TARGETS if other != target)))
    # Instruction counts, which `matches_trace` checks, differ by compiler.
    # Tests that take no target parameter run on the first target.
    selection = f"not ({excluded})" + ("" if target == AMD_TARGETS[0] else f" and {target}")
    command = [sys.executable, "-m", "pytest", "--quiet", "-m", "not gpu", "-k", selection, *KERNEL_TESTS]
    environment = os.environ | {"JITGEMM_HIPCC": str(hipcc), "JITGEMM_CACHE_DIR": str(cache_directory)}
    return subprocess.run(command, cwd=REPOSITORY, env=environment, stdout=sys.stderr).returncode == 0


def list_ck_kernels(target: str) -> list[KernelSpec]:
    moe_instances = *list_moe_instances(target), *list_moe_instances(target, is_preshuffled=True)
    moe_kernels = dict.fromkeys(instance.kernel for instance in moe_instances)
    fused_kernels = (get_fused_kernel(tile, target) for tile in sorted(FUSED_TILES))
    return [*(tile.get_kernel(target) for tile in CK_TILES), *fused_kernels, *moe_kernels]


def count_spills(hipcc: Path, cache_directory: Path, target: str) -> dict[str, int]:
    """Return the spill instructions per mainloop iteration, by tile name, of each tile that has any."""
    with jitgemm.configure(hipcc=hipcc, cache_dir=cache_directory):
        listings = {
            kernel.name: read_listing(binaries.get_or_compile_binary(kernel), target)
            for kernel in list_ck_kernels(target)
        }
    if names := [name for name, listing in listings.items() if not listing.loops]:
        raise jitgemm.JitGemmError(f"the mainloop has branches in {', '.join(names)}")
    return {name: count for name, listing in listings.items() if (count := max(loop.spills for loop in listing.loops))}


def check_compiler(clang_version: int, directory: Path) -> bool:
    """Print one table row for each target that this clang can build for."""
    install_directory = directory / f"clang-{clang_version}"
    install_command = [REPOSITORY / "scripts/install-hipcc", str(clang_version), install_directory]
    subprocess.run(install_command, stdout=sys.stderr, check=True)
    hipcc, cache_directory = install_directory / "bin/hipcc", directory / f"kernels-{clang_version}"
    all_passed = True
    for target in (target for target in AMD_TARGETS if clang_version >= MIN_CLANG_VERSIONS[target]):
        is_correct = run_kernel_tests(hipcc, cache_directory, target)
        try:
            spill_counts = count_spills(hipcc, cache_directory, target)
        except jitgemm.JitGemmError as error:
            print(error, file=sys.stderr)
            spill_counts, is_correct, spill_text = (
                {},
                False,
                "unknown: a tile does not compile, or its mainloop has branches",
            )
        else:
            spill_text = ", ".join(f"`{name}`: {count}" for name, count in spill_counts.items()) or "none"
        print(f"| {clang_version} | {target} | {'pass' if is_correct else 'FAIL'} | {spill_text} |", flush=True)
        all_passed &= is_correct and not (spill_counts and clang_version >= MIN_SPILL_FREE_CLANG_VERSION)
    return all_passed


def main(
    directory: Path,
    clang_versions: Annotated[list[int] | None, typer.Argument(help="By default, all that are supported.")] = None,
) -> None:
    print("| clang | Target | Emulator tests | Spill instructions per main loop iteration |\n|---|---|---|---|")
    results = [check_compiler(version, directory.resolve()) for version in clang_versions or TESTED_CLANG_VERSIONS]
    if not all(results):
        sys.exit(f"A test failed, or a mainloop spills with clang {MIN_SPILL_FREE_CLANG_VERSION} or newer.")


if __name__ == "__main__":
    typer.run(main)
