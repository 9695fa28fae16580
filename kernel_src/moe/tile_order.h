// Maps a linear tile index to a work tile of a projection, for both vendors' tile schedulers.
#include "moe/arguments.h"

struct MoeTileCoord {
  int row, column_tile, split;
};

// Row tile r owns the indices from r × get_tiles_per_row_tile(gemm), so one table lookup gives an index's expert.
DEVICE u32 get_tiles_per_row_tile(const MoeGemm& gemm) {
  return u32(gemm.column_tile_count) * u32(gemm.output.split_count);
}

// An expert's tiles are rasterized in bands of row tiles, rows first, so that concurrent tiles share x and w in L2.
DEVICE MoeTileCoord compute_tile_coord(const MoeGemm& gemm, RowTile entry, u32 linear_index, u32 tile_height) {
  constexpr u32 BAND_HEIGHT = 12;
  const u32 tiles_per_row_tile = get_tiles_per_row_tile(gemm), split_count = gemm.output.split_count;
  const u32 row_tile_count = (entry.row_end - entry.row_begin + tile_height - 1) / tile_height;
  u32 index = linear_index - entry.first_row_tile * tiles_per_row_tile, row_tile = 0;
  if (row_tile_count > 1) {
    const u32 first_row_tile = index / (BAND_HEIGHT * tiles_per_row_tile) * BAND_HEIGHT;
    const u32 height = row_tile_count - first_row_tile < BAND_HEIGHT ? row_tile_count - first_row_tile : BAND_HEIGHT;
    index -= first_row_tile * tiles_per_row_tile;
    row_tile = first_row_tile + index % height;
    index /= height;
  }
  const u32 column_tile = split_count > 1 ? index / split_count : index;
  return {int(entry.row_begin + row_tile * tile_height), int(column_tile), int(index - column_tile * split_count)};
}
