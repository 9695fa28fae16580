// The scale producer warp: copies scales (with cp.async) and bias into shared memory, at any strides. It competes with
// the consumer warps for issue slots, so its loops are short. Entries for out-of-bounds rows and columns stay
// uninitialized, because the epilogue never stores those results.
#include "hopper/tile_scheduler.h"

// Copies VECTOR_SIZE floats from row `first_row + i` to `destination[i * PITCH]`, for i = 0, STEP, 2 STEP and so on
// below `row_count`, which is at most MAX_ROWS.
template <int MAX_ROWS, int STEP, int PITCH = 1, int VECTOR_SIZE = 1>
DEVICE void copy_scales(float* destination, const float* scales, const ScaleLayout& layout, int first_row,
                        int row_count, int source_bytes = 4) {
  constexpr int UNROLL = MAX_ROWS < 8 * STEP ? (MAX_ROWS + STEP - 1) / STEP : 8;
  const bool has_constant_stride = layout.row_shift == 0 && layout.row_stride < (1 << 24);
  const u32 step_bytes = u32(layout.row_stride) * (STEP * 4), batch_rows = has_constant_stride ? UNROLL * STEP : STEP;
#pragma unroll 1
  for (u32 address = get_shared_address(destination); row_count > 0;
       row_count -= batch_rows, first_row += batch_rows, address += 4 * PITCH * batch_rows) {
    const float* source = scales + (u32(first_row) >> int(layout.row_shift)) * layout.row_stride;
    const int row_limit = has_constant_stride ? row_count : 1;
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (i * STEP < row_limit)
        cp_async<VECTOR_SIZE>(address + 4 * PITCH * STEP * i, offset_pointer(source, i, step_bytes), source_bytes);
  }
}

// The same for narrow scales, which cp.async cannot convert. Writes zeros unless `is_valid`.
template <int STEP, int PITCH = 1>
DEVICE void convert_scales(float* destination, const void* scales, const ScaleLayout& layout, int first_row,
                           int row_count, bool is_valid = true) {
  constexpr int BATCH = 4;  // loads in flight, within the producer's register budget
#pragma unroll 1
  for (int row = 0; row < row_count; row += BATCH * STEP) {
    u32 bits[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 source_row = u32(first_row + min(row + i * STEP, row_count - 1)) >> int(layout.row_shift);
      bits[i] = load_narrow_scale(scales, source_row * layout.row_stride, layout.type);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (row + i * STEP < row_count)
        destination[(row + i * STEP) * PITCH] = is_valid ? convert_narrow_scale(bits[i], layout.type) : 0.0f;
  }
}

// Broadcasts `value` if `scales` is null.
template <int COUNT>
DEVICE void load_row_scales(float* destination, const void* scales, float value, const ScaleLayout& layout,
                            const WorkTile& tile, int row_begin, int row_end) {
  const int lane = get_lane_index();
  if (scales) {
    const int row_count = min(COUNT, row_end - row_begin) - lane;
    if (layout.type == FLOAT32)
      copy_scales<COUNT, 32>(destination + lane, static_cast<const float*>(scales) + tile.group * layout.group_stride,
                             layout, row_begin + lane, row_count);
    else
      convert_scales<32>(destination + lane, layout.get_address(scales, tile.group, 0, 0), layout, row_begin + lane,
                         row_count);
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i += 32)
      if (i + lane < COUNT) destination[i + lane] = value;
  }
}

DEVICE void load_epilogue_inputs(const Gemm& gemm, TileContext& context, const WorkTile& tile) {
  if constexpr (!BLOCK_SCALED) {
    const bool in_group = tile.group < gemm.groups;
    if constexpr (!QUANTIZES_X)
      load_row_scales<TILE_M>(context.x_scale, in_group ? gemm.x_scale : nullptr, in_group ? gemm.x_scale_value : 0,
                              gemm.x_scales, tile, tile.row, tile.row_end);
    load_row_scales<TILE_N>(context.w_scale, in_group ? gemm.w_scale : nullptr, in_group ? gemm.w_scale_value : 0,
                            gemm.w_scales, tile, tile.column, tile.column_end);
  }
  if (!gemm.bias) return;
#pragma unroll 2
  for (int i = get_lane_index(); i < tile.column_end - tile.column; i += 32)
    context.bias[i] = tile.group < gemm.groups ? gemm.load_bias(tile.group, tile.column + i) : 0;
}

// Consecutive lanes read along K, VECTOR_SIZE K blocks each, so that reads of row-major scales coalesce into sectors.
template <int VECTOR_SIZE>
DEVICE void load_x_block_scales(const Gemm& gemm, const WorkTile& tile, float* destination, int first_k_block,
                                int remaining_k_blocks) {
  constexpr int LANES_PER_ROW = SCALE_K_BLOCKS / VECTOR_SIZE;
  const int k_block = get_lane_index() % LANES_PER_ROW * VECTOR_SIZE, row = get_lane_index() / LANES_PER_ROW;
  const int valid_count = max(0, min(VECTOR_SIZE, remaining_k_blocks - k_block));
  const int row_count = min(TILE_M, tile.row_end - tile.row);
  const ScaleLayout& layout = gemm.x_scales;
  const int source_k_block = valid_count ? first_k_block + k_block : 0;
  destination += row * X_SCALE_PITCH + k_block;
  if (VECTOR_SIZE > 1 || layout.type == FLOAT32)
    copy_scales<TILE_M, 32 / LANES_PER_ROW, X_SCALE_PITCH, VECTOR_SIZE>(
        destination, static_cast<const float*>(gemm.x_scale) + layout.get_offset(tile.group, 0, source_k_block), layout,
        tile.row + row, row_count - row, 4 * valid_count);
  else
    convert_scales<32 / LANES_PER_ROW, X_SCALE_PITCH>(destination,
                                                      layout.get_address(gemm.x_scale, tile.group, 0, source_k_block),
                                                      layout, tile.row + row, row_count - row, valid_count);
}

// Scales past K are zero-filled: the last K tile may extend past K, and must not be multiplied by a stale NaN.
DEVICE void load_block_scales(const Gemm& gemm, SharedStorage& shared, PipelineState<2>& scale_state,
                              const WorkTile& tile, int first_k_tile) {
  const ScaleLayout& x = gemm.x_scales;
  // k_block_count must be a multiple of 4 too, or the last vector of a row would be partly out of bounds.
  const u32 k_block_count = u32(gemm.k + BLOCK_K - 1) / BLOCK_K;
  const u32 misalignment =
      u64(gemm.x_scale) / 4 | x.row_stride | x.group_stride | first_k_tile * STAGE_K_BLOCKS | k_block_count;
  const bool is_vectorized = x.type == FLOAT32 && x.column_stride == 1 && misalignment % 4 == 0;
  const int lane_k_block = get_lane_index() % SCALE_K_BLOCKS;
#pragma unroll 1
  for (int k_tile = 0; k_tile < tile.k_tile_count; k_tile += SCALE_K_TILES, scale_state.advance()) {
    const int first_k_block = (first_k_tile + k_tile) * STAGE_K_BLOCKS;
    const int remaining_k_blocks = k_block_count - first_k_block;
    const int offset = scale_state.index * SCALE_K_BLOCKS;
    shared.scales_empty[scale_state.index].wait(scale_state.phase ^ 1);
    // x's copies go first, so that they are in flight while a narrow scale of w loads.
    if constexpr (!QUANTIZES_X) {
      float* destination = shared.scales.x[0] + offset;
      if (is_vectorized) load_x_block_scales<4>(gemm, tile, destination, first_k_block, remaining_k_blocks);
      else load_x_block_scales<1>(gemm, tile, destination, first_k_block, remaining_k_blocks);
    }
#pragma unroll 1
    for (int i = get_lane_index() / SCALE_K_BLOCKS; i < W_SCALES; i += 32 / SCALE_K_BLOCKS) {
      const int column = min(tile.column + i * SCALE_COLUMNS, int(gemm.n) - 1);
      float* destination = &shared.scales.w[offset + lane_k_block][i];
      const void* source = gemm.w_scales.get_address(gemm.w_scale, tile.group, column, first_k_block + lane_k_block);
      if (lane_k_block < remaining_k_blocks) copy_scale(destination, source, gemm.w_scales.type);
      else *destination = 0.0f;
    }
    shared.scales_full[scale_state.index].arrive_after_cp_async();
  }
}

// w's scales miss L2 whenever w does. Without a prefetch, their loads would queue for DRAM behind the TMA loads of w.
DEVICE void prefetch_w_scales(const Gemm& gemm, const WorkTile& tile, int first_k_tile) {
  const int lane_k_block = BLOCK_SCALED ? get_lane_index() * SCALE_K_BLOCKS : 0;
  const int k_block = BLOCK_SCALED ? first_k_tile * STAGE_K_BLOCKS + lane_k_block : 0;
  const int column = tile.column + (BLOCK_SCALED ? 0 : get_lane_index() * TILE_N / 32);
  if (gemm.w_scale && lane_k_block < tile.k_tile_count * STAGE_K_BLOCKS && column < tile.column_end &&
      k_block * BLOCK_K < gemm.k)
    prefetch_l2_line(gemm.w_scales.get_address(gemm.w_scale, tile.group, column, k_block));
}

// The first wgmma needs its block scales, so their prefetch does not wait for the TMA producer to publish the tile.
DEVICE void prefetch_first_block_scales(const Arguments& args, const ClusterCoord& cluster) {
  if (TileScheduler<SUPPORTS_MULTICAST> scheduler(args, cluster); scheduler.is_first_wave_in_band())
    prefetch_w_scales(args.gemm, scheduler.get_first_tile_in_band(), cluster.first_k_tile);
}

DEVICE void run_scale_producer(const Gemm& gemm, SharedStorage& shared, const ClusterCoord& cluster) {
  PipelineState<2> tile_state, scale_state;
  for (bool is_first_tile = true;; is_first_tile = false, tile_state.advance()) {
    const WorkTile tile = shared.wait_for_tile(tile_state);
    if (!tile.is_valid()) return;
    if (is_first_tile || BLOCK_SCALED) prefetch_w_scales(gemm, tile, cluster.first_k_tile);
    if (is_first_tile) wait_for_prior_grid();
    if constexpr (BLOCK_SCALED) load_block_scales(gemm, shared, scale_state, tile, cluster.first_k_tile);
    load_epilogue_inputs(gemm, shared.contexts[tile_state.index], tile);
    shared.epilogue_inputs_full[tile_state.index].arrive_after_cp_async();
  }
}
