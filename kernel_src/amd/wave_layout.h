// Which elements of a tile each wave and lane accumulates.
#include "amd/tile_scheduler.h"

// The tile is a WAVES_M × WAVES_N grid of wave tiles, each of REPEATS_M × REPEATS_N subtiles of MFMA × MFMA.
constexpr int WAVE_M = REPEATS_M * MFMA, WAVE_N = REPEATS_N * MFMA;
constexpr int WAVES_M = TILE_M / WAVE_M, WAVES_N = TILE_N / WAVE_N;
static_assert(WAVES_M * WAVES_N * WAVE_SIZE == THREADS && TILE_M <= THREADS && TILE_N <= THREADS);

// w is the MFMA's first operand, so a lane's accumulators are all in one row of each subtile. They form quads of four
// consecutive columns.
constexpr int ACCUMULATORS_PER_MFMA = MFMA * MFMA / WAVE_SIZE;
constexpr int QUAD_STRIDE = WAVE_SIZE / MFMA * 4, QUADS = WAVE_N / QUAD_STRIDE;  // per lane and row
using Accumulators = Vector<float, ACCUMULATORS_PER_MFMA>[REPEATS_M][REPEATS_N];
using Quad = Vector<float, 4>;

// A wave with only 16 rows stores from its registers: the latency of LDS would outweigh wider stores.
constexpr bool IS_DIRECT_STORE = WAVE_M == 16 && QUADS <= 4;

DEVICE u32 get_lane_index() { return u32(get_thread_index()) % WAVE_SIZE; }

DEVICE u32 get_wave_index() {
  const u32 index = u32(get_thread_index()) / WAVE_SIZE;
  return IS_DIRECT_STORE ? index : __builtin_amdgcn_readfirstlane(index);  // a staged store branches on it
}

DEVICE u32 get_wave_row() { return WAVES_M == 1 ? 0 : get_wave_index() / WAVES_N * WAVE_M; }
DEVICE u32 get_wave_column() { return (WAVES_M == 1 ? get_wave_index() : get_wave_index() % WAVES_N) * WAVE_N; }
DEVICE u32 get_lane_row() { return get_wave_row() + get_lane_index() % MFMA; }  // in the first row of subtiles

DEVICE u32 get_quad_column(int quad) {
  if (WAVES_M == 1 && WAVE_N == 16) return u32(get_thread_index()) / MFMA * 4;  // the same, in fewer instructions
  return get_wave_column() + get_lane_index() / MFMA * 4 + quad * QUAD_STRIDE;
}

DEVICE void get_quads(const Accumulators& accumulators, int m, Quad (&quads)[QUADS]) {
#pragma unroll
  for (int i = 0; i < 4 * QUADS; i++)
    quads[i / 4][i % 4] = accumulators[m][i / ACCUMULATORS_PER_MFMA][i % ACCUMULATORS_PER_MFMA];
}
