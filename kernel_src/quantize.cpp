// Quantizes to FP8 with one scale per rectangular region: a row, a group or a block. A thread group processes one
// region, and each thread caches VECTORS_PER_THREAD vectors in registers, so all but the longest rows are read once.
// A per-tensor scale takes two launches, because workgroups cannot safely synchronize with each other on MI300.
#include "quantize_scales.h"

// Mirrors QuantizeIntegers in jitgemm/problem/quantizers.py.
struct Arguments : QuantizeArguments {
  i64 region_height, region_width_shift;  // the width is VECTOR_SIZE << region_width_shift elements
  i64 regions_m, regions_k, region_count;
  i64 region_threads_shift;  // log2 of the threads per region
  i64 iteration_count, vectorized;
};

constexpr int X_BYTES = X_TYPE == FLOAT32 ? 4 : 2;

struct alignas(16) Vector {
  u32 words[VECTOR_SIZE * X_BYTES / 4];

  DEVICE float operator[](int i) const { return extract_value<X_TYPE>(words, i); }
};

struct Coordinate {
  u32 row, column;
};

// One thread's view of its thread group's region.
struct Region {
  const Arguments& args;
  u32 index, group = 0, index_m, index_k = 0;
  u32 thread_rank;  // within the thread group
  bool is_valid;    // false for the last workgroup's thread groups past `region_count`

  DEVICE explicit Region(const Arguments& arguments) : args(arguments) {
    const u32 thread = u32(get_block_index()) * THREADS + get_thread_index();
    index = thread >> u32(args.region_threads_shift);
    thread_rank = thread - (index << u32(args.region_threads_shift));
    is_valid = index < u32(args.region_count);
    // The second launch runs in reverse order, to start on the data that the first left in L2.
    if (u32(args.pass_kind) == REDUCED_SCALE) index = args.region_count - 1 - index;
    // The branches are uniform, and skip both divisions for row scales.
    index_m = index;
    if (u32(args.regions_k) > 1) index_m /= u32(args.regions_k), index_k = index - index_m * u32(args.regions_k);
    if (u32(args.groups) > 1) group = index_m / u32(args.regions_m), index_m -= group * u32(args.regions_m);
  }

  DEVICE Coordinate get_vector_coordinate(u32 vector_index) const {
    const u32 shift = args.region_width_shift;
    return {vector_index >> shift, (vector_index & ((1 << shift) - 1)) * VECTOR_SIZE};
  }
};

// The part of a region that starts at `origin`.
struct Window {
  const u8* x;
  u8* q;
  int row_count, column_count;  // in bounds; either is 0 or less if the window is empty

  DEVICE Window(const Region& region, Coordinate origin, i64 x_column_stride) {
    const Arguments& args = region.args;
    const u32 height = args.region_height, width = VECTOR_SIZE << u32(args.region_width_shift);
    const u32 last_m = args.regions_m - 1, last_k = args.regions_k - 1;
    row_count = (region.index_m == last_m ? u32(args.rows) - last_m * height : height) - origin.row;
    column_count = (region.index_k == last_k ? u32(args.k) - last_k * width : width) - origin.column;
    if (!region.is_valid) row_count = 0;
    const u64 row = u64(region.index_m) * height + origin.row, column = u64(region.index_k) * width + origin.column;
    u64 x_index = row * args.x_row_stride + column * x_column_stride, q_index = row * args.k + column;
    if (u32(args.groups) > 1) {
      x_index += region.group * args.x_group_stride;
      q_index += region.group * (args.rows * args.k);
    }
    x = static_cast<const u8*>(args.x) + x_index * X_BYTES;
    q = args.q + q_index;
  }
};

// The scalar path: calls `visit(value, its address in q)` for each of this thread's elements.
template <class Visitor>
DEVICE void for_each_element(const Region& region, Visitor visit) {
  const Arguments& args = region.args;
  const Window window(region, {0, 0}, args.x_column_stride);
  const int width = VECTOR_SIZE << int(args.region_width_shift);
  const int element_count = (window.row_count - 1) * width + window.column_count;
#pragma unroll 1
  for (int i = region.thread_rank; i < element_count; i += 1 << int(args.region_threads_shift)) {
    const int row = i / VECTOR_SIZE >> int(args.region_width_shift), column = i - row * width;
    if (column >= window.column_count) continue;
    visit(load_float(window.x, row * args.x_row_stride + column * args.x_column_stride, X_TYPE),
          window.q + row * args.k + column);
  }
}

// The vector path: one iteration's vectors of a thread, in registers.
struct VectorCache {
  const Region& region;
  const Window window;  // starts at the thread's first vector
  Vector vectors[VECTORS_PER_THREAD];

  DEVICE explicit VectorCache(const Region& region)
      : region(region), window(region, region.get_vector_coordinate(region.thread_rank), 1) {}

  // Calls `visit(i, row, column)`. The thread's rank and the rest of a vector's index occupy disjoint bits, so the
  // coordinates within the window are uniform.
  template <class Visitor>
  DEVICE void for_each_vector(int iteration, Visitor visit) const {
#pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
      const u32 vector_index = (iteration * VECTORS_PER_THREAD + i) << u32(region.args.region_threads_shift);
      const auto [row, column] = region.get_vector_coordinate(vector_index);
      if (int(row) < window.row_count && int(column) < window.column_count) visit(i, row, column);
    }
  }

  DEVICE void load_vectors(int iteration) {
#pragma unroll
    for (Vector& vector : vectors) vector = Vector{};
    for_each_vector(iteration, [&](int i, u32 row, u32 column) {
      vectors[i] = *reinterpret_cast<const Vector*>(window.x + (row * region.args.x_row_stride + column) * X_BYTES);
    });
  }

  // Compares the packed values as integers, and converts them only if there is a NaN, whose bit pattern is the largest.
  DEVICE float compute_amax() const {
    u32 bits = 0;
#pragma unroll
    for (const Vector& vector : vectors)
#pragma unroll
      for (const u32 word : vector.words)
        bits = X_TYPE == FLOAT32 ? max_u32(bits, word & 0x7fffffff) : max_u16_pairs(bits, word & 0x7fff7fff);
    float amax = Vector{X_TYPE == FLOAT32 ? bits : max_u32(bits & 0xffff, bits >> 16)}[0];
    if (__builtin_expect(amax == amax, true)) return amax;
    amax = 0.0f;
#pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD * VECTOR_SIZE; ++i)
      amax = max_ignoring_nan(amax, absolute_value(vectors[i / VECTOR_SIZE][i % VECTOR_SIZE]));
    return amax;
  }

  DEVICE void quantize_vectors(int iteration, Divisor scale, float limit) const {
    wait_for_loads();
    for_each_vector(iteration, [&](int i, u32 row, u32 column) {
      float values[VECTOR_SIZE];
#pragma unroll
      for (int e = 0; e < VECTOR_SIZE; ++e) values[e] = vectors[i][e];
      *reinterpret_cast<Fp8Vector*>(window.q + (row * region.args.k + column)) = scale.quantize_vector(values, limit);
    });
  }
};

// A workgroup's loads do not overlap its conversions, so an H100 needs three of 512 threads per SM to saturate DRAM.
constexpr int BLOCKS_PER_SM = THREADS == 512 && X_BYTES == 2 ? 3 : 1024 / THREADS;

KERNEL(THREADS, BLOCKS_PER_SM)(const Arguments args) {
  const Region region(args);
  VectorCache cache(region);
  const int region_threads = 1 << args.region_threads_shift, pass = args.pass_kind;
  const bool is_vectorized = u32(args.vectorized), reads_amax = pass == DYNAMIC_SCALE || pass == PARTIAL_AMAX;
  const float limit = int(args.limit);
  launch_dependent_grids();
  wait_for_prior_grid();

  float amax = 0.0f;
  if (is_vectorized) {
    int iteration = reads_amax ? args.iteration_count : 1;
#pragma unroll 1
    do {  // in reverse order, which leaves iteration 0 in the cache
      cache.load_vectors(--iteration);
      if (reads_amax) amax = max_magnitude(amax, cache.compute_amax());
    } while (iteration);
  } else if (reads_amax) {
    for_each_element(region, [&](float value, u8*) { amax = max_ignoring_nan(amax, absolute_value(value)); });
  }

  float scale = 1.0f;
  if (pass != STATIC_SCALE) {
    const float upper_bound = args.load_upper_bound();
    if (pass == REDUCED_SCALE)
      for (u32 i = region.thread_rank; i < u32(args.region_count); i += region_threads)
        amax = max_magnitude(amax, args.partial_amax[i]);
    amax = reduce_amax(amax, region_threads);
    if (pass == PARTIAL_AMAX) {
      if (region.thread_rank == 0 && region.is_valid) args.partial_amax[region.index] = amax;
      return;
    }
    scale = compute_scale(amax, upper_bound, limit);
  } else if (region.is_valid) {
    scale = args.load_fixed_scale(region.group, region.index_m, region.index_k);
  }

  const Divisor divisor{scale, 1.0f / scale};
  if (!is_vectorized || args.non_native_format || !divisor.supports_fast_division()) {
    for_each_element(region, [&](float value, u8* destination) { *destination = args.quantize_value(value, scale); });
  } else {
#pragma unroll 1
    for (int iteration = 0;; cache.load_vectors(iteration)) {
      cache.quantize_vectors(iteration, divisor, limit);
      if (++iteration == int(args.iteration_count)) break;
    }
  }
  if (region.thread_rank == 0 && region.is_valid && !(args.per_tensor && region.index))
    args.scale[region.index] = scale;
}
