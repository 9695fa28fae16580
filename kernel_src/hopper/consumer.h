// The consumer warps of a GEMM: the mainloop, then the dispatch to an epilogue.
#include "hopper/mainloop.h"
#include "hopper/producer_quantizer.h"
#include "hopper/split_k.h"
#include "hopper/epilogue_tma.h"

// If the kernel QUANTIZES_X, all quantizer warps call this, and the first four are the consumers.
DEVICE void run_consumer(const Arguments& args, SharedStorage& shared, const ClusterCoord& cluster, int warp) {
  Quantizer quantizer(args, shared, cluster, warp);
  if constexpr (QUANTIZES_X) quantizer.load_x();
  cluster.wait_for_mbarrier_init();
  Mainloop mainloop(shared, cluster.multicast_count, warp, args.quantized_x_pitch);
  const SplitKReduction reduction(shared, cluster, warp);
  if constexpr (QUANTIZES_X) {
    quantizer.quantize_x();
    if (warp >= CONSUMER_WARPS) return;
  }
  for (PipelineState<2> tile_state;; tile_state.advance()) {
    const WorkTile tile = shared.wait_for_tile(tile_state);
    const int k_tile_count = make_warp_uniform(tile.is_valid() ? tile.k_tile_count : -1);
    const bool has_rows = SWAPPED || WARPGROUPS == 1 ||
                          __any_sync(ALL_LANES, tile.row + warp / 4 * 64 < tile.row_end);
    if (k_tile_count < 0) break;
    // Small tiles have the registers to compute their output addresses while the first loads are in flight.
    const TileContext& context = shared.contexts[tile_state.index];
    const DirectEpilogue early_epilogue(args, context, warp);
    Accumulators accumulators = {};
    mainloop.accumulate_tile(accumulators, k_tile_count, tile.column, has_rows);
    if (cluster.split_count > 1) reduction.scatter_partials(accumulators);

    // The scale producer arrives after wait_for_prior_grid, so this wait also makes it safe to write the output.
    shared.epilogue_inputs_full[tile_state.index].wait(tile_state.phase);
    if (HAS_TMA_EPILOGUE && args.store_mode == STORE_TMA) {
      run_tma_epilogue(args.gemm, shared, tile_state, warp, accumulators);
    } else {
      const DirectEpilogue epilogue = TILE_M * TILE_N > 64 * 64 ? DirectEpilogue(args, context, warp) : early_epilogue;
      if (cluster.split_count > 1) reduction.reduce_partials(epilogue);
      else run_direct_epilogue(epilogue, accumulators);
    }
    __syncwarp();
    if (elect_one_sync()) shared.tile_empty[tile_state.index].arrive();
  }
}
