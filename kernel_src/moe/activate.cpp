// Applies the activation to the first GEMM's output and quantizes the result, if neither GEMM does.
#include "moe/intrinsics.h"
#include "moe/vectors.h"

struct Arguments : MoeOperands {
  i64 inner_size, activation;
  Partials partials;
  QuantizedRows activated;
};

KERNEL(THREADS, 1)(const Arguments args) {
  launch_dependent_grids();
  const u32 vectors_per_row = args.activated.get_row_stride() / VECTOR_SIZE;
  const u32 index = u32(get_block_index()) * THREADS + get_thread_index();
  const u32 row = index / vectors_per_row, vector_index = index - row * vectors_per_row;
  // The first GEMM starts this kernel only after the routing kernel has finished.
  const bool is_valid = row < load_from_l2(&args.get_buffer<RoutingSummary>(0)->row_count);
  wait_for_prior_grid();
  const FloatVector vector =
      load_activated_vector(args, args.partials, args.activation, args.inner_size, row, vector_index, is_valid);
  quantize_and_store(args, args.activated, row, vector_index, vector, is_valid);
}
