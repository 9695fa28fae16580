// The weight producer of the MoE GEMM: one thread that runs the tile scheduler and loads w by TMA.
#include "hopper/moe_tile_scheduler.h"

// Keeps DRAM busy between the two GEMMs: a CTA's last tile selects one slice of its expert's w_down.
DEVICE void prefetch_down_weights(const Arguments& args, const WorkTile& tile) {
  constexpr u32 CHUNK_BYTES = 16384;
  const u32 slice = tile.column / OUTPUT_COLUMNS * u32(args.output.split_count) + tile.split;
  const u32 byte_count = args.down_prefetch_bytes;
  const u8* source = args.w[DOWN] + tile.expert * args.down_group_stride + slice * args.down_prefetch_stride;
#pragma unroll 1
  for (u32 offset = 0; offset < byte_count; offset += CHUNK_BYTES)
    prefetch_to_l2(source + offset, min(CHUNK_BYTES, byte_count - offset));
}

// w's scales miss L2 whenever w does. Without a prefetch, their loads would queue for DRAM behind the TMA loads of w.
DEVICE void prefetch_w_scales(const Arguments& args, const WorkTile& tile) {
#pragma unroll
  for (int box = 0; box < BOXES; ++box) prefetch_l2_line(get_w_scale_address(args, tile, box, tile.first_k_block));
}

template <class TileScheduler>
DEVICE void load_weight_tiles(const Arguments& args, SharedStorage& shared) {
  TileScheduler scheduler(args, shared);
  const u64 cache_policy = args.w_is_streamed ? EVICT_FIRST : EVICT_NORMAL;
  PipelineState<STAGES> stage_state;
  WorkTile tile = scheduler.get_tile();
  for (PipelineState<CONTEXTS> tile_state;; tile_state.advance()) {
    if (tile.is_valid() && args.has_block_scales) prefetch_w_scales(args, tile);
    shared.tile_empty[tile_state.index].wait(tile_state.phase ^ 1);
    shared.contexts[tile_state.index].tile = tile;
    shared.tile_full[tile_state.index].arrive();
    if (!tile.is_valid()) return;

    const int box_count = BOXES > 1 && get_box_row(args, tile, 1) < args.n ? 2 : 1;
    int k = tile.first_k_block * BLOCK_K;
#pragma unroll 1
    for (int remaining = tile.k_tile_count; remaining > 0; --remaining, k += TILE_K, stage_state.advance()) {
      shared.stage_empty[stage_state.index].wait(stage_state.phase ^ 1);
      Mbarrier& full = shared.stage_full[stage_state.index];
      full.arrive_and_expect_tx(box_count * BOX_ROWS * TILE_K);
#pragma unroll
      for (int i = 0; i < STAGE_K_BLOCKS * BOXES; ++i)
        if (const int box = i % BOXES, k_block = i / BOXES; box < box_count)
          tma_load(shared.stages[stage_state.index].w[k_block] + box * BOX_ROWS * BLOCK_K, full, args.w_map,
                   k + k_block * BLOCK_K, get_box_row(args, tile, box), args.w_group_stride ? tile.expert : 0,
                   cache_policy);
      scheduler.advance_lookahead(remaining, tile.k_tile_count);
    }
    const WorkTile next_tile = scheduler.get_tile();
    if (!next_tile.is_valid() && args.down_prefetch_bytes) {
      // An earlier prefetch would compete with this GEMM's own loads, and so delay the second GEMM's input.
      const bool has_wrapped = stage_state.index == 0;
      shared.stage_full[has_wrapped ? STAGES - 1 : stage_state.index - 1].wait(stage_state.phase ^ has_wrapped);
      prefetch_down_weights(args, tile);
    }
    tile = next_tile;
  }
}

// The second GEMM does not wait for the prior grid before it reads the routing and w: the first GEMM starts its
// dependents only after every earlier kernel has finished.
DEVICE void run_weight_producer(const Arguments& args, SharedStorage& shared) {
  if (elect_one_sync()) prefetch_tensor_map(args.w_map);
  if (args.projection == GATE_UP) wait_for_prior_grid();
  if constexpr (UNSORTED) {
    UnsortedTileScheduler::list_local_pairs(args, shared);
    if (elect_one_sync()) load_weight_tiles<UnsortedTileScheduler>(args, shared);
  } else if (elect_one_sync()) {
    load_weight_tiles<SortedTileScheduler>(args, shared);
  }
}
