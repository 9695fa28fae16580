// The producers of the MoE GEMM that use cp.async: two warps gather x's rows, and one copies the scales and bias.
// Rows past a tile's row_count hold arbitrary values, because the epilogue never stores those results.
#include "hopper/moe_layout.h"

// The byte offsets of tile rows `first_row`, `first_row + STEP` and so on. The first GEMM reads one row per token.
// Rows past the tile's end repeat its last row, because a predicate on each copy would triple the instruction count.
template <int STEP, int COUNT>
DEVICE void load_row_offsets(const Arguments& args, const WorkTile& tile, int first_row, u32 row_bytes,
                             u32 (&offsets)[COUNT]) {
  const u32* row_tokens = args.get_buffer<u32>(args.row_tokens_offset) + tile.row;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) offsets[i] = min(first_row + i * STEP, tile.row_count - 1);
  if (args.projection == GATE_UP) {
#pragma unroll
    for (u32& offset : offsets) offset = row_tokens[offset];
  }
#pragma unroll
  for (u32& offset : offsets) offset *= row_bytes;
}

// Calls `copy(i)` for each step of STEP rows, but only for the quarters of the tile that have a row.
template <int STEP, class Copy>
DEVICE void for_each_row_step(int row_count, Copy copy) {
#pragma unroll
  for (int i = 0; i < TILE_M / STEP; ++i) {
    if (i * STEP % (TILE_M / 4) == 0 && i * STEP >= row_count) return;
    copy(i);
  }
}

// Eight threads copy one row of a K block, into the 128-byte swizzled layout that TMA would produce.
DEVICE void run_gather_producer(const Arguments& args, SharedStorage& shared, int thread) {
  constexpr int ROW_STEP = X_PRODUCER_THREADS / 8, STEPS = TILE_M / ROW_STEP;
  static_assert(ROW_STEP == 8, "the swizzle repeats every 8 rows");
  const int first_row = thread / 8, vector = thread % 8;
  const u32 first_address = get_shared_address(shared.stages[0].x[0]) + first_row * BLOCK_K + (vector ^ first_row) * 16;
  wait_for_prior_grid();
  PipelineState<STAGES> stage_state;
  for (PipelineState<CONTEXTS> tile_state;; tile_state.advance()) {
    const WorkTile tile = shared.wait_for_tile(tile_state);
    if (!tile.is_valid()) return;
    u32 offsets[STEPS];
    load_row_offsets<ROW_STEP>(args, tile, first_row, args.input.get_row_stride(), offsets);
    const u8* base = args.get_buffer<u8>(args.input.values_offset) + vector * 16 +
                     args.get_base_row(tile.row) * args.input.get_row_stride();
    const int row_count = make_warp_uniform(tile.row_count);
    const int k_block_end = tile.first_k_block + tile.k_tile_count * STAGE_K_BLOCKS;
#pragma unroll 1
    for (int k_block = tile.first_k_block; k_block < k_block_end; k_block += STAGE_K_BLOCKS, stage_state.advance()) {
      shared.stage_empty[stage_state.index].wait(stage_state.phase ^ 1);
#pragma unroll
      for (int block = 0; block < STAGE_K_BLOCKS; ++block) {
        const bool is_past_k = block > 0 && k_block + block >= args.input.group_count;
        const u8* source = base + (is_past_k ? 0 : k_block + block) * BLOCK_K;
        const u32 address = first_address + stage_state.index * sizeof(OperandStage) + block * TILE_M * BLOCK_K;
        for_each_row_step<ROW_STEP>(row_count, [&](int i) {
          cp_async_vector(address + i * ROW_STEP * BLOCK_K, source + offsets[i], is_past_k ? 0 : 16);
        });
      }
      shared.stage_full[stage_state.index].arrive_on_cp_async_completion();
    }
  }
}

// If a K tile can extend past K, the scales there are zero-filled, so that no stale NaN is multiplied.
DEVICE void load_block_scales(const Arguments& args, SharedStorage& shared, PipelineState<2>& scale_state,
                              const WorkTile& tile) {
  constexpr int ROW_STEP = 16, STEPS = TILE_M / ROW_STEP;  // two lanes copy four scales each of one row
  const int lane = get_lane_index(), first_row = lane / 2;
  u32 offsets[STEPS];
  if constexpr (!UNSORTED) load_row_offsets<ROW_STEP>(args, tile, first_row, 4 * args.input.scale_row_stride, offsets);
  const float* base =
      args.get_buffer<float>(args.input.scales_offset) + args.get_base_row(tile.row) * args.input.scale_row_stride;
  const int row_count = UNSORTED ? 0 : make_warp_uniform(tile.row_count);  // the quantizing producer writes x's scales
  const int k_block_end = tile.first_k_block + tile.k_tile_count * STAGE_K_BLOCKS;
#pragma unroll 1
  for (int k_block = tile.first_k_block; k_block < k_block_end; k_block += SCALE_K_BLOCKS, scale_state.advance()) {
    const int offset = scale_state.index * SCALE_K_BLOCKS, lane_k_block = k_block + lane % 2 * 4;
    const int valid_count = max(0, min(4, int(args.input.group_count) - lane_k_block));
    const u8* source = reinterpret_cast<const u8*>(base + (valid_count ? lane_k_block : 0));
    shared.scales_empty[scale_state.index].wait(scale_state.phase ^ 1);
    // Lane l handles K block l % 8 of box l / 8. The epilogue applies per-row and per-tensor scales.
    if (lane < BOXES * SCALE_K_BLOCKS) {
      float* destination = &shared.scales.w[offset + lane % SCALE_K_BLOCKS][lane / SCALE_K_BLOCKS];
      const void* scale = get_w_scale_address(args, tile, lane / SCALE_K_BLOCKS, k_block + lane % SCALE_K_BLOCKS);
      if (args.has_block_scales) copy_scale(destination, scale, args.w_scales.type);
      else *destination = 1.0f;
    }
    const u32 address = get_shared_address(&shared.scales.x[first_row][offset + lane % 2 * 4]);
    for_each_row_step<ROW_STEP>(row_count, [&](int i) {
      cp_async_vector(address + i * ROW_STEP * X_SCALE_PITCH * 4, source + offsets[i],
                      STAGE_K_BLOCKS > 1 ? 4 * valid_count : 16);
    });
    shared.scales_full[scale_state.index].arrive_after_cp_async();
  }
}

// Columns past the end of the matrix get a scale and a bias of 0, so a partial group is padded with zeros.
DEVICE void load_column_terms(const Arguments& args, TileContext& context, const WorkTile& tile) {
  const int column_end = FUSES_ACTIVATION ? int(args.n) / 2 : int(args.n);
  const auto get_w_row = [&](int i) {
    return tile.column + i % OUTPUT_COLUMNS < column_end ? get_box_row(args, tile, i / BOX_ROWS) + i % BOX_ROWS : -1;
  };
  // The scales are copied asynchronously, because a tile with a short K takes less time than a load from DRAM.
#pragma unroll 2
  for (int i = get_lane_index(); i < TILE_N; i += 32) {
    const int w_row = get_w_row(i);
    if (w_row >= 0 && !args.has_block_scales && args.get_w_scale())
      copy_scale(&context.w_scale[i], args.w_scales.get_address(args.get_w_scale(), tile.expert, w_row, 0),
                 args.w_scales.type);
    else context.w_scale[i] = w_row >= 0 ? args.load_column_scale(tile.expert, w_row) : 0.0f;
  }
#pragma unroll 4
  for (int i = get_lane_index(); i < TILE_N; i += 32)
    context.bias[i] = get_w_row(i) >= 0 ? args.load_column_bias(tile.expert, get_w_row(i), tile.split) : 0.0f;
}

DEVICE void run_scale_producer(const Arguments& args, SharedStorage& shared) {
  if (args.projection == GATE_UP) wait_for_prior_grid();
  launch_dependent_grids();
  wait_for_prior_grid();
  PipelineState<2> scale_state;
  for (PipelineState<CONTEXTS> tile_state;; tile_state.advance()) {
    const WorkTile tile = shared.wait_for_tile(tile_state);
    if (!tile.is_valid()) return;
    load_block_scales(args, shared, scale_state, tile);
    if (args.has_column_terms()) load_column_terms(args, shared.contexts[tile_state.index], tile);
    shared.epilogue_inputs_full[tile_state.index].arrive_after_cp_async();
  }
}
