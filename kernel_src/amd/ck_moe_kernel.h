// One projection of a MoE layer: the block-scale pipeline, with a tile scheduler that reads the routing kernel's table
// and a copy that gathers x's rows. The epilogue applies per-row and per-tensor weight scales, and the bias.
// Include ck_block_pipeline.h or ck_block_preshuffled_pipeline.h first.
#include "moe/tile_order.h"

// Returns false if the workgroup is idle. The grid covers the most row tiles that any routing can need.
DEVICE bool schedule_moe_tile(const MoeGemm& gemm, WorkTile& tile) {
  const u32 tiles_per_row_tile = get_tiles_per_row_tile(gemm);
  const u32 count = gemm.get_buffer<RoutingSummary>(0)->row_tile_count[gemm.projection] * tiles_per_row_tile;
  if (get_workgroup_index() >= count) return false;
  const u32 index = remap_xcd(get_workgroup_index(), count);
  const RowTile entry = gemm.get_buffer<RowTile>(gemm.row_tiles_offset)[index / tiles_per_row_tile];
  const MoeTileCoord coord = compute_tile_coord(gemm, entry, index, TILE_M);
  tile.group = entry.expert;
  tile.row = coord.row, tile.row_count = min_of(TILE_M, entry.row_end - coord.row);
  tile.column = coord.column_tile * TILE_N, tile.column_count = min_of<int>(TILE_N, gemm.n - tile.column);
  tile.split = coord.split, tile.k_start = coord.split * gemm.k_per_split;
  tile.k_length = min_of<int>(gemm.k_per_split, (gemm.k + LOAD_BYTES - 1) / LOAD_BYTES * LOAD_BYTES - tile.k_start);
  tile.w = gemm.get_w() + tile.group * gemm.w_group_stride;
  return true;
}

// The input row of a tile's row, counted from get_base_row. Rows past the tile's end repeat its last row.
DEVICE u32 load_relative_row(const MoeGemm& gemm, const WorkTile& tile, int row) {
  row = min_of(row, tile.row_count - 1);
  return gemm.projection == GATE_UP ? gemm.get_buffer<u32>(gemm.row_tokens_offset)[tile.row + row] : row;
}

// An Operand with a separate offset for each of a thread's rows.
struct GatheredOperand {
  static constexpr int ROWS_PER_STEP = TileCopy<TILE_M>::ROWS_PER_STEP, STEPS = TileCopy<TILE_M>::STEPS;
  __amdgpu_buffer_rsrc_t buffer;
  int k_length;
  u32 row_offsets[STEPS];

  DEVICE GatheredOperand(const MoeGemm& gemm, const WorkTile& tile) : k_length(tile.k_length) {
    const u32 row_stride = gemm.input.get_row_stride();
    const u8* values = gemm.get_buffer<u8>(gemm.input.values_offset);
    buffer = make_buffer(values + gemm.get_base_row(tile.row) * row_stride + tile.k_start, OUT_OF_BOUNDS);
#pragma unroll
    for (int step = 0; step < STEPS; step++)
      row_offsets[step] =
          load_relative_row(gemm, tile, get_thread_index() / LOADS_PER_ROW + step * ROWS_PER_STEP) * row_stride;
  }

  DEVICE Vector<u32, 4> load(int, int k, int row_offset) const {
    const u32 offset = row_offsets[row_offset / ROWS_PER_STEP] + (k < k_length ? k : OUT_OF_BOUNDS);
    return __builtin_amdgcn_raw_buffer_load_b128(buffer, offset, 0, 0);
  }
};

DEVICE ScaleCopy<REPEATS_M> make_x_scale_copy(const MoeGemm& gemm, const WorkTile& tile) {
  const u32 row_bytes = gemm.input.scale_row_stride * sizeof(float);
  const u8* base = gemm.get_buffer<u8>(gemm.input.scales_offset) + gemm.get_base_row(tile.row) * row_bytes;
  auto copy = make_scale_copy<REPEATS_M>(FP32_SCALARS, base, sizeof(float), FLOAT32, tile);
  for (int m = 0; m < REPEATS_M; m++)
    copy.row_offsets[m] = load_relative_row(gemm, tile, get_scale_row(FP32_SCALARS, tile, m)) * row_bytes;
  return copy;
}

DEVICE bool has_fp32_w_scales(const MoeGemm& gemm) {
  const ScaleLayout& layout = gemm.w_scales;
  return !gemm.has_block_scales ||
         (layout.type == FLOAT32 && layout.column_stride * gemm.input.group_count < OUT_OF_BOUNDS / sizeof(float));
}

// `column` is any column that has this wave's scale.
DEVICE ScaleCopy<1> make_fp32_w_scale_copy(const MoeGemm& gemm, const WorkTile& tile, int column) {
  const void* base = &gemm.get_buffer<RoutingSummary>(0)->unit_scale;
  if (gemm.has_block_scales)
    base = static_cast<const float*>(gemm.get_w_scale()) + gemm.w_scales.get_offset(tile.group, column, 0);
  const i64 block_bytes = gemm.has_block_scales ? gemm.w_scales.column_stride * sizeof(float) : 0;
  return make_scale_copy<1>(FP32_SCALARS, base, block_bytes, FLOAT32, tile);
}

DEVICE EpilogueTerms load_moe_terms(const MoeGemm& gemm, const WorkTile& tile) {
  const int column = get_term_column(tile);
  return {gemm.has_column_terms(), /*x_scale*/ 1.0f, gemm.load_column_scale(tile.group, column),
          {float_as_bits(gemm.load_column_bias(tile.group, column, tile.split))}};
}

DEVICE Output get_moe_output(const MoeGemm& gemm, const WorkTile& tile) {
  const Partials& partials = gemm.output;
  const i64 split_offset = tile.split * partials.split_stride * sizeof(float);  // only fp32 output is split
  return {gemm.get_buffer<u8>(partials.offset + split_offset), partials.row_stride << get_size_shift(partials.type),
          1 << get_size_shift(partials.type), int(partials.type)};
}

CK_KERNEL(const MoeGemm gemm) {
  SHARED Shared shared;
  WorkTile tile;
  if (!schedule_moe_tile(gemm, tile)) return;

  // w loads first, because x's addresses wait for the row table.
  auto w_copy = make_w_copy(gemm.w_row_stride, tile);
  prefetch_tiles(w_copy);
  TileCopy<TILE_M, GatheredOperand> x_copy{GatheredOperand(gemm, tile)};
  const ScaleCopy<REPEATS_M> x_scales = make_x_scale_copy(gemm, tile);
  prefetch_tiles(x_copy);
  const EpilogueTerms terms = load_moe_terms(gemm, tile);
  const Output output = get_moe_output(gemm, tile);

  Accumulators accumulators;
  const auto run_mainloop = [&](ScaleCopy<1> w_scales) __attribute__((always_inline)) {
    run_block_pipeline(tile, x_copy, w_copy, {x_scales, w_scales}, shared, accumulators);
  };
  if (has_fp32_w_scales(gemm)) run_mainloop(make_fp32_w_scale_copy(gemm, tile, get_scale_column(tile)));
  else run_mainloop(make_scale_copy<1>(gemm.get_w_scale(), gemm.w_scales, get_scale_column(tile), tile));
  run_epilogue(output, tile, terms, accumulators, shared.staging);
}
