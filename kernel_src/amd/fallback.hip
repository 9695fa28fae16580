// Fallback kernel: an MFMA loop for every scale format. It includes no CK or HIP header, so it compiles quickly and
// serves calls while the CK kernel compiles.
#include "amd/epilogue.h"

static_assert(MFMA == 16 && TILE_K == SCALE_BLOCK && SCALE_BLOCK % TILE_N == 0);

using MfmaAccumulator = Vector<float, ACCUMULATORS_PER_MFMA>;

// One lane's 32 bytes of a row of a K tile. x and w use the same permutation of K, so the order is irrelevant.
struct Fragment {
  Vector<i64, 2> halves[2];

  DEVICE void load(const Operand& operand, int first_row, int first_k) {
    const int row = first_row + get_thread_index() % MFMA;
    const int k = first_k + get_thread_index() % WAVE_SIZE / MFMA * 16;
    for (int half = 0; half < 2; half++)
      halves[half] = __builtin_bit_cast(Vector<i64, 2>, operand.load(row, k + half * TILE_K / 2));
  }

#ifdef PRESHUFFLED_WEIGHT
  // `first_row` is that of one of this wave's panels.
  DEVICE void load(const PreshuffledOperand& operand, int first_row, int first_k) {
    const int panel = (first_row - get_wave_column()) / PANEL_ROWS;
    for (int half = 0; half < 2; half++)
      halves[half] = __builtin_bit_cast(Vector<i64, 2>, operand.load(panel, first_k + half * K_PER_WAVE_LOAD));
  }
#endif
};

// With w as the first operand, a lane's accumulators are in one output row and share that row's scale.
DEVICE MfmaAccumulator multiply_fragments(const Fragment& x, const Fragment& w) {
  MfmaAccumulator sum = 0.0f;
  for (int i = 0; i < 4; i++)
    sum = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(w.halves[i / 2][i % 2], x.halves[i / 2][i % 2], sum, 0, 0, 0);
  return sum;
}

DEVICE float load_block_scale(const Gemm& gemm, const WorkTile& tile, int first_row, int k) {
  if (get_arguments().scale_format == SCALE_FORMAT_ROW) return 1.0f;
  const int row = tile.row + min_of(first_row + get_thread_index() % MFMA, tile.row_count - 1);
  const int k_block = (tile.k_start + k) / SCALE_BLOCK;
  return gemm.load_x_scale(tile.group, row, k_block) * gemm.load_w_scale(tile.group, tile.column, k_block);
}

KERNEL(THREADS)(const Arguments) {
  SHARED Staging staging;
  const Launch launch = load_launch();
  const WorkTile tile = schedule_tile(launch);
  if (!tile.row_count) return;

  const EpilogueTerms terms = load_epilogue_terms(launch, tile, get_arguments().scale_format);
  const Operand x = make_x_operand(launch, tile);
#ifdef PRESHUFFLED_WEIGHT
  const PreshuffledOperand w(launch.w_row_stride, tile);
#else
  const Operand w = make_w_operand(launch.w_row_stride, tile);
#endif
  Accumulators accumulators = {};
  for (int k = 0; k < tile.k_length; k += TILE_K) {
    Fragment x_fragments[REPEATS_M], w_fragments[REPEATS_N];
    for (int m = 0; m < REPEATS_M; m++) x_fragments[m].load(x, get_wave_row() + m * MFMA, k);
    for (int n = 0; n < REPEATS_N; n++) w_fragments[n].load(w, get_wave_column() + n * MFMA, k);
#pragma unroll
    for (int m = 0; m < REPEATS_M; m++) {
      const float scale = load_block_scale(load_gemm(launch), tile, get_wave_row() + m * MFMA, k);
      for (int n = 0; n < REPEATS_N; n++)
        accumulators[m][n] += multiply_fragments(x_fragments[m], w_fragments[n]) * scale;
    }
  }
  run_epilogue(get_output(launch, tile), tile, terms, accumulators, staging);
}
