// One projection of a MoE layer: the mainloop of gemm.cu with its own tile scheduler, producers and epilogue.
#include "hopper/mainloop.h"
#include "hopper/moe_epilogue.h"
#include "hopper/moe_producer_unsorted.h"
#include "hopper/moe_producer_w.h"
#include "hopper/moe_producer_x.h"

constexpr bool REALLOCATES_REGISTERS = !SWAPPED;
constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
// A swapped tile leaves half of the registers to the workgroups of the adjacent kernels, which start early.
constexpr int MIN_BLOCKS_PER_SM = SWAPPED && TILE_M <= 32 && THREADS <= 384 ? 2 : 1;
static_assert(THREADS == CONSUMER_THREADS + 128 && (SWAPPED || WARPGROUPS == 2), "unsupported warp layout");

DEVICE void init_mbarriers(SharedStorage& shared, int warp) {
  constexpr int X_ARRIVALS = UNSORTED ? X_PRODUCER_THREADS / 32 : X_PRODUCER_THREADS;
  if (warp == 0) init_array(shared.stage_full, 1 + X_ARRIVALS), init_array(shared.tile_full, 1);
  if (warp == 1) init_array(shared.stage_empty, CONSUMER_WARPS);
  if (warp == 2) init_array(shared.epilogue_inputs_full, 32), init_array(shared.tile_empty, CONSUMER_WARPS);
  if (warp == 3) init_array(shared.scales_full, 32), init_array(shared.scales_empty, CONSUMER_WARPS);
  fence_mbarrier_init();
}

DEVICE void run_consumer(const Arguments& args, SharedStorage& shared, int warp) {
  Mainloop mainloop(shared, /*multicast_count=*/1, warp);
  for (PipelineState<CONTEXTS> tile_state;; tile_state.advance()) {
    const WorkTile tile = shared.wait_for_tile(tile_state);
    const int k_tile_count = make_warp_uniform(tile.is_valid() ? tile.k_tile_count : -1);
    const bool has_rows = SWAPPED || __any_sync(ALL_LANES, warp / 4 * 64 < tile.row_count);
    if (k_tile_count < 0) break;
    Accumulators accumulators = {};
    mainloop.accumulate_tile(accumulators, k_tile_count, /*tile_column=*/0, has_rows);  // no box spans two scale blocks

    // The scale producer arrives after wait_for_prior_grid, so this wait also makes it safe to write the output.
    shared.epilogue_inputs_full[tile_state.index].wait(tile_state.phase);
    run_epilogue(args, shared, shared.contexts[tile_state.index], warp, accumulators);
    __syncwarp();
    if (elect_one_sync()) shared.tile_empty[tile_state.index].arrive();
  }
  if constexpr (!SWAPPED) tma_store_wait();
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS_PER_SM)
    KERNEL_NAME(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_memory);
  const int warp = make_warp_uniform(threadIdx.x / 32);
  if (warp < 4 && elect_one_sync()) init_mbarriers(shared, warp);
  __syncthreads();

  if (warp < CONSUMER_WARPS) {
    if constexpr (REALLOCATES_REGISTERS) increase_register_limit<CONSUMER_REGISTERS>();
    run_consumer(args, shared, warp);
  } else {
    if constexpr (REALLOCATES_REGISTERS) decrease_register_limit<PRODUCER_REGISTERS>();
    if (warp == CONSUMER_WARPS) run_weight_producer(args, shared);
    else if (warp == CONSUMER_WARPS + 1) run_scale_producer(args, shared);
    else if constexpr (UNSORTED) run_quantizing_producer(args, shared, threadIdx.x % X_PRODUCER_THREADS);
    else run_gather_producer(args, shared, threadIdx.x % X_PRODUCER_THREADS);
  }
}
