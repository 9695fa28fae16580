// The gated activation functions, and the scale of a quantized group.
#include "quantize_math.h"

enum Activation { SILU, GELU, GELU_TANH, SWIGLU_OAI, SWIGLU_OAI_INTERLEAVED };

constexpr float FP8_LIMIT = NATIVE_FNUZ ? 224.0f : 448.0f, LOG2_E = 1.442695041f;

#ifdef __CUDACC_RTC__

DEVICE float approximate_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float approximate_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

#else

DEVICE float approximate_exp2(float value) { return __builtin_amdgcn_exp2f(value); }
DEVICE float approximate_reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }

#endif

DEVICE float compute_sigmoid(float value) { return approximate_reciprocal(1.0f + approximate_exp2(-LOG2_E * value)); }

// Abramowitz and Stegun's formula 7.1.26 for erfc, with an absolute error below 1.5e-7.
DEVICE float compute_normal_cdf(float value) {
  const float t = approximate_reciprocal(1.0f + 0.3275911f * 0.707106781f * absolute_value(value));
  const float polynomial =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float tail = 0.5f * polynomial * approximate_exp2(-0.5f * LOG2_E * value * value);
  return value < 0.0f ? tail : 1.0f - tail;
}

template <Activation ACTIVATION>
DEVICE float apply_activation(float gate, float up) {
  if constexpr (ACTIVATION == SILU) return gate * compute_sigmoid(gate) * up;
  if constexpr (ACTIVATION == GELU) return gate * compute_normal_cdf(gate) * up;
  if constexpr (ACTIVATION == GELU_TANH)
    return gate * compute_sigmoid(1.595769122f * gate * (1.0f + 0.044715f * gate * gate)) * up;
  constexpr float CLAMP_LIMIT = 7.0f, ALPHA = 1.702f;  // gpt-oss. The comparisons propagate NaN
  gate = gate > CLAMP_LIMIT ? CLAMP_LIMIT : gate;
  up = up > CLAMP_LIMIT ? CLAMP_LIMIT : up < -CLAMP_LIMIT ? -CLAMP_LIMIT : up;
  return gate * compute_sigmoid(ALPHA * gate) * (up + 1.0f);
}

template <Activation ACTIVATION, int COUNT>
DEVICE void apply_activation_to_all(float* gate, const float* up) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) gate[i] = apply_activation<ACTIVATION>(gate[i], up[i]);
}

// Overwrites `gate` with the results. A gate of 0 gives 0 with every activation.
template <int COUNT>
DEVICE void apply_activation_in_place(int activation, float* gate, const float* up) {
  if (activation == SILU) apply_activation_to_all<SILU, COUNT>(gate, up);
  else if (activation == GELU) apply_activation_to_all<GELU, COUNT>(gate, up);
  else if (activation == GELU_TANH) apply_activation_to_all<GELU_TANH, COUNT>(gate, up);
  else apply_activation_to_all<SWIGLU_OAI, COUNT>(gate, up);
}

// `amax` is this lane's share of a group that LANES adjacent lanes hold. The scale equals that of quantize.cpp.
template <int LANES>
DEVICE float compute_group_scale(float amax) {
  static_assert(LANES <= WARP_SIZE);
  amax = reduce_max_over_lanes(amax, LANES);
  return Divisor{FP8_LIMIT, 1.0f / FP8_LIMIT}.divide_without_overflow(max_magnitude(1.0f / 512, amax));
}
