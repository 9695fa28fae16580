"""Checks the instruction counts of the AMD mainloops in their disassembly."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from jitgemm.backends.amd.moe import list_moe_instances
from jitgemm.backends.amd.tiles import CK_TILES, PRESHUFFLED_BLOCK_TILES, PRESHUFFLED_ROW_TILES, TILES, WAVE_SIZE
from jitgemm.bench import compile as benchmark
from jitgemm.bench.compile_listing import Listing, Loop, read_listing
from jitgemm.bench.compile_trace import compare_traces
from jitgemm.emulator.disassembly import disassemble
from jitgemm.jit import binaries
from jitgemm.targets import AMD_TARGETS

LOAD_BYTES = 16
SMALLEST_TILES = [tiles[0] for tiles in TILES.values()]
# This epilogue has 36 instructions with an even N, and a partial quad adds 21 in every tile of 16 rows.
EXPECTED_REGRESSIONS = {("ck_row_preshuffled_16x32x512", "gfx950"): ["57 epilogue instructions with odd N (limit 54)"]}


def compute_expected_loop(tile, target):
    """Return the counts per iteration if each value is loaded once, written to LDS once and read once per wave.

    A preshuffled w bypasses LDS, and an iteration of its loop has two K tiles.
    """
    k_tile_count, shared_n = (2, 0) if tile.is_preshuffled else (1, tile.n)
    wave_rows, wave_columns = tile.m // tile.waves_m, tile.n // tile.waves_n
    mfma_k = WAVE_SIZE * (32 if target == "gfx950" else 8) // tile.mfma
    k, scale_loads = k_tile_count * tile.k, wave_rows // tile.mfma + 1 if tile.family == "ck_block" else 0
    return Loop(
        mfmas=wave_rows * wave_columns * k // (tile.mfma**2 * mfma_k),
        loads=(tile.m + tile.n) * k // (tile.threads * LOAD_BYTES) + k_tile_count * scale_loads,
        shared_reads=(wave_rows + shared_n // tile.waves_n) * k // (WAVE_SIZE * LOAD_BYTES),
        shared_writes=(tile.m + shared_n) * k // (tile.threads * LOAD_BYTES),
        spills=0,
    )


@pytest.mark.parametrize("target", AMD_TARGETS)
@pytest.mark.parametrize(
    "tile",
    [
        pytest.param(tile, id=tile.name, marks=[] if tile in SMALLEST_TILES else pytest.mark.exhaustive)
        for tile in CK_TILES
    ],
)
def test_mainloop_has_minimal_instruction_counts_and_16_byte_stores(jitgemm_shared_cache, tile, target):
    listing = read_listing(binaries.get_or_compile_binary(tile.get_kernel(target)), target)
    assert listing.loops[0] == compute_expected_loop(tile, target)
    assert not any(loop.spills for loop in listing.loops)
    assert listing.store_bytes == 16


@pytest.mark.parametrize("target", AMD_TARGETS)
@pytest.mark.parametrize("is_preshuffled", [False, True], ids=["plain", "preshuffled"])
def test_moe_mainloops_have_the_instruction_counts_of_block_scale_tiles(jitgemm_shared_cache, target, is_preshuffled):
    for instance in (instance for instance in list_moe_instances(target, is_preshuffled) if instance.splits == 1):
        listing = read_listing(binaries.get_or_compile_binary(instance.kernel), target)
        expected = compute_expected_loop(instance.tile, target)
        # The two scales of a K tile are loaded separately.
        extra_scale_loads = (4 if is_preshuffled else 2) if instance.tile.k == 256 else 0
        assert listing.loops[0] == replace(expected, loads=expected.loads + extra_scale_loads)
        assert not any(loop.spills for loop in listing.loops)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", AMD_TARGETS)
@pytest.mark.parametrize("tile", CK_TILES, ids=lambda tile: tile.name)
def test_compare_traces_finds_no_unexpected_regression(jitgemm_shared_cache, tile, target):
    regressions = compare_traces(tile, benchmark.get_upstream_kernel(tile, target)).regressions
    assert regressions == EXPECTED_REGRESSIONS.get((tile.name, target), [])


@pytest.mark.parametrize("tile", [PRESHUFFLED_ROW_TILES[0], PRESHUFFLED_BLOCK_TILES[0]], ids=lambda tile: tile.name)
@pytest.mark.parametrize("target", AMD_TARGETS)
def test_preshuffled_mainloop_multiplies_between_its_two_k_tiles(jitgemm_shared_cache, tile, target):
    """LLVM can sink the first K tile's MFMAs below the second one's loads, which then overlap no MFMA."""
    lines = disassemble(binaries.get_or_compile_binary(tile.get_kernel(target)), target)
    branches = [line for line in lines if line.text.startswith("s_cbranch") and line.branch_target <= line.address]
    bodies = (
        [line.text for line in lines if branch.branch_target <= line.address < branch.address] for branch in branches
    )
    loops = [body for body in bodies if body.count("s_barrier") == 4 and not any("branch" in text for text in body)]
    assert loops
    for body in loops:
        second_barrier = body.index("s_barrier", body.index("s_barrier") + 1)
        assert any(text.startswith("v_mfma") for text in body[:second_barrier])


def test_comparison_reports_each_regression_from_upstream():
    upstream = Listing((Loop(32, 8, 16, 8, spills=0),), store_bytes=16)
    regressed = Listing((Loop(32, 9, 16, 8, spills=2),), store_bytes=8)
    passing_traces, failing_traces = SimpleNamespace(regressions=[]), SimpleNamespace(regressions=["an executed count"])
    assert benchmark.Comparison("tile", 1, 2, 0, upstream, upstream, passing_traces).regressions == []
    assert len(benchmark.Comparison("tile", 1, 2, 0, regressed, upstream, failing_traces).regressions) == 4


@pytest.mark.exhaustive
def test_benchmark_compile_times_finds_same_mainloops_as_upstream(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "DEFAULT_TILE_NAMES", [tile.name for tile in SMALLEST_TILES])
    benchmark.benchmark_compile_times(as_json=True)  # raises typer.Exit on any regression
    output = json.loads(capsys.readouterr().out)
    rows = output["tiles"]
    assert output["starter_seconds"] > 0 and all({"stock_seconds", "stock_listing"} <= row.keys() for row in rows)
    assert [row["tile"] for row in rows] == [tile.name for tile in SMALLEST_TILES]
    assert all(row["faults"] == [] for row in rows)
    assert all(row["executed"]["upstream"]["before_first_load"]["exposed_waits"] == 1 for row in rows)
