"""Bounds-checked global memory, LDS and scratch.

An access is an array of addresses and, for each, the batch index of the wave that issues it. Data has one row of
bytes per address.
"""

import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jitgemm.emulator.disassembly import Line
from jitgemm.emulator.errors import InstructionError
from jitgemm.emulator.races import AccessLog
from jitgemm.problem.gemm import ceil_div, round_up

Span = tuple[int, int]  # (address, size in bytes)

# A NaN as fp32 and as two fp16, not finite as two bf16, and with the NaN byte of each FP8 format.
POISON = 0xFFA5FF80
# In the LDS access log, all atomics have this owner: they race with non-atomic accesses, but not with each other.
ATOMIC_OWNER = 2**30


def allocate_poisoned(size: int) -> np.ndarray:
    return np.full(ceil_div(size, 4), POISON, np.uint32).view(np.uint8)[:size]


@dataclass(frozen=True)
class DeclaredMemory:
    readable: tuple[Span, ...]
    writable: tuple[Span, ...]


class AddressSpace(Protocol):
    def load(self, line: Line, addresses: np.ndarray, wave_indices: np.ndarray, size: int) -> np.ndarray: ...

    def store(self, line: Line, addresses: np.ndarray, wave_indices: np.ndarray, data: np.ndarray) -> None: ...


class ByteArray:
    """Gathers and scatters items of any size at any byte offset."""

    def __init__(self, data: np.ndarray) -> None:
        self._data = data
        self._windows: dict[int, np.ndarray] = {}

    def gather(self, offsets: np.ndarray, size: int) -> np.ndarray:
        return self._get_window(size)[offsets].view(np.uint8).reshape(-1, size)

    def scatter(self, offsets: np.ndarray, data: np.ndarray) -> None:
        window = self._get_window(data.shape[1])
        window[offsets] = np.ascontiguousarray(data).view(window.dtype)[:, 0]

    def _get_window(self, size: int) -> np.ndarray:
        """Return a view of overlapping `size`-byte items, one starting at each byte."""
        if size not in self._windows:
            self._windows[size] = np.ndarray(len(self._data) - size + 1, f"V{size}", self._data, strides=(1,))
        return self._windows[size]


class Region(ByteArray):
    """The address range [start, end) of this process's memory."""

    def __init__(self, start: int, end: int) -> None:
        super().__init__(np.asarray((ctypes.c_uint8 * (end - start)).from_address(start)))
        self.start, self.end = start, end


class GlobalMemory:
    """A launch's declared memory and its read-only constants (argument segment, dispatch packet and code)."""

    def __init__(self, declared_memory: DeclaredMemory, constants: Iterable[np.ndarray]) -> None:
        constant_spans = [(array.ctypes.data, array.nbytes) for array in constants]
        self._readable = _merge_spans([*declared_memory.readable, *declared_memory.writable, *constant_spans])
        self._writable = _merge_spans(declared_memory.writable)
        self.log = AccessLog()
        self.workgroups = np.zeros(0, np.int32)  # of each wave of the current batch

    def load(self, line: Line, addresses: np.ndarray, wave_indices: np.ndarray, size: int) -> np.ndarray:
        data = np.empty((len(addresses), size), np.uint8)
        for region, selection in self._split_by_region(self._readable, addresses, wave_indices, size, "reads"):
            data[selection] = region.gather(addresses[selection] - region.start, size)
            if any(region.start <= writable.start < region.end for writable in self._writable):
                self.log.record(
                    line, addresses[selection], size, self.workgroups[wave_indices[selection]], writes=False
                )
        return data

    def store(self, line: Line, addresses: np.ndarray, wave_indices: np.ndarray, data: np.ndarray) -> None:
        for region, selection in self._split_by_region(
            self._writable, addresses, wave_indices, data.shape[1], "writes"
        ):
            region.scatter(addresses[selection] - region.start, data[selection])
        self.log.record(line, addresses, data.shape[1], self.workgroups[wave_indices], writes=True)

    def _split_by_region(
        self, regions: list[Region], addresses: np.ndarray, wave_indices: np.ndarray, size: int, verb: str
    ) -> Iterator[tuple[Region, np.ndarray | slice]]:
        low, high = int(addresses.min()), int(addresses.max()) + size
        for region in regions:
            if region.start <= low and high <= region.end:
                yield region, slice(None)
                return
        selections = [(addresses >= region.start) & (addresses <= region.end - size) for region in regions]
        out_of_bounds = np.flatnonzero(~np.logical_or.reduce([np.zeros(len(addresses), bool), *selections]))
        if len(out_of_bounds):
            address = int(addresses[out_of_bounds[0]])
            location = self._describe_address(address, size)
            raise InstructionError(
                f"it {verb} {size} bytes at {address % 2**64:#x}, {location}", int(wave_indices[out_of_bounds[0]])
            )
        yield from (
            (region, selection) for region, selection in zip(regions, selections, strict=True) if selection.any()
        )

    def _describe_address(self, address: int, size: int) -> str:
        nearest = min(self._readable, key=lambda region: max(region.start - address, address - region.end + 1))
        if nearest.start <= address <= nearest.end - size:
            return "in a read-only tensor"
        return (
            f"outside the launch's tensors (offset {address - nearest.start} from the nearest, "
            f"which has {nearest.end - nearest.start} bytes)"
        )


class SharedMemory:
    """The LDS of every workgroup in a batch, stored contiguously."""

    def __init__(self, size: int, workgroup_count: int, waves_per_workgroup: int) -> None:
        self.size, self.stride = size, round_up(size, 16)
        self._bytes = ByteArray(allocate_poisoned(self.stride * workgroup_count))
        self._starts = np.arange(workgroup_count * waves_per_workgroup) // waves_per_workgroup * self.stride
        self._can_race = waves_per_workgroup > 1
        self.log = AccessLog()

    def load(self, line: Line, addresses: np.ndarray, wave_indices: np.ndarray, size: int) -> np.ndarray:
        return self._bytes.gather(self._check_and_log(line, addresses, wave_indices, size, writes=False), size)

    def store(self, line: Line, addresses: np.ndarray, wave_indices: np.ndarray, data: np.ndarray) -> None:
        self._bytes.scatter(self._check_and_log(line, addresses, wave_indices, data.shape[1], writes=True), data)

    def add_atomically(
        self, line: Line, addresses: np.ndarray, wave_indices: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Add 32-bit values in lane order, and return the word that each lane read."""
        _check_range("LDS", self.size, addresses, wave_indices, 4)
        if (misaligned := addresses % 4 != 0).any():
            raise InstructionError("its address is not a multiple of 4", int(wave_indices[misaligned.argmax()]))
        offsets = self._starts.take(wave_indices) + addresses
        if self._can_race:
            self.log.record(line, offsets, 4, np.full_like(wave_indices, ATOMIC_OWNER), writes=True)
        order = np.argsort(offsets, kind="stable")
        offsets, values = offsets[order], values[order]
        lower_sums = np.cumsum(values, dtype=np.uint32) - values
        previous = self._bytes.gather(offsets, 4).view(np.uint32)[:, 0] + lower_sums
        previous -= lower_sums[np.searchsorted(offsets, offsets)]
        is_last = np.append(offsets[1:] != offsets[:-1], True)
        self._bytes.scatter(offsets[is_last], (previous + values)[is_last, None].view(np.uint8))
        return previous[np.argsort(order)]

    def _check_and_log(
        self, line: Line, addresses: np.ndarray, wave_indices: np.ndarray, size: int, writes: bool
    ) -> np.ndarray:
        _check_range("LDS", self.size, addresses, wave_indices, size)
        offsets = self._starts.take(wave_indices) + addresses
        if self._can_race:
            self.log.record(line, offsets, size, wave_indices, writes)
        return offsets


class Scratch:
    """Per-lane private memory. An access is identified by its lane index in the batch instead of its wave index."""

    def __init__(self, size: int, wave_count: int) -> None:
        self._size = size
        self._bytes = ByteArray(allocate_poisoned(size * wave_count * 64))

    def load(self, line: Line, addresses: np.ndarray, lanes: np.ndarray, size: int) -> np.ndarray:
        _check_range("scratch", self._size, addresses, lanes >> 6, size)
        return self._bytes.gather(lanes * self._size + addresses, size)

    def store(self, line: Line, addresses: np.ndarray, lanes: np.ndarray, data: np.ndarray) -> None:
        _check_range("scratch", self._size, addresses, lanes >> 6, data.shape[1])
        self._bytes.scatter(lanes * self._size + addresses, data)


def _check_range(space: str, limit: int, addresses: np.ndarray, wave_indices: np.ndarray, size: int) -> None:
    max_index = addresses.argmax()  # addresses are unsigned
    if int(addresses[max_index]) + size > limit:
        cause = f"it accesses {size} bytes at {space} address {addresses[max_index]}, past the {limit} bytes allocated"
        raise InstructionError(cause, int(wave_indices[max_index]))


def _merge_spans(spans: Iterable[Span]) -> list[Region]:
    """Merge overlapping spans. Adjacent spans stay separate, so that an access cannot straddle two tensors."""
    merged: list[list[int]] = []
    for start, size in sorted(span for span in spans if span[1] > 0):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], start + size)
        else:
            merged.append([start, start + size])
    return [Region(start, end) for start, end in merged]
