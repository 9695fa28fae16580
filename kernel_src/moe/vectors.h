// Loads, stores and group quantization of the vectors that a thread of a MoE kernel holds.
#include "moe/activation.h"
#include "moe/arguments.h"

constexpr int LANES_PER_GROUP = GROUP_SIZE / VECTOR_SIZE;

struct alignas(16) FloatVector {
  float values[VECTOR_SIZE];
};

// bf16 or fp16 values.
struct alignas(16) HalfVector {
  u32 words[VECTOR_SIZE / 2];

  template <FloatType TYPE>
  DEVICE FloatVector convert_to_float() const {
    FloatVector result;
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE; ++i) {
      const u16 bits = words[i / 2] >> (i % 2 * 16);
      result.values[i] = TYPE == BFLOAT16 ? convert_from_bfloat16(bits) : convert_from_float16(bits);
    }
    return result;
  }

  DEVICE FloatVector convert_to_float(int type) const {
    return type == BFLOAT16 ? convert_to_float<BFLOAT16>() : convert_to_float<FLOAT16>();
  }
};

DEVICE void accumulate_vector(FloatVector& sum, const FloatVector& vector) {
#pragma unroll
  for (int i = 0; i < VECTOR_SIZE; ++i) sum.values[i] += vector.values[i];
}

// Loads the first `count` values and zero-fills the others.
DEVICE FloatVector load_unaligned_vector(const void* values, i64 index, int type, int count) {
  FloatVector vector;
#pragma unroll
  for (int i = 0; i < VECTOR_SIZE; ++i) vector.values[i] = i < count ? load_float(values, index + i, type) : 0.0f;
  return vector;
}

// Moves the even-indexed values of the concatenation to `first`, and the odd-indexed ones to `second`.
DEVICE void deinterleave_vectors(FloatVector& first, FloatVector& second) {
  const FloatVector sources[] = {first, second};
#pragma unroll
  for (int i = 0; i < 2 * VECTOR_SIZE; ++i)
    (i % 2 ? second : first).values[i / 2] = sources[i / VECTOR_SIZE].values[i % VECTOR_SIZE];
}

// Sums the partials of gate and up in K order and applies the activation. Columns past `inner_size` are 0.
DEVICE FloatVector load_activated_vector(const MoeOperands& operands, const Partials& partials, int activation,
                                         int inner_size, u32 row, u32 vector_index, bool is_valid) {
  const void* values = operands.get_buffer<u8>(partials.offset);
  // With interleaved columns, `gate` and `up` first receive two adjacent vectors of alternating values.
  const bool is_interleaved = activation == SWIGLU_OAI_INTERLEAVED;
  const int up_offset = is_interleaved ? VECTOR_SIZE : inner_size;
  i64 index = row * partials.row_stride + (vector_index * VECTOR_SIZE << is_interleaved);
  const int column_count = inner_size - int(vector_index * VECTOR_SIZE);
  const int split_count = is_valid && column_count > 0 ? partials.split_count : 0;
  FloatVector gate = {}, up = {};
  if (inner_size % VECTOR_SIZE) {
#pragma unroll 1
    for (int split = 0; split < split_count; ++split, index += partials.split_stride) {
      const int gate_count = column_count << is_interleaved, up_count = gate_count - is_interleaved * VECTOR_SIZE;
      accumulate_vector(gate, load_unaligned_vector(values, index, partials.type, gate_count));
      accumulate_vector(up, load_unaligned_vector(values, index + up_offset, partials.type, up_count));
    }
  } else if (partials.type == FLOAT32) {
    constexpr int BATCH = 4;
    const float* source = static_cast<const float*>(values) + index;
#pragma unroll 1
    for (int first_split = 0; first_split < split_count; first_split += BATCH) {
      FloatVector gates[BATCH] = {}, ups[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i, source += partials.split_stride) {
        if (first_split + i >= split_count) continue;
        gates[i] = *reinterpret_cast<const FloatVector*>(source);
        ups[i] = *reinterpret_cast<const FloatVector*>(source + up_offset);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) accumulate_vector(gate, gates[i]), accumulate_vector(up, ups[i]);
    }
  } else if (split_count) {
    const u16* source = static_cast<const u16*>(values) + index;
    gate = HalfVector(*reinterpret_cast<const HalfVector*>(source)).convert_to_float<BFLOAT16>();
    up = HalfVector(*reinterpret_cast<const HalfVector*>(source + up_offset)).convert_to_float<BFLOAT16>();
  }
  if (is_interleaved) deinterleave_vectors(gate, up);
  apply_activation_in_place<VECTOR_SIZE>(activation, gate.values, up.values);
  return gate;
}

struct QuantizedVector {
  u64 bytes;
  float scale;  // of its group
};

// All lanes of a warp call this together.
DEVICE QuantizedVector quantize_vector(const FloatVector& vector) {
  float amax = 0.0f;
#pragma unroll
  for (const float value : vector.values) amax = max_ignoring_nan(amax, absolute_value(value));
  const float scale = compute_group_scale<LANES_PER_GROUP>(amax);
  const float estimate = approximate_reciprocal(scale);  // one Newton step refines it
  const Divisor divisor{scale, fused_multiply_add(fused_multiply_add(-scale, estimate, 1.0f), estimate, estimate)};
  float quotients[VECTOR_SIZE];
#pragma unroll
  for (int i = 0; i < VECTOR_SIZE; ++i) quotients[i] = divisor.divide_without_overflow(vector.values[i]);
  const Fp8Vector bytes = convert_vector_to_native_fp8(quotients, FP8_LIMIT, contains_nan(quotients));
  return {bytes.words[0] | u64(bytes.words[1]) << 32, scale};
}

// All lanes of a warp call this together, and those of a group agree on `is_valid`.
DEVICE void quantize_and_store(const MoeOperands& operands, const QuantizedRows& rows, u32 row, u32 vector_index,
                               const FloatVector& vector, bool is_valid) {
  const auto [bytes, scale] = quantize_vector(vector);
  if (!is_valid) return;
  operands.get_buffer<u64>(rows.values_offset)[u64(row) * (rows.get_row_stride() / VECTOR_SIZE) + vector_index] = bytes;
  if (vector_index % LANES_PER_GROUP == 0)
    operands.get_buffer<float>(rows.scales_offset)[row * rows.scale_row_stride + vector_index / LANES_PER_GROUP] =
        scale;
}
