"""The register state of a batch of waves, which execute in lockstep until their control flow diverges."""

import numpy as np

from jitgemm.emulator.address_spaces import POISON, GlobalMemory, Scratch, SharedMemory

LANES = 64
LANE = np.arange(LANES)
VCC, M0, EXEC, SCC = 106, 124, 126, 128  # columns of `Waves.s`; the first three are the ISA's encodings


def pack_lanes(lanes: np.ndarray) -> np.ndarray:
    return np.packbits(lanes, axis=1, bitorder="little").view(np.uint64)[:, 0]


class Waves:
    """Every instruction computes on all waves, and the results of inactive waves are discarded.

    Their vector register writes are masked. Their scalar registers are overwritten, then restored by `activate_waves`.
    """

    def __init__(
        self, count: int, vector_registers: int, memory: GlobalMemory, shared: SharedMemory, scratch: Scratch
    ) -> None:
        self.count, self.memory, self.shared, self.scratch = count, memory, shared, scratch
        self.v = np.full((vector_registers, count, LANES), POISON, np.uint32)
        self.s = np.full((count, SCC + 2), POISON, np.uint32)
        self.s64 = self.s.view(np.uint64)
        self.scc, self.exec = self.s[:, SCC], self.s64[:, EXEC // 2]
        self.scc[:] = 0
        self._saved_scalars = self.s.copy()
        self.wave_index_by_lane = np.arange(count * LANES, dtype=np.int32) >> 6
        self.active = np.ones(count, bool)
        self.all_active = True
        self._finished = np.zeros((count, 1), bool)

    def activate_waves(self, active: np.ndarray, finished: np.ndarray) -> None:
        """Select the waves that execute next."""
        np.copyto(self._saved_scalars, self.s, where=self.active[:, None])
        self.s[:] = self._saved_scalars
        self.active, self.all_active, self._finished = active, bool(active.all()), finished[:, None]
        self.update_lane_masks()

    def update_lane_masks(self) -> None:
        self.lanes = self.unpack_lanes(EXEC) & self.active[:, None]
        # The enabled lanes of the active waves, as an index into the batch's flattened lanes.
        self.running_lanes: np.ndarray | slice = slice(None) if self.lanes.all() else np.flatnonzero(self.lanes)
        # Unmasked writes are much faster, and a finished wave's registers no longer matter.
        unmasked = isinstance(self.running_lanes, slice) or (self.lanes | self._finished).all()
        self.write_mask: np.ndarray | bool = True if unmasked else self.lanes

    def unpack_lanes(self, register: int) -> np.ndarray:
        """Return the 64 bits of the scalar register pair at `register` as one boolean per lane."""
        pair = self.s.view(np.uint8)[:, 4 * register : 4 * register + 8]
        return np.unpackbits(pair, axis=1, bitorder="little").view(bool)
