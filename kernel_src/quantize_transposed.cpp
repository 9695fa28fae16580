// Quantizes a column-major x to row-major FP8, with the same bits as quantize.cpp. A thread caches 16 bytes of each of
// eight consecutive columns, so it holds a vector of each of its rows and the transposition needs no shared memory.
// Several workgroups share a long row. They combine their amax within a cluster on Hopper, and in two launches on AMD.
#include "quantize_scales.h"
#include "runs.h"

// Mirrors TransposedIntegers in jitgemm/problem/quantizers.py.
struct Arguments : QuantizeArguments {
  i64 x_type, x_extent;
  i64 row_lanes_shift, row_threads_shift;  // see TransposeCoordinate
  i64 tiles_m, tiles_k, iteration_count;   // a workgroup processes one tile, in iterations along K
  i64 region_height_shift;                 // log2 of the tile's rows that share a scale
  i64 scales_m, scales_k;                  // per matrix
  i64 partial_count;                       // the partial amax values per scale
};

// `compute_packed_amax` returns the amax over the columns of each value in a word, ignoring NaN.
#ifdef __CUDACC_RTC__

template <int TYPE>
DEVICE u32 compute_packed_amax(const Run<4> (&columns)[VECTOR_SIZE], int word) {
  u32 amax = 0;
#pragma unroll
  for (const Run<4>& column : columns) {
    if (TYPE == FLOAT32) amax = float_as_bits(fmaxf(bits_as_float(amax), fabsf(bits_as_float(column.words[word]))));
    if (TYPE == BFLOAT16) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(amax) : "r"(column.words[word]));
    if (TYPE == FLOAT16) asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(amax) : "r"(column.words[word]));
  }
  return TYPE == FLOAT32 ? amax : amax & 0x7fff7fff;
}

// Returns the maximum of `*amax`, which is in shared memory, over ranks `first_rank`, `first_rank + step`...
DEVICE float gather_cluster_amax(const float* amax, u32 first_rank, u32 step, u32 cluster_size) {
#if __CUDACC_VER_MAJOR__ >= 13  // a general release fence also waits for global memory
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  float maximum = 0.0f;
  for (u32 rank = first_rank; rank < cluster_size; rank += step)
    maximum = max_magnitude(maximum, *static_cast<const float*>(__cluster_map_shared_rank(amax, rank)));
  return maximum;
}

// A workgroup's shared memory must exist until the others have read it.
DEVICE void signal_cluster_reads() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster_reads() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

#else

// The values are compared as integers, with a bias that makes infinity the largest and wraps NaN around.
template <int TYPE>
DEVICE u32 compute_packed_amax(const Run<4> (&columns)[VECTOR_SIZE], int word) {
  constexpr u32 SIGNS = TYPE == FLOAT32 ? 0x80000000 : 0x80008000;
  constexpr u32 BIAS = TYPE == FLOAT32 ? 0x007fffff : TYPE == BFLOAT16 ? 0x007f007f : 0x03ff03ff;
  u32 maximum = BIAS ^ SIGNS;
#pragma unroll
  for (const Run<4>& column : columns) {
    const u32 biased = ((column.words[word] & ~SIGNS) + BIAS) ^ SIGNS;
    maximum = TYPE == FLOAT32 ? max_u32(maximum, biased) : max_u16_pairs(maximum, biased);
  }
  return (maximum ^ SIGNS) - BIAS;
}

DEVICE float gather_cluster_amax(const float* amax, u32, u32, u32) { return *amax; }  // a cluster is one workgroup
DEVICE void signal_cluster_reads() {}
DEVICE void wait_for_cluster_reads() {}

#endif

constexpr int MAX_THREAD_ROWS = 8, MAX_TILE_ROWS = 128;

template <int TYPE_CODE>
struct TypeTag {
  static constexpr int TYPE = TYPE_CODE, THREAD_ROWS = TYPE == FLOAT32 ? 4 : 8;
};

struct Tile {
  u32 group = 0, index_m, index_k;
  u32 size_shift, thread_rows_shift, rows_shift, column_threads;
  i64 row;

  DEVICE explicit Tile(const Arguments& args) {
    u32 index = get_block_index();
    // The second launch runs in reverse order, to start on the data that the first left in L2.
    if (args.pass_kind == REDUCED_SCALE) index = u32(args.groups * args.tiles_m * args.tiles_k) - 1 - index;
    // A cluster's workgroups must be consecutive. Otherwise the order follows x's memory.
    if (args.pass_kind == DYNAMIC_SCALE && args.partial_count > 1) {
      index_m = index / u32(args.tiles_k), index_k = index - index_m * u32(args.tiles_k);
      if (args.groups > 1) group = index_m / u32(args.tiles_m), index_m -= group * u32(args.tiles_m);
    } else {
      index_k = index / u32(args.tiles_m), index_m = index - index_k * u32(args.tiles_m);
      if (args.groups > 1) group = index_k / u32(args.tiles_k), index_k -= group * u32(args.tiles_k);
    }
    size_shift = get_size_shift(args.x_type);
    thread_rows_shift = 4 - size_shift;
    rows_shift = thread_rows_shift + args.row_threads_shift;
    column_threads = THREADS >> args.row_threads_shift;
    row = i64(index_m) << rows_shift;
  }
};

// A thread's values in one iteration.
struct Fragment {
  const Arguments& args;
  const Tile& tile;
  const TransposeCoordinate coordinate;
  const u32 tile_row;  // the first one
  const int row_count;
  u32 column;
  Run<4> columns[VECTOR_SIZE];

  DEVICE Fragment(const Arguments& args, const Tile& tile)
      : args(args),
        tile(tile),
        coordinate(get_thread_index(), args.row_lanes_shift, args.row_threads_shift),
        tile_row(coordinate.row << tile.thread_rows_shift),
        row_count(clamp_count(args.rows - tile.row - tile_row, 1 << tile.thread_rows_shift)) {}

  DEVICE int get_column_count() const { return row_count ? clamp_count(args.k - column, VECTOR_SIZE) : 0; }

  DEVICE const u8* get_x() const {
    const i64 index = tile.group * args.x_group_stride + tile.row + tile_row + column * args.x_column_stride;
    return static_cast<const u8*>(args.x) + (index << tile.size_shift);
  }

  DEVICE void load_columns(u32 iteration) {
    const u32 step = tile.index_k * u32(args.iteration_count) + iteration;
    column = (step * tile.column_threads + coordinate.column) * VECTOR_SIZE;
    const u8* x = static_cast<const u8*>(args.x);
    const i64 stride = args.x_column_stride << tile.size_shift;
    const int column_count = get_column_count(), byte_count = row_count << tile.size_shift;
    load_runs<u16, false>({get_x(), x, x + args.x_extent, stride, 2, column_count, byte_count}, columns);
    wait_for_loads();
  }

  // Updates `row_amax[i * stride]` for each row i.
  DEVICE void update_amax(float* row_amax, u32 stride, bool is_first) const {
    dispatch_type([&](auto tag) {
      using Tag = decltype(tag);
      u32 maxima[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) maxima[word] = compute_packed_amax<Tag::TYPE>(columns, word);
#pragma unroll
      for (int row = 0; row < Tag::THREAD_ROWS; ++row) {
        const float amax = row < row_count ? extract_value<Tag::TYPE>(maxima, row) : 0.0f;
        row_amax[row * stride] = is_first ? amax : max_magnitude(amax, row_amax[row * stride]);
      }
    });
  }

  template <class Visitor>
  DEVICE void dispatch_type(Visitor visit) const {
    if (int(args.x_type) == FLOAT32) visit(TypeTag<FLOAT32>());
    else if (int(args.x_type) == BFLOAT16) visit(TypeTag<BFLOAT16>());
    else visit(TypeTag<FLOAT16>());
  }

  DEVICE void quantize_rows(const Divisor* row_divisors) const {
    const int column_count = get_column_count();
    if (!column_count) return;
    Fp8Vector results[MAX_THREAD_ROWS] = {};
    bool is_exact = !args.non_native_format;
    dispatch_type([&](auto tag) {
      using Tag = decltype(tag);
#pragma unroll
      for (int row = 0; row < Tag::THREAD_ROWS; ++row) {
        float values[VECTOR_SIZE];
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) values[i] = extract_value<Tag::TYPE>(columns[i].words, row);
        const Divisor divisor = row_divisors[tile_row + row];
        results[row] = divisor.quantize_vector(values, int(args.limit));
        is_exact &= divisor.supports_fast_division();
      }
    });

    u8* q = args.q + (tile.group * args.rows + tile.row + tile_row) * args.k + column;
    if (!is_exact) {
#pragma unroll 1
      for (int i = 0; i < column_count * MAX_THREAD_ROWS; ++i) {
        const int row = i % MAX_THREAD_ROWS, offset = i / MAX_THREAD_ROWS;
        if (row >= row_count) continue;
        const float value = load_float(get_x(), offset * args.x_column_stride + row, args.x_type);
        q[row * args.k + offset] = args.quantize_value(value, row_divisors[tile_row + row].value);
      }
    } else if (args.k % VECTOR_SIZE == 0) {
#pragma unroll
      for (int row = 0; row < MAX_THREAD_ROWS; ++row, q += args.k)
        if (row < row_count) *reinterpret_cast<Fp8Vector*>(q) = results[row];
    } else {
#pragma unroll
      for (int row = 0; row < MAX_THREAD_ROWS; ++row, q += args.k)
        if (row < row_count) store_run<2>(q, {results[row].words[0], results[row].words[1]}, column_count);
    }
  }
};

KERNEL(THREADS, 1024 / THREADS)(const Arguments args) {
  SHARED float thread_amax[MAX_THREAD_ROWS * THREADS];  // [tile row][thread column]
  SHARED float cluster_amax[MAX_TILE_ROWS];
  SHARED Divisor row_divisors[MAX_TILE_ROWS];
  const Tile tile(args);
  Fragment fragment(args, tile);
  const int pass = args.pass_kind;
  const bool reads_amax = pass == DYNAMIC_SCALE || pass == PARTIAL_AMAX;
  const bool is_clustered = pass == DYNAMIC_SCALE && args.partial_count > 1;
  launch_dependent_grids();
  wait_for_prior_grid();

  const int first_iteration = reads_amax ? args.iteration_count - 1 : 0;
#pragma unroll 1
  for (int iteration = first_iteration; iteration >= 0; --iteration) {  // leaves iteration 0 in the fragment
    fragment.load_columns(iteration);
    if (!reads_amax) break;
    fragment.update_amax(&thread_amax[fragment.tile_row * tile.column_threads + fragment.coordinate.column],
                         tile.column_threads, iteration == first_iteration);
  }

  // Until the next barrier, each row of the tile belongs to a group of consecutive threads.
  const u32 thread = get_thread_index(), row_threads = THREADS >> tile.rows_shift;
  const u32 tile_row = (thread << tile.rows_shift) / THREADS;
  const u32 region_threads = row_threads << args.region_height_shift, region_rank = thread & (region_threads - 1);
  const i64 scale_m = args.per_tensor ? 0 : (tile.row + tile_row) >> args.region_height_shift;
  const u32 scale_k = args.scales_k > 1 ? tile.index_k : 0;
  const i64 scale_index = args.per_tensor ? 0 : (tile.group * args.scales_m + scale_m) * args.scales_k + scale_k;
  const bool has_scale = scale_m < args.scales_m;

  float scale = 1.0f, amax = 0.0f;
  if (pass != STATIC_SCALE) {
    const float upper_bound = args.load_upper_bound();
    if (reads_amax) {
      sync_block();
#pragma unroll
      for (int i = 0; i < MAX_THREAD_ROWS; ++i)
        if (i < 1 << tile.thread_rows_shift)
          amax = max_magnitude(amax, thread_amax[(thread << tile.thread_rows_shift) + i]);
    } else if (has_scale) {
      for (u32 i = region_rank; i < args.partial_count; i += region_threads)
        amax = max_magnitude(amax, args.partial_amax[scale_index * args.partial_count + i]);
    }
    amax = reduce_amax(amax, region_threads);
    if (pass == PARTIAL_AMAX) {
      if (region_rank == 0 && has_scale) args.partial_amax[scale_index * args.partial_count + tile.index_k] = amax;
      return;
    }
    if (is_clustered) {
      if (region_rank == 0) cluster_amax[tile_row] = amax;
      amax = gather_cluster_amax(&cluster_amax[tile_row], region_rank, region_threads, args.partial_count);
      amax = reduce_max_over_lanes(amax, region_threads);
    }
    scale = compute_scale(amax, upper_bound, int(args.limit));
  } else if (has_scale) {
    scale = args.load_fixed_scale(tile.group, scale_m, scale_k);
  }
  if ((thread & (row_threads - 1)) == 0) row_divisors[tile_row] = {scale, 1.0f / scale};
  if (region_rank == 0 && has_scale && scale_k == tile.index_k && !(args.per_tensor && (tile.index_m | tile.group)))
    args.scale[scale_index] = scale;
  sync_block();
  if (is_clustered) signal_cluster_reads();

#pragma unroll 1
  for (int iteration = 0;; fragment.load_columns(iteration)) {
    fragment.quantize_rows(row_divisors);
    if (++iteration == int(args.iteration_count)) break;
  }
  if (is_clustered) wait_for_cluster_reads();
}
