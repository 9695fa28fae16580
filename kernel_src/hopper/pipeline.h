// Sizes derived from the tile shape, and the pipeline stages that the mainloop reads.
#include "hopper/ptx.h"

__device__ constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

// wgmma operand A has 64 rows per warpgroup, and operand B any multiple of 8. A is x, or w if SWAPPED.
// If TILE_A is below 64, wgmma also reads the shared memory that follows, into accumulators that are never stored.
constexpr int TILE_A = SWAPPED ? TILE_N : TILE_M, TILE_B = SWAPPED ? TILE_M : TILE_N;
constexpr int WARPGROUPS = (TILE_A + 63) / 64, CONSUMER_WARPS = 4 * WARPGROUPS, CONSUMER_THREADS = 32 * CONSUMER_WARPS;
constexpr int BLOCK_K = 128;  // a K block: one swizzled row, one block scale and one promotion to fp32
constexpr int STAGE_K_BLOCKS = TILE_K / BLOCK_K;  // K blocks in a K tile, which fills one pipeline stage

// SCALE_COLUMNS columns share a block scale of w. A swapped tile may start at any column, so it spans up to two blocks.
constexpr int SCALE_COLUMNS = SWAPPED ? 128 : gcd(TILE_N, 128), W_SCALES = SWAPPED ? 2 : TILE_N / SCALE_COLUMNS;
// One stage of the block scale pipeline holds a 32-byte sector of scales along K, or two if K blocks take little time.
constexpr int SCALE_K_BLOCKS = STAGE_K_BLOCKS > 2 ? 16 : 8, SCALE_K_TILES = SCALE_K_BLOCKS / STAGE_K_BLOCKS;

constexpr int FRAGMENTS = TILE_B / 8;  // a fragment is a thread's 2×2 accumulators for 8 columns of B
using Accumulators = float[4 * FRAGMENTS];

// If the kernel QUANTIZES_X, x and its scales bypass the pipelines: they stay in shared memory, as segments of
// SCALE_K_BLOCKS.
constexpr int MAX_ROW_SEGMENTS = 8;  // as in jitgemm/backends/hopper/tiles.py

// Two stages of SCALE_K_BLOCKS each, adjacent along K. The padding avoids bank conflicts between neighboring rows.
constexpr int X_SCALE_PITCH = (QUANTIZES_X ? MAX_ROW_SEGMENTS : 2) * SCALE_K_BLOCKS + 4, W_SCALE_PITCH = 8;
static_assert(W_SCALES <= W_SCALE_PITCH, "W_SCALES exceeds W_SCALE_PITCH");
struct alignas(16) BlockScales {
  float x[BLOCK_SCALED ? TILE_M : 1][X_SCALE_PITCH], w[BLOCK_SCALED ? 2 * SCALE_K_BLOCKS : 1][W_SCALE_PITCH];
};

struct OperandStage {
  u8 x[STAGE_K_BLOCKS][(QUANTIZES_X ? 4 : TILE_M) * BLOCK_K];  // if unused, as small as the alignment of w allows
  u8 w[STAGE_K_BLOCKS][TILE_N * BLOCK_K];
};
