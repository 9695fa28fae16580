// Kernel arguments and shared memory layout. jitgemm/backends/hopper/tiles.py sets the template constants.
#include "gemm.h"
#include "hopper/pipeline.h"

constexpr bool HAS_TMA_EPILOGUE = TILE_M >= 64;  // with fewer rows, the direct epilogue is faster
constexpr int MAX_SPLITS = 8;
// Eight rows of the most segments. With more rows, the quantizer warps hold fewer segments of each.
constexpr int QUANTIZED_X_BYTES = QUANTIZES_X ? 8 * MAX_ROW_SEGMENTS * SCALE_K_BLOCKS * BLOCK_K : 1;
constexpr bool SUPPORTS_MULTICAST = TILE_M >= 64;

enum Quantization { NONE, DYNAMIC, STATIC };  // mirrors jitgemm/problem/gemm.py
enum StoreMode { STORE_SCALAR, STORE_PAIR, STORE_TMA };

// TMA is several times slower on an out-of-bounds row than on an in-bounds one, so a slice that crosses the edge of
// the matrix is loaded through a second tensor map with a shorter box.
struct OperandMaps {
  TensorMap interior, edge;
};

// Mirrors HopperIntegers and HopperTensorMaps in jitgemm/backends/hopper/arguments.py.
// A cluster tile is the set of tiles that one cluster computes together.
struct Arguments {
  Gemm gemm;
  i64 cluster_m;          // CTAs along M that share w by multicast: 1 or 2. The cluster's y and z equal the grid's
  i64 tile_columns;       // columns that a tile uses, at most TILE_N
  i64 cluster_tiles_n;    // cluster tiles along N
  i64 raster_height;      // rows of cluster tiles that are rasterized along N together, so that their x stays in L2
  i64 raster_reciprocal;  // 2^16 / raster_height, rounded up, if the first wave lies in one band; otherwise 0
  i64 k_tiles_per_split;
  i64 x_edge_rows, w_edge_rows;  // box heights of the `edge` tensor maps
  i64 prefetch_k;         // K extent of w to prefetch into L2 while the prior grid finishes
  i64 w_cache_policy;     // EVICT_FIRST if w is read once
  i64 out_is_streamed;    // the output would evict x and w from L2, so it is stored with EVICT_FIRST
  i64 store_mode;         // a StoreMode
  i64 store_delay_ns;     // between TMA stores
  i64 quantization;         // a Quantization; NONE unless QUANTIZES_X
  i64 quantizer_row_shift;  // log2 of M, rounded up
  i64 quantized_x_pitch;    // bytes per K block of `quantized_x`: 8 or 16 rows
  OperandMaps x_maps, w_maps;
  TensorMap out_map;
};

// This CTA's coordinates in its cluster. The CTAs either split K, or share operands by TMA multicast and are ranked
// along M, then N. CTAs that do neither may be launched as clusters of two, and do not communicate.
struct ClusterCoord {
  int size_m, size_n, multicast_count, split_count;
  int m, n, split_index;
  int first_k_tile, k_tile_count;

  DEVICE explicit ClusterCoord(const Arguments& args) {
    size_m = SUPPORTS_MULTICAST ? args.cluster_m : 1, size_n = SUPPORTS_MULTICAST ? gridDim.y : 1;
    multicast_count = size_m * size_n;
    m = blockIdx.x & (size_m - 1), n = SUPPORTS_MULTICAST ? blockIdx.y : 0;
    split_count = SPLITTABLE ? gridDim.z : 1, split_index = SPLITTABLE ? blockIdx.z : 0;
    first_k_tile = split_index * int(args.k_tiles_per_split);
    k_tile_count = max(0, min(int(args.k_tiles_per_split), int(u32(args.gemm.k + TILE_K - 1) / TILE_K) - first_k_tile));
  }

  // Every warp calls this once, before its first use of an mbarrier.
  DEVICE void wait_for_mbarrier_init() const {
    NamedBarrier<0, THREADS>::sync();
    if (multicast_count * split_count > 1) sync_cluster();
  }
};

struct WorkTile {
  int group;  // negative once the tile scheduler has no more tiles
  int row, row_end, column, column_end;
  int k_tile_count;  // for this CTA; 0 for rows that belong to no group

  DEVICE bool is_valid() const { return group >= 0; }
};

// One stage of the tile pipeline: a work tile, and the scales and bias that its epilogue applies.
struct alignas(16) TileContext {
  WorkTile tile;
  alignas(16) float bias[TILE_N];
  float x_scale[BLOCK_SCALED ? 2 : TILE_M], w_scale[BLOCK_SCALED ? 2 : TILE_N];
};

// Each pipeline's producer arrives on its `full` mbarriers, and its consumers on its `empty` mbarriers.
struct SharedStorage {
  OperandStage stages[STAGES];
  union {
    u8 staging[HAS_TMA_EPILOGUE ? 2 * TILE_M * TILE_N : 1];  // the 16-bit output tile, source of the TMA stores
    float4 split_k_partials[SPLITTABLE ? CONSUMER_WARPS * FRAGMENTS + MAX_SPLITS - 1 : 1][32];
  };
  // With 8 rows per K block, wgmma also reads the 8 rows that follow, into accumulators that are never stored.
  alignas(QUANTIZES_X ? 1024 : 1) u8 quantized_x[QUANTIZED_X_BYTES];
  TileContext contexts[2];
  BlockScales scales;
  u32 row_amax[QUANTIZES_X ? TILE_M : 1];  // 16-bit magnitudes
  // No thread arrives on stage_full[STAGES], so a wait for its phase 1 returns immediately.
  Mbarrier stage_full[STAGES + 1], stage_empty[STAGES];
  Mbarrier scales_full[2], scales_empty[2];
  Mbarrier tile_full[2], epilogue_inputs_full[2], tile_empty[2];  // guard `contexts`
  Mbarrier staging_full[WARPGROUPS], staging_empty[WARPGROUPS], split_k_full[CONSUMER_WARPS];
  Mbarrier row_amax_full;

  DEVICE WorkTile wait_for_tile(const PipelineState<2>& tile_state) {
    tile_full[tile_state.index].wait(tile_state.phase);
    return contexts[tile_state.index].tile;
  }
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES, "SHARED_BYTES from tiles.py is less than sizeof(SharedStorage)");
