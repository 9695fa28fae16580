// The TMA producer warp: runs the tile scheduler and loads x and w into the operand pipeline.
//
// A single warp takes about 5 cycles per instruction. So each instruction before the first load delays the kernel, and
// the instructions per stage limit a small tile's throughput. Without multicast, most of them are compiled out.
#include "hopper/tile_scheduler.h"

// The rows of one operand tile that this CTA loads. Each of the `slice_count` CTAs (1, 2 or 4) that share the operand
// loads one slice and multicasts it to all of them.
template <bool MULTICAST>
struct OperandSlice {
  const TensorMap* map;
  bool has_rows;  // false if the slice is entirely out of bounds
  int offset;     // in the stage, in bytes
  int row, group;
  int transaction_bytes;  // of all the slices, for one K block

  DEVICE OperandSlice(const OperandMaps& maps, int tile_rows, int edge_rows, int slice_count, int slice_index,
                      int row_begin, int row_end, int group)
      : group(group) {
    const int height = MULTICAST ? tile_rows >> slice_count / 2 : tile_rows;
    const int first_row = MULTICAST ? slice_index * height : 0, remaining_rows = row_end - row_begin - first_row;
    map = &maps.interior + (remaining_rows <= edge_rows);
    has_rows = !MULTICAST || remaining_rows > 0;
    offset = first_row * BLOCK_K, row = row_begin + first_row;
    transaction_bytes = 0;
#pragma unroll
    for (int i = 0; i < (MULTICAST ? 4 : 1); ++i)
      if (const int rows = row_end - row_begin - i * height; !MULTICAST || (i < slice_count && rows > 0))
        transaction_bytes += (rows > edge_rows ? height : edge_rows) * BLOCK_K;
  }

  template <bool IS_SHARED>
  DEVICE void issue_load(u8* destination, Mbarrier& full, u16 multicast_mask, int k, u64 cache_policy) const {
    if constexpr (!IS_SHARED) tma_load(destination, full, *map, k, row, group, cache_policy);
    else if (has_rows)
      tma_load_multicast(destination + offset, full, multicast_mask, *map, k, row, group, cache_policy);
  }
};

template <bool MULTICAST>
DEVICE void run_tma_producer(const Arguments& args, SharedStorage& shared, const ClusterCoord& cluster) {
  const Gemm& gemm = args.gemm;
  u16 x_multicast_mask = 0, w_multicast_mask = 0;
  if constexpr (MULTICAST) {  // make_warp_uniform keeps ptxas from recomputing the masks for every load
    const u32 same_m_mask = (cluster.size_m == 1 ? 0xff : 0x55 << cluster.m) & ((1 << cluster.multicast_count) - 1);
    x_multicast_mask = make_warp_uniform(same_m_mask);
    w_multicast_mask = make_warp_uniform(cluster.size_m == 1 ? 1 << cluster.n : 3 << 2 * cluster.n);
  }
  const u64 w_cache_policy = args.w_cache_policy;

  TileScheduler<MULTICAST> scheduler(args, cluster);
  PipelineState<STAGES> stage_state;
  PipelineState<2> tile_state;
  WorkTile tile = scheduler.get_first_tile();
  for (bool is_first_tile = true;; is_first_tile = false, tile_state.advance(), tile = scheduler.get_next_tile()) {
    const OperandSlice<MULTICAST> x(args.x_maps, TILE_M, args.x_edge_rows, cluster.size_n, cluster.n, tile.row,
                                    tile.row_end, gemm.x_group_stride ? tile.group : 0);
    const OperandSlice<MULTICAST> w(args.w_maps, args.tile_columns, args.w_edge_rows, cluster.size_m, cluster.m,
                                    tile.column, gemm.n, gemm.w_group_stride ? tile.group : 0);
    const int k_begin = cluster.first_k_tile * TILE_K, k_end = k_begin + tile.k_tile_count * TILE_K;
    if (is_first_tile) {
      // Only prefetches are safe before wait_for_prior_grid, because the prior grid may be writing any operand.
      if (tile.k_tile_count && elect_one_sync()) {
        if (w.has_rows) prefetch_tensor_map(*w.map);
        if (x.has_rows && !QUANTIZES_X) prefetch_tensor_map(*x.map);
        const int prefetch_k = w.has_rows && tile.row < TILE_M * cluster.size_m ? args.prefetch_k : 0;
#pragma unroll 1
        for (int k = k_begin; k < min(k_end, k_begin + prefetch_k); k += BLOCK_K)
          tma_prefetch(*w.map, k, w.row, w.group, w_cache_policy);
      }
      __syncwarp();
      cluster.wait_for_mbarrier_init();
    } else {
      shared.tile_empty[tile_state.index].wait(tile_state.phase ^ 1);
    }
    if (elect_one_sync()) {
      shared.contexts[tile_state.index].tile = tile;
      shared.tile_full[tile_state.index].arrive();
    }
    if (is_first_tile) {
      wait_for_prior_grid();
      launch_dependent_grids();
    }
    if (!tile.is_valid()) return;

    const int stage_bytes = STAGE_K_BLOCKS * ((QUANTIZES_X ? 0 : x.transaction_bytes) + w.transaction_bytes);
    const auto load_k_tiles = [&]<bool SHARES_X, bool SHARES_W>() {
#pragma unroll 1
      for (int k = k_begin; k < k_end; k += TILE_K, stage_state.advance()) {
        shared.stage_empty[stage_state.index].wait(stage_state.phase ^ 1);
        if (!elect_one_sync()) continue;
        Mbarrier& full = shared.stage_full[stage_state.index];
        OperandStage& stage = shared.stages[stage_state.index];
        full.arrive_and_expect_tx(stage_bytes);
#pragma unroll
        for (int i = 0; i < STAGE_K_BLOCKS; ++i) {
          w.template issue_load<SHARES_W>(stage.w[i], full, w_multicast_mask, k + i * BLOCK_K, w_cache_policy);
          if constexpr (!QUANTIZES_X)
            x.template issue_load<SHARES_X>(stage.x[i], full, x_multicast_mask, k + i * BLOCK_K, EVICT_NORMAL);
        }
      }
    };
    // An operand that is not shared, but has no rows, takes the general loop with a mask of only this CTA.
    if constexpr (!MULTICAST) load_k_tiles.template operator()<false, false>();
    else if (cluster.size_n == 1 && x.has_rows) load_k_tiles.template operator()<false, true>();
    else if (cluster.size_m == 1 && w.has_rows) load_k_tiles.template operator()<true, false>();
    else load_k_tiles.template operator()<true, true>();
  }
}
