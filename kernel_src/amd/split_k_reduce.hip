// Split-K reduce kernel: sums the fp32 partials in split order, so the result is deterministic.
#include "amd/arguments.h"

KERNEL(THREADS)(const Arguments gemm) {
  // Each workgroup reduces THREADS columns of one row.
  const LaunchParameters& launch = gemm.parameters;
  const u32 row = launch.by_column_tiles.divide(get_workgroup_index());
  const int batch = get_batch_index();
  const int column = (get_workgroup_index() - row * launch.column_tiles) * THREADS + get_thread_index();
  if (row >= (gemm.mode == MASKED ? gemm.load_group_size(batch) : gemm.m) || column >= gemm.n) return;

  // The workspace is float[batches][splits][m][n], and the partials are already scaled.
  const float* partials = gemm.workspace + (i64(batch) * launch.splits * gemm.m + row) * gemm.n + column;
  const float bias = gemm.load_bias(batch, column);
  float sum = 0.0f;
#pragma unroll 4
  for (int split = 0; split < launch.splits; split++) sum += partials[split * gemm.m * gemm.n];
  store_float(gemm.out, gemm.get_out_offset(batch, row, column), gemm.out_type, sum + bias);
}
