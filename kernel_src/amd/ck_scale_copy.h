// Loads group and block scales for CK's AB-scale pipelines.
#include "amd/ck_pipeline.h"

constexpr int BLOCKS_PER_TILE = TILE_K / SCALE_BLOCK;
static_assert(BLOCKS_PER_TILE <= 2 && WAVE_M <= WAVE_SIZE);

template <int... LENGTHS>
constexpr auto register_layout = ck::make_naive_tensor_descriptor_packed(number_tuple<LENGTHS...>);

// Loads the scales of a lane's ROWS rows, which are MFMA rows apart. Past the end of K it loads zero bits, because
// that address belongs to another row, whose NaN must not propagate.
template <int ROWS>
struct ScaleCopy {
  const ScaleAccess access;  // a constant after inlining: a kernel has one copy of its mainloop for each that it uses
  const u8* const base;
  const i64 block_bytes;  // the stride along K
  const int type;
  int block, end_block;
  u32 row_offsets[ROWS] = {};  // of `get_scale_row`; ANY_LAYOUT uses only the first
  float values[ROWS][BLOCKS_PER_TILE];

  DEVICE void prefetch() {
    if (access == ANY_LAYOUT) load_next_bits(block);
  }

  template <class Layout, class Origin, class Registers>
  DEVICE void Run(Unused, Unused, Layout, Origin origin, Registers& registers) {
    constexpr auto row = ck::remove_cvref_t<decltype(origin[Number<0>{}])>{};
    if (access != ANY_LAYOUT) load_fp32_scales(row);
    else if (row == 0) convert_next_bits(), load_next_bits(block + BLOCKS_PER_TILE);
    ck::static_for<0, BLOCKS_PER_TILE, 1>{}(
        [&](auto i) { registers(Number<row * BLOCKS_PER_TILE + i>{}) = values[row][i]; });
  }

  DEVICE void MoveSrcSliceWindow(Unused, int step) { block += step; }

  DEVICE void load_fp32_scales(int row) {
    const auto get_buffer = [&](int i) { return make_buffer(base, block + i < end_block ? OUT_OF_BOUNDS : 0); };
    Vector<u32, 2> bits;
    if (access == FP32_VECTORS)
      bits = __builtin_amdgcn_raw_buffer_load_b64(get_buffer(0), row_offsets[row], block * sizeof(float), 0);
    else
      for (int i = 0; i < BLOCKS_PER_TILE; i++)
        bits[i] = __builtin_amdgcn_raw_buffer_load_b32(get_buffer(i), row_offsets[row], (block + i) * block_bytes, 0);
    for (int i = 0; i < BLOCKS_PER_TILE; i++) values[row][i] = bits_as_float(bits[i]);
  }

  // ANY_LAYOUT has no branch, which would undo CK's instruction schedule: it issues a load of each size, and those of
  // the wrong size are out of bounds. To save loads, each lane loads one row of the wave. The loads run one K tile
  // ahead, so that converting them does not wait for the latest loads of x and w.
  u32 next_words[BLOCKS_PER_TILE];
  u16 next_halves[BLOCKS_PER_TILE];
  u8 next_bytes[BLOCKS_PER_TILE];

  DEVICE void load_next_bits(int first_block) {
#pragma unroll
    for (int i = 0; i < BLOCKS_PER_TILE; i++) {
      const auto get_buffer = [&](int size_shift) {
        const u32 byte_count = get_size_shift(type) == size_shift ? OUT_OF_BOUNDS : 0;
        return make_buffer(base + (first_block + i) * block_bytes, first_block + i < end_block ? byte_count : 0);
      };
      next_words[i] = __builtin_amdgcn_raw_buffer_load_b32(get_buffer(2), row_offsets[0], 0, 0);
      next_halves[i] = __builtin_amdgcn_raw_buffer_load_b16(get_buffer(1), row_offsets[0], 0, 0);
      next_bytes[i] = __builtin_amdgcn_raw_buffer_load_b8(get_buffer(0), row_offsets[0], 0, 0);
    }
  }

  DEVICE void convert_next_bits() {
#pragma unroll
    for (int i = 0; i < BLOCKS_PER_TILE; i++) {
      const auto select_bits = [&](int own_type, float value) { return float_as_bits(value) & -u32(type == own_type); };
      const u32 bits = next_words[i] | select_bits(BFLOAT16, convert_from_bfloat16(next_halves[i])) |
                       select_bits(FLOAT16, convert_from_float16(next_halves[i])) |
                       select_bits(FLOAT8_E8M0FNU, convert_from_e8m0(next_bytes[i]));
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        values[row][i] = bits_as_float(ROWS == 1 ? bits : read_lane(bits, row * MFMA + get_lane_index() % MFMA));
    }
  }
};

template <int ROWS>
DEVICE ScaleCopy<ROWS> make_scale_copy(ScaleAccess access, const void* base, i64 block_bytes, int type,
                                       const WorkTile& tile) {
  return {access, static_cast<const u8*>(base), block_bytes, type, int(u32(tile.k_start) / SCALE_BLOCK),
          int(u32(tile.k_start + tile.k_length + SCALE_BLOCK - 1) / SCALE_BLOCK)};
}

// An ANY_LAYOUT copy whose row offsets count from `row`.
template <int ROWS>
DEVICE ScaleCopy<ROWS> make_scale_copy(const void* scales, const ScaleLayout& layout, int row, const WorkTile& tile) {
  return make_scale_copy<ROWS>(ANY_LAYOUT, layout.get_address(scales, tile.group, row, 0),
                               layout.column_stride << get_size_shift(layout.type), layout.type, tile);
}

struct BlockScales {
  ScaleCopy<REPEATS_M> x;
  ScaleCopy<1> w;
};

// A column that has this wave's scale of w.
DEVICE int get_scale_column(const WorkTile& tile) {
  static_assert(SCALE_BLOCK % WAVE_N == 0, "a wave's columns share one scale");
  return tile.column + (SCALE_BLOCK % TILE_N == 0 ? 0 : min_of<int>(get_wave_column(), tile.column_count - 1));
}

// The tile row whose scale this lane loads for repeat `m`. Rows past the tile's end repeat its last row.
DEVICE u32 get_scale_row(ScaleAccess access, const WorkTile& tile, int m) {
  const int row = access == ANY_LAYOUT ? get_wave_row() + get_lane_index() % WAVE_M : get_lane_row() + m * MFMA;
  return min_of(row, tile.row_count - 1);
}

// `column` is wave-uniform, and is any column that has this wave's scale of w.
DEVICE BlockScales make_block_scales(ScaleAccess access, const Launch& launch, const WorkTile& tile, u32 column) {
  const ScaleLayout &x_layout = get_arguments().x_scales, &w_layout = get_arguments().w_scales;
  if (access == ANY_LAYOUT) {
    BlockScales scales{make_scale_copy<REPEATS_M>(launch.x_scale, x_layout, tile.row, tile),
                       make_scale_copy<1>(launch.w_scale, w_layout, column, tile)};
    const u32 offset =
        x_layout.get_offset(0, tile.row + get_scale_row(access, tile, 0), 0) - x_layout.get_offset(0, tile.row, 0);
    scales.x.row_offsets[0] = offset << get_size_shift(x_layout.type);
    return scales;
  }
  const u8 *x = launch.x_scale, *w = launch.w_scale;
  if (tile.group) {
    x += tile.group * x_layout.group_stride * sizeof(float);
    w += tile.group * w_layout.group_stride * sizeof(float);
  }
  BlockScales scales{make_scale_copy<REPEATS_M>(access, x, launch.x_scale_column_bytes, FLOAT32, tile),
                     make_scale_copy<1>(access, w, launch.w_scale_column_bytes, FLOAT32, tile)};
  for (int m = 0; m < REPEATS_M; m++) {
    const u32 row = tile.row + get_scale_row(access, tile, m);
    scales.x.row_offsets[m] = (row >> launch.x_scale_row_shift) * launch.x_scale_row_bytes;
  }
  scales.w.row_offsets[0] = column / SCALE_BLOCK * launch.w_scale_row_bytes;
  return scales;
}

// Calls `function(access)` with the launch's ScaleAccess as a constant. `function` should issue the first loads of x
// and w itself: the compiler would wait for loads that are pending at this branch.
template <class Function>
DEVICE void dispatch_scale_access(const Launch& launch, Function function) {
  if (BLOCKS_PER_TILE > 1 && launch.scale_access >= FP32_VECTORS) function(FP32_VECTORS);
  else if (launch.scale_access != ANY_LAYOUT) function(FP32_SCALARS);
  else function(ANY_LAYOUT);
}
