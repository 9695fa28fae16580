"""Detects unsynchronized accesses to one address by two owners (waves or workgroups), at least one of them a write.

Accesses are logged and compared afterward, so the result does not depend on the order of emulation.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from jitgemm.emulator.disassembly import Line

_COMPACTION_THRESHOLD = 2**23  # logged addresses


@dataclass(frozen=True)
class Access:
    line: Line
    owner: int
    writes: bool

    @property
    def verb(self) -> str:
        return "writes" if self.writes else "reads"


@dataclass(frozen=True)
class Race:
    address: int
    write: Access
    other: Access


class AccessLog:
    def __init__(self) -> None:
        # (instruction, access size, is a write) -> [(addresses, owners)]
        self._entries: dict[tuple[Line, int, bool], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._remaining_capacity = _COMPACTION_THRESHOLD

    def record(self, line: Line, addresses: np.ndarray, size: int, owners: np.ndarray, writes: bool) -> None:
        self._entries[line, size, writes].append((addresses, owners))
        self._remaining_capacity -= len(addresses)
        if self._remaining_capacity < 0:
            self._drop_duplicates()

    def check_and_clear(self, incomplete_owners: Mapping[Line, list[int]] | None = None) -> Race | None:
        """Return a race among the logged accesses, if there is one, and clear the log.

        `incomplete_owners` lists, by instruction, the owners whose accesses are incomplete and stay in the log.
        """
        race = self._find_race() if any(writes for _, _, writes in self._entries) else None
        entries, self._entries = self._entries, defaultdict(list)
        self._remaining_capacity = _COMPACTION_THRESHOLD
        for (line, size, writes), pairs in entries.items():
            if incomplete_owners and line in incomplete_owners:
                addresses, owners = _concatenate_pairs(pairs)
                if (is_incomplete := np.isin(owners, incomplete_owners[line])).any():
                    self.record(line, addresses[is_incomplete], size, owners[is_incomplete], writes)
        return race

    def _find_race(self) -> Race | None:
        pairs_by_kind: dict[tuple[bool, int], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        for (_, size, writes), pairs in self._entries.items():
            pairs_by_kind[writes, size] += pairs
        groups = [(writes, size, *_concatenate_pairs(pairs)) for (writes, size), pairs in pairs_by_kind.items()]

        # Compare in cells of the largest power-of-two size that divides every address and access size.
        bits = 0
        for _, size, addresses, _ in groups:
            bits |= size | int(np.bitwise_or.reduce(addresses))
        shift = (bits & -bits).bit_length() - 1
        min_address = min(int(addresses.min()) for _, _, addresses, _ in groups)
        cells = [
            ((addresses - min_address) >> shift) + np.arange(size >> shift)[:, None] for _, size, addresses, _ in groups
        ]
        slots = _compact_indices(cells)

        writer = np.full(max(int(slot.max()) for slot in slots) + 1, -1, np.int32)
        for (writes, _, _, owners), slot in zip(groups, slots, strict=True):
            if writes:
                writer[slot] = owners
        for (_, _, _, owners), cell, slot in zip(groups, cells, slots, strict=True):
            writers = writer.take(slot)
            conflicts = (writers != owners) & (writers >= 0)
            if conflicts.any():
                return self._describe_race(min_address + (int(cell[conflicts][0]) << shift), int(writers[conflicts][0]))
        return None

    def _describe_race(self, address: int, writer: int) -> Race:
        accesses = [
            Access(line, int(owner), writes)
            for (line, size, writes), pairs in self._entries.items()
            for addresses, owners in pairs
            for owner in np.unique(owners[(addresses <= address) & (address < addresses + size)])
        ]
        write = next(access for access in accesses if access.writes and access.owner == writer)
        return Race(address, write, next(access for access in accesses if access.owner != writer))

    def _drop_duplicates(self) -> None:
        """Remove repeated (address, owner) entries, which bounds the log's size in a long loop."""
        for pairs in self._entries.values():
            addresses, owners = _concatenate_pairs(pairs)
            order = np.lexsort((owners, addresses))
            addresses, owners = addresses[order], owners[order]
            is_unique = np.append(True, (np.diff(addresses) != 0) | (np.diff(owners) != 0))
            pairs[:] = [(addresses[is_unique], owners[is_unique])]
        self._remaining_capacity = _COMPACTION_THRESHOLD + sum(len(pairs[0][0]) for pairs in self._entries.values())


def _concatenate_pairs(pairs: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate([addresses for addresses, _ in pairs]), np.concatenate([owners for _, owners in pairs])


def _compact_indices(cells: list[np.ndarray]) -> list[np.ndarray]:
    """Renumber sparse cell indices, such as those of two distant tensors, so that they can index a dense table."""
    if max(int(cell[-1].max()) for cell in cells) < 2**22 + 16 * sum(cell.size for cell in cells):
        return cells
    sorted_cells = np.sort(np.concatenate([cell.ravel() for cell in cells]))
    return [np.searchsorted(sorted_cells, cell) for cell in cells]
