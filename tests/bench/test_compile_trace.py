"""The executed instruction counts of `jitgemm bench compile`."""

from dataclasses import replace

import pytest
import torch

from jitgemm.backends.amd.tiles import BLOCK_TILES, ROW_TILES
from jitgemm.bench import compile_trace
from jitgemm.bench.compile import get_upstream_kernel
from jitgemm.bench.compile_trace import PhaseCounts, TraceCounts, count_phases, list_trace_regressions
from jitgemm.emulator.disassembly import Line
from jitgemm.emulator.trace import ExecutedInstruction
from jitgemm.errors import JitGemmError

DECODE_TILE, LARGE_ROW_TILE, LARGE_BLOCK_TILE = ROW_TILES[0], ROW_TILES[-1], BLOCK_TILES[-1]
PROGRAM = [
    *("s_load_dword", "s_waitcnt", "s_load_dword", "s_waitcnt"),  # 0-3: two serial argument loads
    *("buffer_load_dword", "buffer_load_dword", "s_waitcnt", "s_waitcnt"),  # 4-7: two overlapping loads
    *("buffer_load_dword", "v_mfma", "s_waitcnt", "s_barrier", "s_cbranch_scc1"),  # 8-12: the loop
    *("ds_read_b32", "s_waitcnt", "v_mfma", "global_load_dword", "s_waitcnt", "s_endpgm"),  # 13-18
]


def make_trace(indices):
    """Each wait covers the oldest pending load. The branch jumps back five dwords."""
    executed, pending = [], []
    for position, index in enumerate(indices):
        text = PROGRAM[index]
        covered = (pending.pop(0),) if text == "s_waitcnt" else ()
        executed.append(ExecutedInstruction(Line(text, 4 * index, 2**16 - 5), covered))
        if "load" in text or "read" in text:
            pending.append(position)
    return executed


@pytest.mark.parametrize("iterations", [1, 3])
def test_count_phases_splits_at_mainloop_and_counts_serial_latencies(iterations):
    executed = make_trace([*range(8), *[*range(8, 13)] * iterations, *range(13, 19)])
    loop, total = (5 * iterations, iterations, 0), (14 + 5 * iterations, iterations, 4)
    assert count_phases(executed) == [(4, 0, 2), (8, 0, 3), loop, (6, 0, 1), total]


def test_count_phases_ignores_wave_without_mfma():
    assert count_phases(make_trace([0, 1, 18])) == []


def make_counts(before_first_load=100, argument_waits=1, epilogue=100, total=1000):
    prologue_counts, epilogue_counts, total_counts = (
        PhaseCounts(count, 0, 0) for count in (before_first_load, epilogue, total)
    )
    return TraceCounts(
        replace(prologue_counts, exposed_waits=argument_waits),
        prologue_counts,
        total_counts,
        epilogue_counts,
        total_counts,
    )


@pytest.mark.parametrize(
    ("tile", "counts", "odd_n_epilogue", "expected"),
    [
        (DECODE_TILE, {}, 150, []),
        (DECODE_TILE, {}, 151, ["151 epilogue instructions with odd N (limit 150)"]),
        (DECODE_TILE, {"before_first_load": 101}, 0, ["101 instructions before the first load (limit 100)"]),
        (DECODE_TILE, {"argument_waits": 2}, 0, ["2 waits on arguments (limit 1)"]),
        (DECODE_TILE, {"epilogue": 101}, 0, ["101 epilogue instructions (limit 100)"]),
        (DECODE_TILE, {"total": 1001}, 0, ["1001 instructions in total (limit 1000)"]),
        (LARGE_BLOCK_TILE, {"total": 1001}, 0, []),
        (LARGE_ROW_TILE, {"epilogue": 60}, 0, []),
        (LARGE_ROW_TILE, {"epilogue": 61}, 0, ["61 epilogue instructions (limit 60)"]),
    ],
)
def test_list_trace_regressions_applies_each_limit(tile, counts, odd_n_epilogue, expected):
    odd_n = PhaseCounts(odd_n_epilogue, 0, 0)
    assert list_trace_regressions(tile, make_counts(**counts), make_counts(), odd_n) == expected


def test_compare_traces_rejects_incorrect_upstream_result(jitgemm_shared_cache, monkeypatch):
    def return_zeros(tile, kernel, operands):
        return torch.zeros(len(operands.x), len(operands.w), dtype=torch.bfloat16)

    monkeypatch.setattr(compile_trace, "run_upstream_kernel", return_zeros)
    with pytest.raises(JitGemmError, match=f"upstream_{DECODE_TILE.name} produced an incorrect result"):
        compile_trace.compare_traces(DECODE_TILE, get_upstream_kernel(DECODE_TILE, "gfx942"))
