// Loads memory and discards it: the bandwidth baseline for a GEMM with small M. Only `jitgemm bench` runs it.
#include "portable.h"

struct alignas(16) Vector {
  u32 words[4];
};

// Mirrors jitgemm/bench/bandwidth_baseline.py.
struct Arguments {
  const Vector* vectors;
  u32* sink;  // never written
  i64 vector_count, sentinel;  // sentinel is outside the range of u32
};

KERNEL(THREADS, 1)(const Arguments args) {
  wait_for_prior_grid();
  launch_dependent_grids();
  const i64 first_index = i64(get_block_index()) * VECTORS_PER_THREAD * THREADS + get_thread_index();
  Vector loaded[VECTORS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
    const i64 index = first_index + i * THREADS;
    loaded[i] = args.vectors[index < args.vector_count ? index : args.vector_count - 1];
  }
  u32 checksum = 0;
#pragma unroll
  for (const Vector& vector : loaded) checksum ^= vector.words[0] ^ vector.words[1] ^ vector.words[2] ^ vector.words[3];
  if (checksum == args.sentinel) *args.sink = checksum;  // prevents dead code elimination of the loads
}
