// Arguments and shared memory layout of the MoE GEMM. jitgemm/backends/hopper/moe.py sets the template constants.
#include "hopper/pipeline.h"
#include "moe/routing.h"

// The weight tile is loaded as boxes of BOX_ROWS rows. If FUSES_ACTIVATION, box 0 holds gate rows and box 1 up rows.
constexpr int BOX_ROWS = TILE_N < 128 ? TILE_N : 128, BOXES = TILE_N / BOX_ROWS;
constexpr int OUTPUT_COLUMNS = FUSES_ACTIVATION ? GROUP_SIZE : TILE_N;
static_assert(!FUSES_ACTIVATION || (TILE_N == 2 * GROUP_SIZE && !SWAPPED), "a tile must hold one group of gate and up");
static_assert(BLOCK_SCALED, "activations always have group scales");

constexpr int X_PRODUCER_THREADS = 64;
constexpr int CONTEXTS = SWAPPED ? 4 : 2;  // a narrow tile with a short K fills less than the operand pipeline
// A row of the staging buffer holds FP8 or bf16 values. The padding avoids bank conflicts.
constexpr int STAGING_PITCH = (FUSES_ACTIVATION ? GROUP_SIZE : 2 * TILE_N) + 16;

// Mirrors jitgemm/backends/hopper/moe.py.
struct Arguments : MoeGemm {
  i64 w_is_streamed;        // w is read once, so it is loaded with EVICT_FIRST
  i64 down_group_stride, down_prefetch_stride, down_prefetch_bytes;  // see prefetch_down_weights
  // What an UNSORTED kernel reads instead of the routing and activation kernels' output.
  Routing routing;
  i64 x_row_stride, x_type;
  Partials gate_up;
  TensorMap w_map;
};

struct alignas(16) WorkTile {
  int expert;  // negative once the tile scheduler has no more tiles
  int row, row_count, column;
  int split, first_k_block, k_tile_count;

  DEVICE bool is_valid() const { return expert >= 0; }
};

// The first row of w in box `box` of a tile.
DEVICE int get_box_row(const MoeGemm& gemm, const WorkTile& tile, int box) {
  return tile.column + box * (FUSES_ACTIVATION ? int(gemm.n) / 2 : BOX_ROWS);
}

// The block scale of `box` of a tile.
DEVICE const void* get_w_scale_address(const MoeGemm& gemm, const WorkTile& tile, int box, int k_block) {
  const int row = min(get_box_row(gemm, tile, box), int(gemm.n) - 1);
  return gemm.w_scales.get_address(gemm.get_w_scale(), tile.expert, row, min(k_block, int(gemm.input.group_count) - 1));
}

// One stage of the tile pipeline. The scales and bias are set only if has_column_terms().
struct alignas(16) TileContext {
  WorkTile tile;
  float w_scale[TILE_N], bias[TILE_N];
};

// Each pipeline's producers arrive on its `full` mbarriers, and its consumers on its `empty` mbarriers.
struct SharedStorage {
  OperandStage stages[STAGES];
  u8 staging[SWAPPED ? 1 : TILE_M][SWAPPED ? 16 : STAGING_PITCH];  // each consumer warp uses its own 16 rows
  TileContext contexts[CONTEXTS];
  BlockScales scales;
  int2 local_pairs[UNSORTED ? 32 : 1];  // each one's index and expert
  int local_pair_count;
  Mbarrier stage_full[STAGES + 1], stage_empty[STAGES];  // the mainloop explains the extra mbarrier
  Mbarrier scales_full[2], scales_empty[2];
  Mbarrier tile_full[CONTEXTS], epilogue_inputs_full[CONTEXTS], tile_empty[CONTEXTS];  // guard `contexts`

  DEVICE WorkTile wait_for_tile(const PipelineState<CONTEXTS>& tile_state) {
    tile_full[tile_state.index].wait(tile_state.phase);
    return contexts[tile_state.index].tile;
  }
};
static_assert(sizeof(SharedStorage) <= SHARED_BYTES, "SHARED_BYTES from moe.py is less than sizeof(SharedStorage)");
