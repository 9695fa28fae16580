// The quantizer warps of a kernel that QUANTIZES_X. They read this CTA's K range of x into registers, once, and write
// it to `quantized_x` with the bits of quantize.cpp.
//
// A segment is SCALE_K_BLOCKS K blocks of one row. A warp holds a few segments of one row, with four lanes per K block.
#include "hopper/layout.h"
#include "quantize_math.h"

constexpr int QUANTIZER_WARPS = 16, MAX_WARP_SEGMENTS = 2;  // as in jitgemm/backends/hopper/tiles.py
constexpr int LANES_PER_BLOCK = 4, SEGMENT_VECTORS = BLOCK_K / VECTOR_SIZE / LANES_PER_BLOCK;  // per lane
constexpr float FP8_LIMIT = 448;
using QuantizerBarrier = NamedBarrier<1, 32 * QUANTIZER_WARPS>;

// The larger magnitude in each half, with an arbitrary sign. It ignores a NaN.
template <FloatType TYPE>
DEVICE u32 max_magnitude_pairs(u32 a, u32 b) {
  if constexpr (TYPE == BFLOAT16) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

class Quantizer {
 public:
  DEVICE Quantizer(const Arguments& args, SharedStorage& shared, const ClusterCoord& cluster, int warp)
      : args(args), shared(shared), cluster(cluster) {
    const int row_shift = args.quantizer_row_shift;
    row = warp & ((1 << row_shift) - 1);
    first_segment = warp >> row_shift, segment_step = QUANTIZER_WARPS >> row_shift;
    const int first_k = cluster.first_k_tile * TILE_K;
    k_count = min(cluster.k_tile_count * TILE_K, int(args.gemm.k) - first_k);
    source = reinterpret_cast<const u16*>(args.gemm.x) + row * args.gemm.x_row_stride + first_k;
  }

  // Called before the CTA's first barrier, so that these loads are ahead of w's in the memory system.
  DEVICE void load_x() {
    if (row >= int(args.gemm.m)) return;
    wait_for_prior_grid();
#pragma unroll
    for (int i = 0; i < MAX_WARP_SEGMENTS; ++i) {
#pragma unroll
      for (int j = 0; j < SEGMENT_VECTORS; ++j)
        if (const int k = get_k_block(i) * BLOCK_K + get_column(j); k < k_count)
          segments[i][j] = __ldcg(reinterpret_cast<const uint4*>(source + k));
    }
    scale_operand = args.gemm.load_x_scale(0, row);
  }

  // The consumer warps return when all of x is in shared memory.
  DEVICE void quantize_x() const {
    if (row < int(args.gemm.m)) {
      if (args.gemm.out_type == BFLOAT16) quantize_segments<BFLOAT16>();
      else quantize_segments<FLOAT16>();
      fence_async_proxy();
    }
    if (threadIdx.x < CONSUMER_THREADS) QuantizerBarrier::sync();
    else QuantizerBarrier::arrive();
  }

 private:
  using Segment = uint4[SEGMENT_VECTORS];

  const Arguments& args;
  SharedStorage& shared;
  const ClusterCoord& cluster;
  int row, first_segment, segment_step;
  int k_count;        // of this CTA's range, within K
  const u16* source;  // the start of that range
  Segment segments[MAX_WARP_SEGMENTS] = {};
  float scale_operand;  // the row's static scale, or the upper bound of its amax

  template <FloatType TYPE>
  DEVICE void quantize_segments() const {
    const bool is_static = args.quantization == STATIC;
    float scale = scale_operand;
    if constexpr (BLOCK_SCALED) {
      if (is_static) copy_static_group_scales();
    } else {
      if (!is_static) scale = compute_scale(compute_row_amax<TYPE>(), scale_operand, FP8_LIMIT);
      // Every tile of this CTA has the same rows, so both contexts keep the scale.
      if (first_segment == 0 && get_lane_index() < 2) shared.contexts[get_lane_index()].x_scale[row] = scale;
    }
#pragma unroll
    for (int i = 0; i < MAX_WARP_SEGMENTS; ++i) {
      if (!has_segment(i)) break;
      if constexpr (BLOCK_SCALED) {
        float& group_scale = shared.scales.x[row][get_k_block(i)];
        if (is_static) scale = group_scale;
        else group_scale = scale = compute_scale(compute_group_amax<TYPE>(segments[i]), scale_operand, FP8_LIMIT);
      }
      store_segment<TYPE>(segments[i], get_k_block(i), Divisor{scale, 1.0f / scale});
    }
  }

  DEVICE int get_segment(int i) const { return first_segment + i * segment_step; }
  DEVICE bool has_segment(int i) const { return get_segment(i) * SCALE_K_TILES < cluster.k_tile_count; }
  DEVICE int get_k_block(int i) const { return get_segment(i) * SCALE_K_BLOCKS + get_lane_index() / LANES_PER_BLOCK; }

  // Of vector j within the K block. The order differs by K block, which avoids bank conflicts.
  static DEVICE int get_column(int j) {
    const int lane = get_lane_index();
    return ((j ^ lane / LANES_PER_BLOCK) % SEGMENT_VECTORS * LANES_PER_BLOCK + lane % LANES_PER_BLOCK) * VECTOR_SIZE;
  }

  template <FloatType TYPE>
  static DEVICE float convert_to_float(u16 bits) {
    return TYPE == BFLOAT16 ? convert_from_bfloat16(bits) : convert_from_float16(bits);
  }

  // Returns the bits of a 16-bit magnitude, which order like the magnitudes.
  template <FloatType TYPE>
  static DEVICE u32 compute_lane_amax(const Segment& segment) {
    constexpr auto max_pairs = max_magnitude_pairs<TYPE>;
    u32 pair = 0;
#pragma unroll
    for (const uint4& vector : segment)
      pair = max_pairs(pair, max_pairs(max_pairs(vector.x, vector.y), max_pairs(vector.z, vector.w)));
    return max(pair & 0x7fff, pair >> 16 & 0x7fff);
  }

  template <FloatType TYPE>
  static DEVICE float compute_group_amax(const Segment& segment) {
    return reduce_max_over_lanes(convert_to_float<TYPE>(compute_lane_amax<TYPE>(segment)), LANES_PER_BLOCK);
  }

  // Each warp sends its amax to every CTA of a split-K cluster.
  template <FloatType TYPE>
  DEVICE float compute_row_amax() const {
    u32 amax_bits = 0;
#pragma unroll
    for (const Segment& segment : segments) amax_bits = max(amax_bits, compute_lane_amax<TYPE>(segment));
    amax_bits = __reduce_max_sync(ALL_LANES, amax_bits);
    Mbarrier& amax_full = shared.row_amax_full;
    if (const int rank = get_lane_index(); rank == cluster.split_index) {
      atomicMax(&shared.row_amax[row], amax_bits);
      amax_full.arrive_and_expect_tx((cluster.split_count - 1) * sizeof(u32));
    } else if (rank < cluster.split_count) {
      reduce_max_to_cluster_async(map_to_cta(get_shared_address(&shared.row_amax[row]), rank),
                                  map_to_cta(get_shared_address(&amax_full), rank), amax_bits);
    }
    amax_full.wait(0);
    return convert_to_float<TYPE>(shared.row_amax[row]);
  }

  DEVICE void copy_static_group_scales() const {
#pragma unroll 1
    for (int i = 0; has_segment(i); ++i) {
      const int k_block = get_k_block(i), first_k_block = cluster.first_k_tile * STAGE_K_BLOCKS;
      shared.scales.x[row][k_block] =
          k_block * BLOCK_K < k_count ? args.gemm.load_x_scale(0, row, first_k_block + k_block) : 1.0f;
    }
  }

  template <FloatType TYPE>
  DEVICE void store_segment(const Segment& segment, int k_block, Divisor divisor) const {
    u8* destination = shared.quantized_x + k_block * int(args.quantized_x_pitch) + row * BLOCK_K;
    const int swizzle = row % 8 * 16;
    if (__builtin_expect(divisor.supports_fast_division(), true)) {
#pragma unroll
      for (int j = 0; j < SEGMENT_VECTORS; ++j) {
        const u32 words[] = {segment[j].x, segment[j].y, segment[j].z, segment[j].w};
        float values[VECTOR_SIZE];
#pragma unroll
        for (int i = 0; i < VECTOR_SIZE; ++i) values[i] = convert_to_float<TYPE>(words[i / 2] >> (i % 2 * 16));
        *reinterpret_cast<Fp8Vector*>(destination + (get_column(j) ^ swizzle)) =
            divisor.quantize_vector(values, FP8_LIMIT);
      }
      return;
    }
    // Past K the result is 0 even for a scale of 0, as in a GEMM on a quantized x.
#pragma unroll 1
    for (int column = get_lane_index() % LANES_PER_BLOCK; column < BLOCK_K; column += LANES_PER_BLOCK) {
      const int k = k_block * BLOCK_K + column;
      const float quotient = k < k_count ? convert_to_float<TYPE>(source[k]) / divisor.value : 0.0f;
      destination[column ^ swizzle] = convert_to_native_fp8(quotient, 0.0f, FP8_LIMIT);
    }
  }
};

// Called by one warp, before the mbarriers are first used.
DEVICE void init_row_amax(const Arguments& args, SharedStorage& shared) {
  if (get_lane_index() < TILE_M) shared.row_amax[get_lane_index()] = 0;
  const int warps_per_row = QUANTIZER_WARPS >> int(args.quantizer_row_shift);
  if (elect_one_sync()) shared.row_amax_full.init(int(args.gemm.m) * warps_per_row);
  fence_mbarrier_init();
}
