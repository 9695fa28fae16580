// Quantization arithmetic, bitwise identical on every target.
#include "portable.h"

// `max_ignoring_nan` ignores a NaN in its second argument.
// `convert_to_native_fp8` clamps to ±limit and propagates NaN; `convert_numbers_to_native_fp8` takes four non-NaNs.
// `exchange_lanes` is one step of an all-reduce, for `distance` = 1, 2, 4...: it reads from some lane of the adjacent
// group of `distance` lanes.
#ifdef __CUDACC_RTC__

constexpr int WARP_SIZE = 32;
constexpr bool CONVERSION_SATURATES = true;
DEVICE float max_ignoring_nan(float maximum, float value) { return fmaxf(maximum, value); }
DEVICE float absolute_value(float value) { return fabsf(value); }
DEVICE float fused_multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE u32 exchange_lanes(u32 value, int distance) { return __shfl_xor_sync(~0u, value, distance); }
DEVICE void wait_for_loads() {}
DEVICE u32 max_u16_pairs(u32 a, u32 b) { return __vmaxu2(a, b); }

// The instruction saturates at 448, the only limit that this format is used with.
DEVICE u32 convert_to_native_fp8(float low, float high, float) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 convert_numbers_to_native_fp8(const float* values, float limit) {
  return convert_to_native_fp8(values[0], values[1], limit) | convert_to_native_fp8(values[2], values[3], limit) << 16;
}

#else

constexpr int WARP_SIZE = 64;
constexpr bool CONVERSION_SATURATES = false;
DEVICE float absolute_value(float value) { return __builtin_fabsf(value); }
DEVICE float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

// v_max_f32 ignores only a quiet NaN.
DEVICE float max_ignoring_nan(float maximum, float value) {
  return __builtin_fmaxf(maximum, __builtin_canonicalizef(value));
}

DEVICE u32 exchange_lanes(u32 value, int distance) {
  constexpr int SWAP_LANES = 0xb1, SWAP_PAIRS = 0x4e, ROW_HALF_MIRROR = 0x141, ROW_MIRROR = 0x140;  // DPP controls
  constexpr int SWIZZLE_XOR_16 = 0x401f;
  if (distance == 1) return __builtin_amdgcn_update_dpp(0u, value, SWAP_LANES, 0xf, 0xf, true);
  if (distance == 2) return __builtin_amdgcn_update_dpp(0u, value, SWAP_PAIRS, 0xf, 0xf, true);
  if (distance == 4) return __builtin_amdgcn_update_dpp(0u, value, ROW_HALF_MIRROR, 0xf, 0xf, true);
  if (distance == 8) return __builtin_amdgcn_update_dpp(0u, value, ROW_MIRROR, 0xf, 0xf, true);
  if (distance == 16) return __builtin_amdgcn_ds_swizzle(value, SWIZZLE_XOR_16);
  return __builtin_amdgcn_ds_bpermute((get_thread_index() ^ distance) * 4, value);
}

// Loads and stores share a counter. Without this wait, each conditional use of a load also waits for earlier stores.
DEVICE void wait_for_loads() { __builtin_amdgcn_s_waitcnt(0x0f70); }  // vmcnt(0)

DEVICE u32 max_u16_pairs(u32 a, u32 b) {
  using Pair = u16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(u32, __builtin_elementwise_max(__builtin_bit_cast(Pair, a), __builtin_bit_cast(Pair, b)));
}

DEVICE u32 convert_to_native_fp8(float low, float high, float limit) {
  const auto clamp = [limit](float value) { return value > limit ? limit : value < -limit ? -limit : value; };
  return __builtin_amdgcn_cvt_pk_fp8_f32(clamp(low), clamp(high), 0, false) & 0xffff;
}

DEVICE u32 convert_numbers_to_native_fp8(const float* values, float limit) {
  const auto clamp = [=](int i) { return __builtin_amdgcn_fmed3f(values[i], -limit, limit); };
  const float first = clamp(0);
  // The conversions overwrite both halves, so any dead register serves as the initial value.
  const u32 low = __builtin_amdgcn_cvt_pk_fp8_f32(first, clamp(1), float_as_bits(first), false);
  return __builtin_amdgcn_cvt_pk_fp8_f32(clamp(2), clamp(3), low, true);
}

#endif

constexpr int VECTOR_SIZE = 8;  // values per thread and conversion

struct alignas(VECTOR_SIZE) Fp8Vector {
  u32 words[VECTOR_SIZE / 4];
};

// Non-negative floats order like their bit patterns, and an integer maximum needs no NaN handling.
DEVICE u32 max_u32(u32 a, u32 b) { return a > b ? a : b; }
DEVICE float max_magnitude(float a, float b) { return bits_as_float(max_u32(float_as_bits(a), float_as_bits(b))); }

// All-reduce of non-negative numbers over aligned groups of `lane_count` lanes, a power of two. All lanes call it.
DEVICE float reduce_max_over_lanes(float magnitude, int lane_count) {
#pragma unroll
  for (int distance = 1; distance < WARP_SIZE; distance *= 2)
    if (distance < lane_count)
      magnitude = max_magnitude(magnitude, bits_as_float(exchange_lanes(float_as_bits(magnitude), distance)));
  return magnitude;
}

// The scale that maps `amax`, capped at `upper_bound`, to `limit`.
DEVICE float compute_scale(float amax, float upper_bound, float limit) {
  return max_ignoring_nan(1.0f / 512, upper_bound < amax ? upper_bound : amax) / limit;
}

DEVICE bool contains_nan(const float (&values)[VECTOR_SIZE]) {
  bool found = false;
#pragma unroll
  for (int i = 0; i < VECTOR_SIZE; i += 2) found |= (values[i] != values[i]) | (values[i + 1] != values[i + 1]);
  return found;
}

// A clamp that propagates NaN takes four instructions on AMD instead of one, so only a vector with a NaN uses it.
DEVICE Fp8Vector convert_vector_to_native_fp8(const float (&values)[VECTOR_SIZE], float limit, bool has_nan) {
  if (CONVERSION_SATURATES || !has_nan)
    return {convert_numbers_to_native_fp8(values, limit), convert_numbers_to_native_fp8(values + 4, limit)};
  const auto convert_pair = [&](int i) { return convert_to_native_fp8(values[i], values[i + 1], limit); };
  return {convert_pair(0) | convert_pair(2) << 16, convert_pair(4) | convert_pair(6) << 16};
}

// Converts to the e4m3 variant that the target has no instruction for. A bit pattern's value in e4m3fn is twice its
// value in e4m3fnuz, which has no -0 and encodes NaN as 0x80.
DEVICE u32 convert_to_non_native_fp8(float value, float limit) {
  constexpr float TO_NATIVE = NATIVE_FNUZ ? 0.5f : 2.0f;
  const u32 byte = convert_to_native_fp8(value * TO_NATIVE, 0.0f, NATIVE_FNUZ ? 224.0f : 448.0f);
  const u32 sign = float_as_bits(value) >> 24 & 0x80;
  if (NATIVE_FNUZ) return value != value ? 0x7f : byte | sign;
  if (limit > 224.0f && absolute_value(value) > 232.0f) return 0x7f | sign;  // 240: e4m3fn cannot represent 480
  return value != value ? 0x80 : byte == 0x80 ? 0 : byte;
}

// IEEE division by a divisor that many values share: one correction of x times the rounded reciprocal gives the
// correctly rounded quotient (Markstein), unless the remainder overflows or underflows.
struct Divisor {
  float value, reciprocal;

  DEVICE bool supports_fast_division() const { return value > 0x1p-60f && value < 0x1p60f; }

  DEVICE float divide_without_overflow(float x) const {
    const float estimate = x * reciprocal;
    return fused_multiply_add(-fused_multiply_add(estimate, value, -x), reciprocal, estimate);
  }

  // Quotients far outside the FP8 range skip the correction: they are clamped anyway, and infinity must not become NaN.
  DEVICE float divide_fast(float x) const {
    const float estimate = x * reciprocal;
    return absolute_value(estimate) < 1024.0f ? divide_without_overflow(x) : estimate;
  }

  // Returns the native FP8 bytes of the quotients.
  DEVICE Fp8Vector quantize_vector(const float (&values)[VECTOR_SIZE], float limit) const {
    float quotients[VECTOR_SIZE];
    if constexpr (!CONVERSION_SATURATES) {  // an overflow gives NaN, so one test finds both special cases
#pragma unroll
      for (int i = 0; i < VECTOR_SIZE; ++i) quotients[i] = divide_without_overflow(values[i]);
      if (__builtin_expect(!contains_nan(quotients), true))
        return convert_vector_to_native_fp8(quotients, limit, false);
    }
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE; ++i) quotients[i] = divide_fast(values[i]);
    return convert_vector_to_native_fp8(quotients, limit, true);
  }
};
