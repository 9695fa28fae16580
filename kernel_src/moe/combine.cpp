// The last kernel of a MoE layer: each token's weighted sum of its experts' outputs, in fp32 and in a fixed order.
#include "moe/routing.h"
#include "moe/vectors.h"

// A warp sums `vectors_per_warp` vectors of one token: 1, 2 or 4 per lane. out's rows are 16-byte aligned and padded to
// VECTOR_SIZE.
struct Arguments : MoeOperands {
  Routing routing;
  i64 token_count, vectors_per_row, vectors_per_warp, warps_per_token, topk_weights_type, out_row_stride, out_type;
  i64 pair_rows_offset;  // 0 if the pairs are not sorted, in which case a pair's row is its index
  Partials partials;
};

// One K split of one slot.
struct Term {
  u32 first_vector;  // in the partials, or SKIPPED
  float weight;
};

constexpr u32 SKIPPED = ~0u;

// The first GEMM has waited for every earlier kernel, so these loads need not wait for the second.
DEVICE Term load_term(const Arguments& args, u32 token, u32 index) {
  const u32 split_count = args.partials.split_count, slot = split_count > 1 ? index / split_count : index;
  if (slot >= args.routing.top_k) return {SKIPPED, 0.0f};
  const u32 pair = token * u32(args.routing.top_k) + slot, split = index - slot * split_count;
  int row = args.pair_rows_offset ? load_from_l2(args.get_buffer<int>(args.pair_rows_offset) + pair) : pair;
  float weight;
  if (args.topk_weights_type == FLOAT32) {
    weight = load_from_l2(static_cast<const float*>(args.topk_weights) + pair);
  } else {
    const u16 bits = load_from_l2(static_cast<const u16*>(args.topk_weights) + pair);
    weight = args.topk_weights_type == BFLOAT16 ? convert_from_bfloat16(bits) : convert_from_float16(bits);
  }
  if (!args.pair_rows_offset && args.routing.load_expert(args, pair) < 0) row = -1;
  if (row < 0) return {SKIPPED, 0.0f};  // its weight may be NaN
  return {u32(row * (args.partials.row_stride / VECTOR_SIZE) + split * (args.partials.split_stride / VECTOR_SIZE)),
          weight};
}

DEVICE FloatVector convert_partial(const HalfVector& vector) { return vector.convert_to_float<BFLOAT16>(); }
DEVICE FloatVector convert_partial(const FloatVector& vector) { return vector; }

template <FloatType TYPE>
DEVICE HalfVector round_vector(const FloatVector& vector) {
  HalfVector result = {};
#pragma unroll
  for (int i = 0; i < VECTOR_SIZE; ++i)
    result.words[i / 2] |=
        u32(TYPE == BFLOAT16 ? convert_to_bfloat16(vector.values[i]) : convert_to_float16(vector.values[i]))
        << (i % 2 * 16);
  return result;
}

// Each lane sums VECTORS vectors, and loads TERMS terms of each before it uses the first.
template <class Partial, int TERMS, int VECTORS>
DEVICE void combine_vectors(const Arguments& args, u32 token, u32 first_vector) {
  const u32 lane = get_thread_index() % WARP_SIZE, vectors_per_row = args.vectors_per_row;
  const int term_count = args.routing.top_k * args.partials.split_count;
  const Partial* partials = args.get_buffer<Partial>(args.partials.offset) + first_vector + lane;
  FloatVector sums[VECTORS] = {};
#pragma unroll 1
  for (int first_term = 0; first_term < term_count; first_term += TERMS) {
    const Term own_term = load_term(args, token, first_term + lane % TERMS);
    Term terms[TERMS];
#pragma unroll
    for (int i = 0; i < TERMS; ++i)
      terms[i] = {shuffle_from_lane(own_term.first_vector, i),
                  bits_as_float(shuffle_from_lane(float_as_bits(own_term.weight), i))};
    wait_for_prior_grid();
    Partial vectors[TERMS * VECTORS] = {};
#pragma unroll
    for (int i = 0; i < TERMS * VECTORS; ++i)
      if (const u32 offset = i % VECTORS * WARP_SIZE;
          terms[i / VECTORS].first_vector != SKIPPED && first_vector + lane + offset < vectors_per_row)
        vectors[i] = partials[u64(terms[i / VECTORS].first_vector) + offset];
#pragma unroll
    for (int i = 0; i < TERMS * VECTORS; ++i) {
      const FloatVector vector = convert_partial(vectors[i]);
      float* sum = sums[i % VECTORS].values;
#pragma unroll
      for (int j = 0; j < VECTOR_SIZE; ++j)
        sum[j] = fused_multiply_add(terms[i / VECTORS].weight, vector.values[j], sum[j]);
    }
  }
  HalfVector* out = static_cast<HalfVector*>(args.out) + token * (args.out_row_stride / VECTOR_SIZE);
#pragma unroll
  for (int i = 0; i < VECTORS; ++i)
    if (const u32 index = first_vector + lane + i * WARP_SIZE; index < vectors_per_row)
      out[index] = args.out_type == BFLOAT16 ? round_vector<BFLOAT16>(sums[i]) : round_vector<FLOAT16>(sums[i]);
}

KERNEL(THREADS, 5)(const Arguments args) {
  launch_dependent_grids();
  const u32 warp = u32(get_block_index()) * (THREADS / WARP_SIZE) + get_thread_index() / WARP_SIZE;
  const u32 token = warp / u32(args.warps_per_token), vectors_per_warp = args.vectors_per_warp;
  if (token >= args.token_count) return;
  const u32 first_vector = (warp - token * u32(args.warps_per_token)) * vectors_per_warp;
  if (args.partials.type == FLOAT32) combine_vectors<FloatVector, 8, 1>(args, token, first_vector);
  else if (vectors_per_warp == WARP_SIZE) combine_vectors<HalfVector, 10, 1>(args, token, first_vector);
  else if (vectors_per_warp == 2 * WARP_SIZE) combine_vectors<HalfVector, 5, 2>(args, token, first_vector);
  else combine_vectors<HalfVector, 2, 4>(args, token, first_vector);
}
