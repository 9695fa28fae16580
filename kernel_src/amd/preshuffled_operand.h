// Reads a weight in the layout of jitgemm/tensors/preshuffle.py: [N/16][K/16][16 rows][16 bytes], zero-padded.
// A panel is 16 rows. A wave's load of 1,024 contiguous bytes of a panel is an MFMA operand, so w bypasses LDS.
#include "amd/epilogue.h"

constexpr int PANEL_ROWS = 16, LANE_BYTES = 16;
constexpr int K_PER_WAVE_LOAD = WAVE_SIZE * LANE_BYTES / PANEL_ROWS;
static_assert(MFMA == PANEL_ROWS);

// A wave's panels of a tile. Each has a buffer that ends with the tile's K range, so loads need no mask.
struct PreshuffledOperand {
  __amdgpu_buffer_rsrc_t panels[REPEATS_N];
  u32 offset = get_lane_index() * LANE_BYTES;

  // `row_stride` is the padded K.
  DEVICE PreshuffledOperand(u32 row_stride, const WorkTile& tile) {
    const int wave_column = __builtin_amdgcn_readfirstlane(get_wave_column());
    const u8* base = tile.w + u64(u32(tile.column + wave_column)) * row_stride + u32(tile.k_start * PANEL_ROWS);
#pragma unroll
    for (int n = 0; n < REPEATS_N; n++) {
      const bool is_in_bounds = wave_column + n * PANEL_ROWS < tile.column_count;
      panels[n] = make_buffer(base + n * PANEL_ROWS * row_stride, is_in_bounds ? tile.k_length * PANEL_ROWS : 0);
    }
  }

  // Loads this lane's part of K_PER_WAVE_LOAD columns of panel `n`, starting at `k`.
  DEVICE Vector<u32, 4> load(int n, int k) const {
    return __builtin_amdgcn_raw_buffer_load_b128(panels[n], offset + k * PANEL_ROWS, 0, 0);
  }

  // It never saturates. With a plain sum, loop strength reduction turns each load's immediate offset into an addition.
  DEVICE void advance(u32 k) { offset = __builtin_elementwise_add_sat(offset, k * PANEL_ROWS); }
};
