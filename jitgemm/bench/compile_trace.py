"""Counts the instructions that jitgemm's kernel and upstream CK's execute for the same GEMM on the emulator."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import torch

from jitgemm import emulator
from jitgemm.backends.amd.instance import Instance
from jitgemm.backends.amd.tiles import Tile
from jitgemm.bench.compile_upstream import run_upstream_kernel
from jitgemm.emulator.disassembly import Line
from jitgemm.emulator.trace import ExecutedInstruction, LaunchTrace
from jitgemm.errors import JitGemmError
from jitgemm.ops.api import quantize
from jitgemm.ops.gemm import run_with_instance
from jitgemm.ops.preshuffle import preshuffle_weight
from jitgemm.problem.gemm import SCALE_BLOCK, ceil_div
from jitgemm.problem.kernel import KernelSpec
from jitgemm.settings import configure
from jitgemm.tensors.reference import dequantize
from jitgemm.tensors.validation import Operands
from jitgemm.testing import assert_close

# With a K tile of 512, upstream's host code rejects this K, but its kernel runs one iteration and is correct.
TRACED_K = 1024
MIN_PRESHUFFLED_K_TILES = 4  # upstream's kernel multiplies at least two tiles in its loop and two in its tail
MAX_DECODE_TILE_M = 32
MIN_LARGE_TILE_SIZE = 128  # for both M and N
MAX_LARGE_EPILOGUE_RATIO = 0.6  # jitgemm over upstream, for large tiles with row scales
MAX_ODD_N_EPILOGUE_RATIO = 1.5  # odd N over even N

_GLOBAL_LOADS = ("buffer_load", "global_load", "flat_load")
_MEMORY_LOADS = (*_GLOBAL_LOADS, "scratch_load", "s_load")


@dataclass(frozen=True)
class PhaseCounts:
    instructions: int
    barriers: int
    exposed_waits: int

    def __str__(self) -> str:
        return f"{self.instructions}/{self.barriers}/{self.exposed_waits}"


@dataclass(frozen=True)
class TraceCounts:
    """Each count is the maximum over the launch's waves."""

    before_first_load: PhaseCounts  # the part of the prologue before the first vector load from global memory
    prologue: PhaseCounts
    mainloop: PhaseCounts
    epilogue: PhaseCounts  # includes any MFMAs after the loop, such as upstream's last K tile
    total: PhaseCounts


@dataclass(frozen=True)
class TraceComparison:
    shape: tuple[int, int, int]
    jitgemm: TraceCounts
    upstream: TraceCounts
    odd_n_epilogue: PhaseCounts  # jitgemm's, for the slower of the two odd values of N
    regressions: list[str]


def compare_traces(tile: Tile, upstream_kernel: KernelSpec) -> TraceComparison:
    """Run both kernels on full tiles with bf16 output and no bias, and check their results."""
    target, is_block = upstream_kernel.target, tile.family == "ck_block"
    # Upstream skips its tile swizzle when there is one row of tiles, which is the normal case only for decode.
    m, n = tile.m * (1 if tile.m <= MAX_DECODE_TILE_M else 2), 4 * tile.n
    k = max(TRACED_K, MIN_PRESHUFFLED_K_TILES * tile.k) if tile.is_preshuffled else TRACED_K
    apply_layout = preshuffle_weight if tile.is_preshuffled else torch.Tensor.contiguous
    generator = torch.Generator().manual_seed(0)
    with configure(emulate=target):
        x, x_scale = quantize(torch.randn(m, k, generator=generator), "group" if is_block else "row")
        w, w_scale = quantize(torch.randn(n, k, generator=generator), "block" if is_block else "row")
        expected = dequantize(x, x_scale).double() @ dequantize(w, w_scale).double().T
        run_jitgemm = partial(run_with_instance, Instance(target, tile), x, out_dtype=torch.bfloat16)
        with emulator.record_traces() as traces:
            results = {
                upstream_kernel.name: run_upstream_kernel(
                    tile, upstream_kernel, Operands(x, apply_layout(w), x_scale, w_scale)
                )
            }
            # With the odd values, the last tile lacks one column, or is too narrow for a 16-byte store.
            for column_count in (n, n - 1, n - tile.n + 7):
                scale_row_count = ceil_div(column_count, SCALE_BLOCK) if is_block else column_count
                result = run_jitgemm(apply_layout(w[:column_count]), x_scale, w_scale[:scale_row_count])
                results[f"{tile.name} with N = {column_count}"] = result
    for name, result in results.items():
        try:
            assert_close(result, expected[:, : result.shape[1]])
        except AssertionError as error:
            raise JitGemmError(f"{name} produced an incorrect result on emulated {target}: {error}") from None
    upstream, counts, *odd_n_counts = map(count_trace, traces)
    odd_n_epilogue = max((odd_n.epilogue for odd_n in odd_n_counts), key=attrgetter("instructions"))
    regressions = list_trace_regressions(tile, counts, upstream, odd_n_epilogue)
    return TraceComparison((m, n, k), counts, upstream, odd_n_epilogue, regressions)


def list_trace_regressions(
    tile: Tile, counts: TraceCounts, upstream: TraceCounts, odd_n_epilogue: PhaseCounts
) -> list[str]:
    """Return a description of each of jitgemm's counts that is above its limit."""
    is_large_row_tile = tile.family == "ck_row" and min(tile.m, tile.n) >= MIN_LARGE_TILE_SIZE
    counts_and_limits = {
        "instructions before the first load": (
            counts.before_first_load.instructions,
            upstream.before_first_load.instructions,
        ),
        "waits on arguments": (counts.before_first_load.exposed_waits, 1),
        "epilogue instructions": (
            counts.epilogue.instructions,
            int(upstream.epilogue.instructions * (MAX_LARGE_EPILOGUE_RATIO if is_large_row_tile else 1)),
        ),
        "epilogue instructions with odd N": (
            odd_n_epilogue.instructions,
            int(counts.epilogue.instructions * MAX_ODD_N_EPILOGUE_RATIO),
        ),
    }
    if tile.m <= MAX_DECODE_TILE_M:
        counts_and_limits["instructions in total"] = (counts.total.instructions, upstream.total.instructions)
    return [f"{count} {name} (limit {limit})" for name, (count, limit) in counts_and_limits.items() if count > limit]


def count_trace(trace: LaunchTrace) -> TraceCounts:
    wave_counts = [count_phases(list(trace.iterate_instructions(wave))) for wave in range(trace.wave_count)]
    phases = zip(*filter(None, wave_counts), strict=True)
    return TraceCounts(*(PhaseCounts(*map(max, zip(*phase, strict=True))) for phase in phases))


def count_phases(executed: Sequence[ExecutedInstruction]) -> list[tuple[int, int, int]]:
    """Return one wave's PhaseCounts values in TraceCounts' field order, or nothing if it executes no MFMA.

    A wait is exposed if it covers a load from memory that was issued after the latest MFMA and after the previous
    exposed wait. Each is one memory latency that overlaps neither the wave's matrix work nor another counted latency.
    """
    texts = [instruction.line.text for instruction in executed]
    mfma_positions, is_exposed, latest_overlap = [], [], -1
    for position, (line, completed_accesses) in enumerate(executed):
        is_exposed.append(
            any(issued > latest_overlap and texts[issued].startswith(_MEMORY_LOADS) for issued in completed_accesses)
        )
        if is_exposed[-1]:
            latest_overlap = position
        elif line.text.startswith("v_mfma"):
            mfma_positions.append(latest_overlap := position)
    if not mfma_positions:
        return []
    first_load = next(position for position, text in enumerate(texts) if text.startswith(_GLOBAL_LOADS))
    loop_positions = _find_mainloop([line for line, _ in executed], mfma_positions)
    loop_start, loop_stop, end = loop_positions[0], loop_positions[-1] + 1, len(texts)
    phases = ((0, first_load), (0, loop_start), (loop_start, loop_stop), (loop_stop, end), (0, end))
    return [(stop - start, texts[start:stop].count("s_barrier"), sum(is_exposed[start:stop])) for start, stop in phases]


def _find_mainloop(lines: list[Line], mfma_positions: list[int]) -> list[int]:
    """Return the trace positions inside the innermost loop that has an MFMA, or `mfma_positions` if there is none."""
    mfma_addresses = {lines[position].address for position in mfma_positions}
    branches = (line for line in lines if line.text.startswith(("s_cbranch", "s_branch")))
    bodies = (range(branch.branch_target, branch.address + 1) for branch in branches)  # empty for a forward branch
    body = min((body for body in bodies if any(address in body for address in mfma_addresses)), key=len, default=())
    return [position for position, line in enumerate(lines) if line.address in body] or mfma_positions
