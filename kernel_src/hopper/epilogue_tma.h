// The TMA epilogue, for 16-bit output with 16-byte aligned rows. The consumer warps write a tile to the staging buffer
// in shared memory and start the next tile, while the store warp issues the TMA stores.
#include "hopper/epilogue.h"
#include "hopper/layout.h"

// A warpgroup's output is one row of TMA boxes or, if SWAPPED, one column of two boxes.
constexpr int BOX_ROWS = SWAPPED ? TILE_M / 2 : 64, BOX_COLUMNS = gcd(TILE_N, 64), BOX_VECTORS = BOX_COLUMNS / 8;
constexpr int BOXES = SWAPPED ? 2 : TILE_N / BOX_COLUMNS;

// Byte offset of a vector of 8 values in the staging buffer, which holds swizzled subtiles of TILE_M × BOX_COLUMNS.
DEVICE u32 get_staging_offset(u32 row, u32 vector) {
  return ((vector / BOX_VECTORS * TILE_M + row) * BOX_VECTORS + (vector ^ row * BOX_VECTORS / 8) % BOX_VECTORS) * 16;
}

// Loading a scale for each column of B dominates the cost, so a per-tensor scale of B is loaded once.
DEVICE void scale_accumulators(const Gemm& gemm, const TileContext& context, int warp,
                               const Accumulators& accumulators, Accumulators& scaled) {
  const int first_a = 16 * warp + get_lane_index() / 4, first_b = get_lane_index() % 4 * 2;
  const float* a_scale = SWAPPED ? context.w_scale : context.x_scale;
  const float* b_scale = SWAPPED ? context.x_scale : context.w_scale;
  const auto apply_scales = [&](auto get_b_scale) {
    const float upper_scale = a_scale[first_a], lower_scale = a_scale[first_a + 8];
#pragma unroll
    for (int i = 0; i < TILE_B / 2; ++i)
      scaled[i] = apply_scales_and_bias<APPLY_SCALE>(
          accumulators[i], {.scale = (i % 4 < 2 ? upper_scale : lower_scale) * get_b_scale(i)});
  };
  if constexpr (BLOCK_SCALED) {  // the mainloop has applied the scales
#pragma unroll
    for (int i = 0; i < TILE_B / 2; ++i) scaled[i] = accumulators[i];
  } else if ((SWAPPED ? gemm.x_scales : gemm.w_scales).row_stride) {
    apply_scales([&](int i) { return b_scale[first_b + i / 4 * 8 + i % 2]; });
  } else {
    apply_scales([tensor_scale = b_scale[0]](int) { return tensor_scale; });
  }
}

template <bool HAS_BIAS>
DEVICE void store_to_staging(u32 staging, int warp, const Accumulators& scaled, const float* bias, bool is_bfloat16) {
  const int lane = get_lane_index();
  const auto get_value = [&](int i) {
    const int column = SWAPPED ? 16 * warp + lane / 4 + i % 4 / 2 * 8 : lane % 4 * 2 + i / 4 * 8 + i % 2;
    return HAS_BIAS ? apply_scales_and_bias<ADD_BIAS>(scaled[i], {.bias = bias[column]}) : scaled[i];
  };
#pragma unroll
  for (int j = 0; j < FRAGMENTS; j += 2) {
    u32 packed[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      packed[i] = pack_pair(get_value(4 * j + 2 * i), get_value(4 * j + 2 * i + 1), is_bfloat16);
    // The second term is a constant: the swizzle is invariant under whole subtiles and multiples of 8 rows.
    const u32 offset = SWAPPED ? get_staging_offset(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2) +
                                     get_staging_offset(8 * j, 0)
                               : get_staging_offset(16 * warp + lane % 16, j % BOX_VECTORS + lane / 16) +
                                     get_staging_offset(0, j - j % BOX_VECTORS);
    store_matrices<SWAPPED>(staging + offset, packed);
  }
}

// `accumulators` is const: scaling in place makes ptxas copy every accumulator before the branch to this epilogue.
DEVICE void run_tma_epilogue(const Gemm& gemm, SharedStorage& shared, const PipelineState<2>& tile_state, int warp,
                             const Accumulators& accumulators) {
  Accumulators scaled;
  scale_accumulators(gemm, shared.contexts[tile_state.index], warp, accumulators, scaled);
  const u32 staging = get_shared_address(shared.staging);
  shared.staging_empty[warp / 4].wait(tile_state.index);  // the staging buffer's phase flips once per tile
  if (gemm.bias)
    store_to_staging<true>(staging, warp, scaled, shared.contexts[tile_state.index].bias, gemm.out_type == BFLOAT16);
  else if (gemm.out_type == BFLOAT16) store_to_staging<false>(staging, warp, scaled, nullptr, true);
  else store_to_staging<false>(staging, warp, scaled, nullptr, false);
  fence_async_proxy();
  __syncwarp();
  if (elect_one_sync()) shared.staging_full[warp / 4].arrive();
}

// TMA clips a box at the end of the matrix but not at the end of a group, so a group's last rows use vector stores.
// Swapped tiles never use the TMA epilogue for a grouped or masked GEMM.
DEVICE void store_group_tail(const Gemm& gemm, const SharedStorage& shared, const WorkTile& tile, int row_begin,
                             int row_end) {
  const int lane = get_lane_index();
  if (tile.column + 8 * lane >= tile.column_end) return;
  u16* destination =
      static_cast<u16*>(gemm.out) + gemm.get_out_offset(tile.group, tile.row + row_begin, tile.column + 8 * lane);
#pragma unroll 2
  for (int row = row_begin; row < row_end; ++row, destination += gemm.out_row_stride)
    *reinterpret_cast<uint4*>(destination) =
        *reinterpret_cast<const uint4*>(shared.staging + get_staging_offset(row, lane));
}

DEVICE void run_tma_store_warp(const Arguments& args, SharedStorage& shared) {
  const Gemm& gemm = args.gemm;
  if (elect_one_sync()) prefetch_tensor_map(args.out_map);
  const u64 cache_policy = args.out_is_streamed ? EVICT_FIRST : EVICT_NORMAL;
  PipelineState<2> tile_state;
  WorkTile tile = shared.wait_for_tile(tile_state);
  __syncwarp();
  // This warp releases the staging buffer for a tile only after reading that tile's context, so the consumers cannot
  // release the context before then.
  if (get_lane_index() < WARPGROUPS) shared.staging_empty[get_lane_index()].arrive();
  for (WorkTile next_tile; tile.is_valid(); tile = next_tile) {
    const int staging_phase = tile_state.index, group = gemm.out_group_stride ? tile.group : 0;
    tile_state.advance();
    next_tile = shared.wait_for_tile(tile_state);
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < WARPGROUPS; ++warpgroup) {
      const int row_count = tile.row_end - tile.row, first_row = SWAPPED ? 0 : 64 * warpgroup;
      shared.staging_full[warpgroup].wait(staging_phase);
      __syncwarp();
      if (!SWAPPED && row_count < first_row + BOX_ROWS && tile.row_end != gemm.m) {
        store_group_tail(gemm, shared, tile, first_row, row_count);
      } else if (elect_one_sync()) {
#pragma unroll 1
        for (int box = 0; box < BOXES; ++box) {
          const int row = SWAPPED ? box * BOX_ROWS : first_row, column = SWAPPED ? 64 * warpgroup : box * BOX_COLUMNS;
          if (row >= row_count) break;
          const u32 source = get_shared_address(shared.staging) + get_staging_offset(row, column / 8);
          tma_store(source, args.out_map, tile.column + column, tile.row + row, group, cache_policy);
          // All CTAs finish a wave together, and a burst of stores would delay the next wave's TMA loads.
          if (next_tile.is_valid()) tma_store_wait(), __nanosleep(args.store_delay_ns);
        }
      }
      __syncwarp();
      if (next_tile.is_valid() && elect_one_sync()) shared.staging_empty[warpgroup].arrive();
    }
  }
  tma_store_wait();
}
