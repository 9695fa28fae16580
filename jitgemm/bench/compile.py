"""`jitgemm bench compile`: compares jitgemm's AMD kernels with upstream CK's device operation for the same tiles."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from jitgemm.backends.amd.instance import Instance
from jitgemm.backends.amd.tiles import CK_TILES, FALLBACK_TILE, Tile
from jitgemm.display import Table
from jitgemm.jit import binaries
from jitgemm.problem.gemm import make_packed_problem
from jitgemm.problem.kernel import KernelSpec
from jitgemm.settings import configure
from jitgemm.targets import AMD_TARGETS, DEFAULT_TARGET, get_target

if TYPE_CHECKING:
    from jitgemm.bench.compile_listing import Listing
    from jitgemm.bench.compile_trace import TraceComparison

DEFAULT_TILE_NAMES = ("ck_row_16x64x512", "ck_row_128x128x128", "ck_row_256x224x128", "ck_block_preshuffled_64x128x128")
# These fields have other names in the --json output, whose keys are a stable interface.
_JSON_KEYS = {"upstream_seconds": "stock_seconds", "upstream_listing": "stock_listing"}


@dataclass(frozen=True)
class Comparison:
    tile: str
    seconds: float
    upstream_seconds: float
    variant_seconds: float  # the total for other scale kinds, a bias, each output type and partial tiles
    listing: "Listing"
    upstream_listing: "Listing"
    executed: "TraceComparison"

    @property
    def regressions(self) -> list[str]:
        """Loops after the first handle other scale layouts, so they are checked only for spills.

        A loop may have fewer loads, because upstream's preshuffled kernels load each block scale separately.
        """
        listing, upstream = self.listing, self.upstream_listing
        expected = upstream.loops[0]
        loops = [replace(loop, loads=max(loop.loads, expected.loads)) for loop in listing.loops[:1]]
        checks = {
            "the loop differs": [*map(str, loops)] != [str(expected)],
            "stores are narrower": listing.store_bytes < upstream.store_bytes,
            "the loop spills": any(loop.spills for loop in listing.loops),
        }
        return [message for message, has_failed in checks.items() if has_failed] + self.executed.regressions


def benchmark_compile_times(
    target: Annotated[str, typer.Option(help=f"{' or '.join(AMD_TARGETS)}.")] = DEFAULT_TARGET,
    every_tile: Annotated[bool, typer.Option("--every-tile", help="Compare all tiles instead of four.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time cold AMD compiles against upstream CK, and compare the instruction counts. Needs no GPU; takes minutes."""
    target = get_target(target).name
    if target not in AMD_TARGETS:
        raise ValueError(f"{target} does not use CK; use one of {', '.join(AMD_TARGETS)}")
    tiles = [tile for tile in CK_TILES if every_tile or tile.name in DEFAULT_TILE_NAMES]
    with _use_empty_cache():
        fallback_seconds = _measure_compile_seconds([FALLBACK_TILE.get_kernel(target)])
    comparisons = [compare_tile(tile, target) for tile in tiles]
    if as_json:
        rows = [_format_json_row(comparison) for comparison in comparisons]
        print(json.dumps({"target": target, "starter_seconds": fallback_seconds, "tiles": rows}, indent=2))
    else:
        print(_format_table(target, comparisons))
        print("Loops: MFMAs/loads/LDS reads/LDS writes. Stores: bytes, jitgemm/upstream.")
        print(f"The fallback kernel, which runs during background compiles: {fallback_seconds:.2f} s\n")
        print(_format_executed_table(target, comparisons))
        print("Counts: instructions/barriers/exposed memory waits, each the maximum over the waves.")
        print("Odd N: the epilogue's counts when N is odd.")
        for comparison in comparisons:
            for regression in comparison.regressions:
                print(f"Regression in {comparison.tile}: {regression}")
    if any(comparison.regressions for comparison in comparisons):
        raise typer.Exit(1)


def get_upstream_kernel(tile: Tile, target: str) -> KernelSpec:
    template = f"amd/ck_upstream_{tile.prefix.removeprefix('ck_')}.hip"
    return tile.get_kernel(target)._replace(name=f"upstream_{tile.name}", template=template)


def compare_tile(tile: Tile, target: str) -> Comparison:
    # These import NumPy and torch.
    from jitgemm.bench.compile_listing import read_listing
    from jitgemm.bench.compile_trace import compare_traces

    print(f"Compiling {tile.name} with jitgemm and with upstream CK", file=sys.stderr)
    jitgemm_kernel, upstream_kernel = tile.get_kernel(target), get_upstream_kernel(tile, target)
    with _use_empty_cache():
        seconds = [
            _measure_compile_seconds(kernels)
            for kernels in ([jitgemm_kernel], [upstream_kernel], _list_variant_kernels(tile, target))
        ]
        listing, upstream_listing = (
            read_listing(binaries.get_or_compile_binary(kernel), target) for kernel in (jitgemm_kernel, upstream_kernel)
        )
        executed = compare_traces(tile, upstream_kernel)
    return Comparison(tile.name, seconds[0], seconds[1], seconds[2], listing, upstream_listing, executed)


def _list_variant_kernels(tile: Tile, target: str) -> Iterator[KernelSpec]:
    has_block_scales = tile.family == "ck_block"
    for out_dtype in ("bfloat16", "float16", "float32"):
        problem = make_packed_problem(
            *(7, 130, 3696),
            x_scale="block" if has_block_scales else "tensor",
            w_scale="block" if has_block_scales else "row",
            out_dtype=out_dtype,
            bias_dtype=out_dtype,
            weight_layout="preshuffled" if tile.is_preshuffled else "plain",
        )
        yield from Instance(target, tile).list_kernels(problem)


@contextmanager
def _use_empty_cache() -> Iterator[None]:
    with TemporaryDirectory(prefix="jitgemm-") as directory, configure(cache_dir=[directory]):
        yield


def _measure_compile_seconds(kernels: Iterable[KernelSpec]) -> float:
    """Return the CPU time of this process and the compiler, which is insensitive to other load on the machine."""
    start_seconds = sum(os.times()[:4])
    binaries.compile_kernels(kernels, on_done=lambda kernel, compiled: None)
    return sum(os.times()[:4]) - start_seconds


def _format_json_row(comparison: Comparison) -> dict[str, object]:
    fields = {_JSON_KEYS.get(name, name): value for name, value in asdict(comparison).items()}
    return fields | {"faults": comparison.regressions}


def _format_table(target: str, comparisons: list[Comparison]) -> Table:
    headings = ("Tile", "jitgemm", "Upstream", "Ratio", "Variants", "Loop", "Upstream loop", "Stores")
    rows = [
        (
            row.tile,
            f"{row.seconds:.1f}",
            f"{row.upstream_seconds:.1f}",
            f"{row.upstream_seconds / row.seconds:.1f}×",
            f"{row.variant_seconds:.2f}",
            ", ".join(map(str, row.listing.loops)),
            row.upstream_listing.loops[0],
            f"{row.listing.store_bytes}/{row.upstream_listing.store_bytes}",
        )
        for row in comparisons
    ]
    return Table(f"Cold compiles for {target}, in CPU seconds", headings, rows)


def _format_executed_table(target: str, comparisons: list[Comparison]) -> Table:
    headings = ("Tile", "M×N×K", "Kernel", "To first load", "Prologue", "Mainloop", "Epilogue", "Total", "Odd N")
    rows = [
        (row.tile, "×".join(map(str, row.executed.shape)), name, *vars(counts).values(), odd_n_epilogue)
        for row in comparisons
        for name, counts, odd_n_epilogue in (
            ("jitgemm", row.executed.jitgemm, row.executed.odd_n_epilogue),
            ("upstream", row.executed.upstream, ""),
        )
    ]
    return Table(f"Executed per wave on emulated {target}", headings, rows)
