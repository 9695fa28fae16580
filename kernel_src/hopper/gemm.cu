// Persistent, warp-specialized FP8 GEMM for Hopper. docs/hopper.md describes the producer, consumer and store warps.
#include "hopper/producer_tma.h"
#include "hopper/producer_scales.h"
#include "hopper/consumer.h"

// Consumers of wide tiles need more than an even share of the registers. setmaxnreg moves them from the producer
// warpgroup, which must be complete (128 threads) for that.
constexpr bool REALLOCATES_REGISTERS = THREADS - CONSUMER_THREADS == 128;
constexpr int PRODUCER_REGISTERS = CONSUMER_WARPS == 8 ? 40 : 56, CONSUMER_REGISTERS = CONSUMER_WARPS == 8 ? 232 : 152;

constexpr int PRODUCER_WARP = QUANTIZES_X ? QUANTIZER_WARPS : CONSUMER_WARPS;  // the first one

// A warp initializes mbarriers serially, so the work is divided among four warps.
DEVICE void init_mbarriers(SharedStorage& shared, const ClusterCoord& cluster, int warp) {
  if (warp == 0) init_array(shared.stage_full, 1), init_array(shared.tile_full, 1);
  if (warp == 1) init_array(shared.stage_empty, CONSUMER_WARPS * cluster.multicast_count);
  if (warp == 2) init_array(shared.epilogue_inputs_full, 32), init_array(shared.tile_empty, CONSUMER_WARPS);
  if (warp == 2 && BLOCK_SCALED) init_array(shared.scales_full, 32), init_array(shared.scales_empty, CONSUMER_WARPS);
  if (warp == 3 && cluster.split_count > 1) init_array(shared.split_k_full, 1);
  if (warp == 3 && HAS_TMA_EPILOGUE) init_array(shared.staging_full, 4), init_array(shared.staging_empty, 1);
  fence_mbarrier_init();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) KERNEL_NAME(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) u8 shared_memory[];
  SharedStorage& shared = *reinterpret_cast<SharedStorage*>(shared_memory);
  const ClusterCoord cluster(args);
  const int warp = make_warp_uniform(threadIdx.x / 32);

  if (warp < PRODUCER_WARP) {
    if (warp < 4 && elect_one_sync()) init_mbarriers(shared, cluster, warp);
    __syncwarp();
    if constexpr (REALLOCATES_REGISTERS) increase_register_limit<CONSUMER_REGISTERS>();
    run_consumer(args, shared, cluster, warp);
  } else {
    if constexpr (REALLOCATES_REGISTERS) decrease_register_limit<PRODUCER_REGISTERS>();
    if (warp == PRODUCER_WARP) {
      if (cluster.multicast_count > 1) run_tma_producer<true>(args, shared, cluster);
      else run_tma_producer<false>(args, shared, cluster);
    } else {
      if constexpr (QUANTIZES_X && !BLOCK_SCALED) init_row_amax(args, shared);
      if (BLOCK_SCALED && warp == PRODUCER_WARP + 1) prefetch_first_block_scales(args, cluster);
      cluster.wait_for_mbarrier_init();
      if (warp == PRODUCER_WARP + 1) run_scale_producer(args.gemm, shared, cluster);
      else if (HAS_TMA_EPILOGUE && warp == PRODUCER_WARP + 2 && args.store_mode == STORE_TMA)
        run_tma_store_warp(args, shared);
    }
  }
  __syncwarp();
  if (cluster.multicast_count > 1) sync_cluster();  // other CTAs may still arrive on this CTA's mbarriers
}
