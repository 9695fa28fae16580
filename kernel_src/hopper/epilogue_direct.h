// The direct epilogue, for any output layout and type: each thread stores its fragments from registers.
#include "hopper/epilogue.h"
#include "hopper/layout.h"

DEVICE float4 get_fragment(const Accumulators& accumulators, int j) {
  return {accumulators[4 * j], accumulators[4 * j + 1], accumulators[4 * j + 2], accumulators[4 * j + 3]};
}

class DirectEpilogue {
 public:
  DEVICE DirectEpilogue(const Arguments& args, const TileContext& context, int warp) : args(args), context(context) {
    const WorkTile tile = context.tile;
    const Gemm& gemm = args.gemm;
    const int a = 16 * warp + get_lane_index() / 4, b = get_lane_index() % 4 * 2;
    const int element_bytes = gemm.out_type == FLOAT32 ? 4 : 2;
    row = SWAPPED ? b : a, column = SWAPPED ? a : b;
    remaining_rows = tile.row_end - tile.row - row, remaining_columns = tile.column_end - tile.column - column;
    base = static_cast<u8*>(gemm.out) +
           element_bytes * gemm.get_out_offset(tile.group, tile.row + row, tile.column + column);
    a_stride_bytes = 8 * element_bytes * (SWAPPED ? gemm.out_column_stride : gemm.out_row_stride);
    b_stride_bytes = element_bytes * (SWAPPED ? gemm.out_row_stride : gemm.out_column_stride);
  }

  DEVICE bool is_in_bounds(int j) const {
    return remaining_rows > (SWAPPED ? 8 * j : 0) && remaining_columns > (SWAPPED ? 0 : 8 * j);
  }

  // All the arithmetic precedes the first branch, so that the fragments' dependency chains overlap.
  template <int COUNT>
  DEVICE void store_fragments(const float4 (&fragments)[COUNT], int first_j, int j_step) const {
    float values[4 * COUNT];
    u8* addresses[4 * COUNT];
    bool in_bounds[4 * COUNT];
#pragma unroll
    for (int f = 0; f < COUNT; ++f) {
      const u32 j = first_j + f * j_step, b_offset = 8 * min(j, FRAGMENTS - 1);
      const float accumulators[] = {fragments[f].x, fragments[f].y, fragments[f].z, fragments[f].w};
      const u32 fragment_row = row + (SWAPPED ? b_offset : 0), fragment_column = column + (SWAPPED ? 0 : b_offset);
      const float *x_scale = context.x_scale + fragment_row, *w_scale = context.w_scale + fragment_column;
      const int a_limit = SWAPPED ? remaining_columns : remaining_rows;
      const int b_limit = j < FRAGMENTS ? (SWAPPED ? remaining_rows : remaining_columns) - b_offset : 0;
      u8* fragment_base = base + b_offset * b_stride_bytes;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int a = i / 2 * 8, b = i % 2, m = SWAPPED ? b : a, n = SWAPPED ? a : b;
        const float bias = args.gemm.bias ? context.bias[fragment_column + n] : -0.0f;  // -0 changes no value
        float value = accumulators[i];
        if constexpr (!BLOCK_SCALED)
          value = apply_scales_and_bias<APPLY_SCALE>(value, {.scale = x_scale[m] * w_scale[n]});
        values[4 * f + i] = apply_scales_and_bias<ADD_BIAS>(value, {.bias = bias});
        addresses[4 * f + i] = fragment_base + (a ? a_stride_bytes : 0) + (b ? b_stride_bytes : 0);
        in_bounds[4 * f + i] = a < a_limit && b < b_limit;
      }
    }
    const bool is_bfloat16 = args.gemm.out_type == BFLOAT16;
    if (args.gemm.out_type == FLOAT32) {
#pragma unroll
      for (int i = 0; i < 4 * COUNT; ++i) store_if(in_bounds[i], addresses[i], float_as_bits(values[i]));
    } else if (!SWAPPED && args.store_mode != STORE_SCALAR) {
#pragma unroll
      for (int i = 0; i < 4 * COUNT; i += 2)
        store_if(in_bounds[i], addresses[i], pack_pair(values[i], values[i + 1], is_bfloat16));
    } else {
#pragma unroll
      for (int i = 0; i < 4 * COUNT; ++i)
        store_if(in_bounds[i], addresses[i], u16(pack_pair(values[i], 0, is_bfloat16)));
    }
  }

 private:
  const Arguments& args;
  const TileContext& context;
  u32 row, column;                        // of fragment 0, within the tile
  int remaining_rows, remaining_columns;  // from fragment 0 to the end of the matrix or group
  u8* base;                               // output address of fragment 0
  i64 a_stride_bytes, b_stride_bytes;     // between a fragment's values
};

DEVICE void run_direct_epilogue(const DirectEpilogue& epilogue, const Accumulators& accumulators) {
  constexpr int UNROLL = 2;
#pragma unroll 1
  for (int first_j = 0; first_j < FRAGMENTS && epilogue.is_in_bounds(first_j); first_j += UNROLL) {
    float4 selected[UNROLL];  // registers cannot be indexed at run time
#pragma unroll
    for (int j = 0; j < FRAGMENTS; ++j)
      if (j < UNROLL || j / UNROLL * UNROLL == first_j) selected[j % UNROLL] = get_fragment(accumulators, j);
    epilogue.store_fragments(selected, first_j, 1);
  }
}
