// The arguments and the scale computation that both quantizer kernels share.
#include "quantize_math.h"

enum Pass {
  DYNAMIC_SCALE,  // compute each region's amax and convert the region
  STATIC_SCALE,   // convert with `fixed_scale`
  PARTIAL_AMAX,   // first of two launches: write each region's amax to `partial_amax`
  REDUCED_SCALE,  // second of two launches: reduce `partial_amax` and convert
};

// Mirrors QuantizeOperands and CommonIntegers in jitgemm/problem/quantizers.py.
struct QuantizeArguments {
  const void* x;
  u8* q;
  float* scale;
  const void *fixed_scale, *scale_ub;  // null when passed by value; at most one is given
  float* partial_amax;
  float fixed_scale_value, scale_ub_value;

  i64 groups, rows, k, x_row_stride, x_column_stride, x_group_stride;
  i64 fixed_row_stride, fixed_column_stride, fixed_group_stride;
  i64 input_scale_type;  // of `fixed_scale` or `scale_ub`
  i64 per_tensor, limit, non_native_format, pass_kind;

  DEVICE float load_upper_bound() const {
    return scale_ub ? load_scale(scale_ub, 0, input_scale_type) : scale_ub_value;
  }

  DEVICE float load_fixed_scale(u32 group, i64 index_m, u32 index_k) const {
    const i64 index = group * fixed_group_stride + index_m * fixed_row_stride + index_k * fixed_column_stride;
    return fixed_scale ? load_scale(fixed_scale, index, input_scale_type) : fixed_scale_value;
  }

  // The slow path, for any scale and both formats.
  DEVICE u32 quantize_value(float value, float scale) const {
    return non_native_format ? convert_to_non_native_fp8(value / scale, int(limit))
                             : convert_to_native_fp8(value / scale, 0.0f, int(limit));
  }
};

template <int TYPE>
DEVICE float extract_value(const u32* words, int index) {
  if (TYPE == FLOAT32) return bits_as_float(words[index]);
  const u16 bits = words[index / 2] >> (index % 2 * 16);
  return TYPE == BFLOAT16 ? convert_from_bfloat16(bits) : convert_from_float16(bits);
}

// All-reduce over a thread group of `region_threads` threads.
DEVICE float reduce_amax(float amax, int region_threads) {
  SHARED float warp_amax[THREADS / WARP_SIZE];
  amax = reduce_max_over_lanes(amax, region_threads);
  if (region_threads <= WARP_SIZE) return amax;
  const u32 thread = get_thread_index(), warp = thread / WARP_SIZE;
  if (thread % WARP_SIZE == 0) warp_amax[warp] = amax;
  sync_block();
  // Each lane reads the amax of one of the thread group's warps, and a butterfly reduction combines them.
  return reduce_max_over_lanes(warp_amax[warp ^ (thread & (region_threads / WARP_SIZE - 1))], THREADS / WARP_SIZE);
}
