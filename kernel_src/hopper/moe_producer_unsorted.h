// The x producer of an UNSORTED kernel, whose tiles have one row. It computes and quantizes that row itself, so a layer
// with a few pairs needs neither the routing kernel nor the activation kernel.
#include "hopper/moe_layout.h"
#include "moe/vectors.h"

DEVICE FloatVector load_input_vector(const Arguments& args, u32 pair, u32 vector_index, bool is_valid) {
  if (args.projection == DOWN)
    return load_activated_vector(args, args.gate_up, args.activation, args.k, pair, vector_index, is_valid);
  const u32 token = pair / u32(args.routing.top_k);
  HalfVector vector = {};
  if (is_valid && vector_index * VECTOR_SIZE < args.k)
    vector = static_cast<const HalfVector*>(args.x)[token * (args.x_row_stride / VECTOR_SIZE) + vector_index];
  return vector.convert_to_float(args.x_type);
}

// The threads quantize BATCH K blocks at a time. A block's scale is published with its stage, on `stage_full`.
DEVICE void run_quantizing_producer(const Arguments& args, SharedStorage& shared, int thread) {
  constexpr int BATCH = X_PRODUCER_THREADS / LANES_PER_GROUP;
  static_assert(!UNSORTED || (STAGE_K_BLOCKS == 1 && SCALE_K_BLOCKS % BATCH == 0), "unsupported tile");
  const int own_block = thread / LANES_PER_GROUP, vector_in_block = thread % LANES_PER_GROUP;
  wait_for_prior_grid();
  PipelineState<STAGES> stage_state;
  PipelineState<2> scale_state;
  for (PipelineState<CONTEXTS> tile_state;; tile_state.advance()) {
    const WorkTile tile = shared.wait_for_tile(tile_state);
    if (!tile.is_valid()) return;
#pragma unroll 1
    for (int first_block = 0; first_block < tile.k_tile_count; first_block += BATCH) {
      const int block_count = min(BATCH, tile.k_tile_count - first_block), scale_index = first_block % SCALE_K_BLOCKS;
      const u32 vector_index = (tile.first_k_block + first_block) * LANES_PER_GROUP + thread;
      const QuantizedVector quantized =
          quantize_vector(load_input_vector(args, tile.row, vector_index, own_block < block_count));
      shared.scales_empty[scale_state.index].wait(scale_state.phase ^ 1);
      if (vector_in_block == 0)
        shared.scales.x[0][scale_state.index * SCALE_K_BLOCKS + scale_index + own_block] = quantized.scale;
#pragma unroll 1
      for (int block = 0; block < block_count; ++block, stage_state.advance()) {
        shared.stage_empty[stage_state.index].wait(stage_state.phase ^ 1);
        if (block == own_block) {
          // The swizzle does not permute row 0.
          reinterpret_cast<u64*>(shared.stages[stage_state.index].x[0])[vector_in_block] = quantized.bytes;
          fence_async_proxy();
        }
        __syncwarp();
        if (elect_one_sync()) shared.stage_full[stage_state.index].arrive();
      }
      if (scale_index + BATCH == SCALE_K_BLOCKS || first_block + BATCH >= tile.k_tile_count) scale_state.advance();
    }
  }
}
