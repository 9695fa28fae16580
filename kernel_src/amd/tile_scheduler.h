// Tile scheduler: maps a workgroup to its output tile and K range, for dense, batched, grouped and split-K GEMMs.
#include "amd/arguments.h"

struct WorkTile {
  int group;
  int row, row_count;  // row_count is 0 for an idle workgroup
  int column, column_count;
  int split, k_start, k_length;
  u32 output_matrix;  // group × splits + split
  const u8 *x, *w;  // the tile's first row of x, and the group's first row of w
};

// The hardware dispatches workgroups round-robin to eight XCDs (compute dies), each with its own L2 cache.
// Remap the index so that each XCD computes a contiguous range of tiles.
DEVICE u32 remap_xcd(u32 index, u32 count) {
  constexpr u32 XCD_COUNT = 8;
  const u32 xcd = index % XCD_COUNT;
  return xcd * (count / XCD_COUNT) + min_of(xcd, count % XCD_COUNT) + index / XCD_COUNT;
}

DEVICE u32 read_lane(u32 value, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, value); }

// Inclusive prefix sum across the wave, saturated at `limit`.
DEVICE u32 compute_prefix_sum(u32 value, u32 limit) {
  const int lane = get_thread_index() % WAVE_SIZE;
#pragma unroll
  for (int distance = 1; distance < WAVE_SIZE; distance *= 2) {
    const u32 lower_sum = read_lane(value, (lane - distance) & (WAVE_SIZE - 1));
    value = min_of(value + (lane >= distance ? lower_sum : 0), limit);
  }
  return value;
}

// Each wave scans group_sizes, WAVE_SIZE groups per iteration. Rows past the sum of the sizes form an extra group
// whose index is gemm.groups.
DEVICE void find_group(const Gemm& gemm, u32 row_tile, WorkTile& tile) {
  const int lane = get_thread_index() % WAVE_SIZE;
  const u32 m = gemm.m;
  u32 previous_rows = 0, previous_tiles = 0;
  tile.row_count = 0;
  for (int first_group = 0; first_group <= gemm.groups; first_group += WAVE_SIZE) {
    const int group = first_group + lane;
    const u32 size = group < gemm.groups ? gemm.load_group_size(group) : m;
    const u32 end = min_of(previous_rows + compute_prefix_sum(size, m), m);
    const u32 previous_end = read_lane(end, (lane - 1) & (WAVE_SIZE - 1));
    const u32 start = lane ? previous_end : previous_rows;
    const u32 tiles = (end - start + TILE_M - 1) / TILE_M;
    const u32 tiles_end = previous_tiles + compute_prefix_sum(tiles, m);
    if (const u64 lane_mask = __builtin_amdgcn_ballot_w64(tiles_end > row_tile)) {
      const int owner_lane = __builtin_ctzll(lane_mask);
      tile.group = first_group + owner_lane;
      tile.row = __builtin_amdgcn_readlane(start + (row_tile - (tiles_end - tiles)) * TILE_M, owner_lane);
      tile.row_count = min_of<int>(TILE_M, __builtin_amdgcn_readlane(end, owner_lane) - tile.row);
      return;
    }
    previous_rows = __builtin_amdgcn_readlane(end, WAVE_SIZE - 1);
    previous_tiles = __builtin_amdgcn_readlane(tiles_end, WAVE_SIZE - 1);
  }
}

DEVICE void zero_fill_tile(const Gemm& gemm, const WorkTile& tile, int first_column) {
#pragma nounroll
  for (int i = get_thread_index(); i < tile.row_count * TILE_N; i += THREADS) {
    const int row = tile.row + i / TILE_N, column = first_column + i % TILE_N;
    if (column < gemm.n) store_float(gemm.out, gemm.get_out_offset(0, row, column), gemm.out_type, 0.0f);
  }
}

struct TileIndex {
  u32 row, column, split;
};

// Rasterizes column-major within bands of row tiles, so that concurrent workgroups reuse both operands in L2.
DEVICE TileIndex rasterize_tile(const Launch& launch, u32 index, u32 row_tiles) {
  constexpr u32 BAND_HEIGHT = 4;
  const u32 first_row = launch.by_tiles_per_row_tile.divide(index) / BAND_HEIGHT * BAND_HEIGHT;
  const u32 index_in_band = index - first_row * launch.column_tiles * launch.splits;
  const u32 height = min_of(BAND_HEIGHT, row_tiles - first_row);
  const u32 index_in_row = height == 3 ? index_in_band / 3 : index_in_band >> height / 2;
  const u32 split = launch.by_column_tiles.divide(index_in_row);
  return {first_row + index_in_band - index_in_row * height, index_in_row - split * launch.column_tiles, split};
}

// Sets the group and rows of a workgroup of a linear grid, and zero-fills rows that are in no group.
DEVICE TileIndex schedule_rows(const Launch& launch, WorkTile& tile) {
  int m = launch.m;
  u32 row_tiles = launch.row_tiles;
  if (launch.mode == MASKED) {
    m = load_gemm(launch).load_group_size(get_batch_index());
    row_tiles = (u32(m) + TILE_M - 1) / TILE_M;
  }
  const u32 count = row_tiles * launch.column_tiles * launch.splits, linear_index = get_workgroup_index();
  // In grouped mode the idle workgroups have the highest indices, so remapping would leave entire XCDs idle.
  const TileIndex index =
      rasterize_tile(launch, launch.mode == GROUPED ? linear_index : remap_xcd(linear_index, count), row_tiles);

  tile.group = get_batch_index();
  tile.row = index.row * TILE_M;
  tile.row_count = min_of(TILE_M, m - tile.row);
  if (linear_index >= count) {
    tile.row_count = 0;
  } else if (launch.mode == GROUPED) {
    const Gemm gemm = load_gemm(launch);
    find_group(gemm, index.row, tile);
    if (tile.group == gemm.groups) {
      zero_fill_tile(gemm, tile, index.column * TILE_N);
      reconverge_wave();
      tile.row_count = 0;
    }
  }
  tile.x += u32(tile.group) * launch.x_group_stride + u64(u32(tile.row)) * launch.x_row_stride;
  tile.w += u32(tile.group) * launch.w_group_stride;
  return index;
}

DEVICE WorkTile schedule_tile(const Launch& launch) {
  // With a single row tile no two workgroups share a part of w, so the order of the tiles is irrelevant.
  WorkTile tile{.row_count = launch.m, .x = launch.x, .w = launch.w};
  TileIndex index{0, u32(get_block_index()), __builtin_amdgcn_workgroup_id_y()};
  tile.output_matrix = index.split;
  if (launch.mode < SINGLE_ROW_TILE) {
    index = schedule_rows(launch, tile);
    tile.output_matrix = tile.group * launch.splits + index.split;
  }
  tile.column = index.column * TILE_N;
  tile.column_count = min_of(TILE_N, launch.n - tile.column);
  tile.split = index.split;
  tile.k_start = index.split * launch.k_per_split;
  tile.k_length = min_of(launch.k_per_split, launch.padded_k - tile.k_start);
  return tile;
}

// An out-of-bounds buffer load returns zeros and generates no memory traffic.
constexpr u32 OUT_OF_BOUNDS = 1u << 31;  // an offset past the end of any buffer
DEVICE __amdgpu_buffer_rsrc_t make_buffer(const void* base, u32 byte_count) {
  constexpr int RAW_BYTES = 0x20000;  // the descriptor's format word
#if __clang_major__ < 21
  // The arguments are wave-uniform, but clang 19 and 20 can leave them in VGPRs, which needs a loop for each load.
  const auto words = __builtin_bit_cast(Vector<u32, 2>, base);
  const Vector<u32, 2> uniform_words = {u32(__builtin_amdgcn_readfirstlane(words.x)),
                                        u32(__builtin_amdgcn_readfirstlane(words.y))};
  base = __builtin_bit_cast(const void*, uniform_words);
  byte_count = __builtin_amdgcn_readfirstlane(byte_count);
#endif
  return __builtin_amdgcn_make_buffer_rsrc(const_cast<void*>(base), 0, byte_count, RAW_BYTES);
}

// A tile's rows of x or w. The 64-bit base address points at the tile, so offsets from it fit in 31 bits.
struct Operand {
  __amdgpu_buffer_rsrc_t buffer;
  u32 row_stride;
  int k_length;

  DEVICE Operand(const u8* base, u32 row_stride, int row_count, int k_length)
      : buffer(make_buffer(base, (row_count - 1) * row_stride + k_length)),
        row_stride(row_stride),
        k_length(k_length) {}

  // Loads 16 bytes at (row + row_offset, k). Returns zeros if the row or k is out of bounds.
  DEVICE Vector<u32, 4> load(int row, int k, int row_offset = 0) const {
    const u32 in_bounds_offset = row * row_stride + k;  // inside the conditional, it could become a divergent branch
    const u32 offset = k < k_length ? in_bounds_offset : OUT_OF_BOUNDS;
    return __builtin_amdgcn_raw_buffer_load_b128(buffer, offset + row_offset * row_stride, 0, 0);
  }
};

DEVICE Operand make_x_operand(const Launch& launch, const WorkTile& tile) {
  return {tile.x + u32(tile.k_start), launch.x_row_stride, tile.row_count, tile.k_length};
}

DEVICE Operand make_w_operand(u32 row_stride, const WorkTile& tile) {
  const u8* base = tile.w + u64(u32(tile.column)) * row_stride + u32(tile.k_start);
  return {base, row_stride, tile.column_count, tile.k_length};
}
