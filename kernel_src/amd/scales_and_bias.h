// Loads the scales and bias that the epilogue applies. Kernels call this before the mainloop, which hides the latency.
#include "amd/wave_layout.h"

// A value of any FloatType. Loading and converting are separate, so that several loads can be in flight.
struct RawFloat {
  u32 bits;
  int type = FLOAT32;

  DEVICE float convert() const { return type == FLOAT32 ? bits_as_float(bits) : convert_narrow_scale(bits, type); }
};

// Returns lane LANE's value, in each row of 16 lanes.
template <int LANE>
DEVICE float broadcast_in_row(float value) {
  constexpr int ROW_NEW_BROADCAST = 0x150;  // a DPP control code
  return bits_as_float(__builtin_amdgcn_mov_dpp(float_as_bits(value), ROW_NEW_BROADCAST + LANE, 0xf, 0xf, true));
}

// The terms at `get_term_row` and `get_term_column`. Block scales vary along K, so the mainloop applies them.
struct EpilogueTerms {
  bool is_present;  // if false, the accumulators are already the result
  float x_scale = 1.0f, w_scale = 1.0f;
  RawFloat bias = {0};

  // For a direct store: the terms of this lane's accumulators.
  static constexpr int DIRECT_QUADS = IS_DIRECT_STORE ? QUADS : 1;
  bool is_gathered = false;
  Quad w_scale_quads[DIRECT_QUADS], bias_quads[DIRECT_QUADS];

  // It waits for the loads. The epilogue calls it, unless the kernel has.
  DEVICE void gather_quads() { gather_from<0>(bias.convert()), is_gathered = true; }

  template <int INDEX>
  DEVICE void gather_from(float bias_value) {
    w_scale_quads[INDEX / 4][INDEX % 4] = broadcast_in_row<INDEX>(w_scale);
    bias_quads[INDEX / 4][INDEX % 4] = broadcast_in_row<INDEX>(bias_value);
    if constexpr (INDEX + 1 < 4 * DIRECT_QUADS) gather_from<INDEX + 1>(bias_value);
  }
};

// For a direct store, a lane loads its own row's term, and lane i of each 16 that of its ith accumulator's column.
// Otherwise thread i loads the terms of row i and column i.
DEVICE u32 get_term_row(const WorkTile& tile) {
  const int row = IS_DIRECT_STORE ? get_lane_row() : get_thread_index();
  return tile.row + min_of(row, tile.row_count - 1);
}

DEVICE u32 get_term_column(const WorkTile& tile) {
  const u32 index = get_lane_index() % (4 * QUADS);
  const int column = IS_DIRECT_STORE ? get_quad_column(index / 4) + index % 4 : get_thread_index();
  return tile.column + min_of(column, tile.column_count - 1);
}

DEVICE RawFloat load_raw_bias(const void* bias, i64 index, int type) {
  return {type == FLOAT32 ? static_cast<const u32*>(bias)[index] : static_cast<const u16*>(bias)[index], type};
}

DEVICE RawFloat load_raw_scale(const void* scales, float value, const ScaleLayout& layout, int group, int row) {
  if (!scales) return {float_as_bits(value)};
  const i64 index = layout.get_offset(group, row, 0);
  if (layout.type == FLOAT32) return {static_cast<const u32*>(scales)[index]};
  return {load_narrow_scale(scales, index, layout.type), int(layout.type)};
}

DEVICE EpilogueTerms load_epilogue_terms(const Launch& launch, const WorkTile& tile, int scale_format) {
  const Gemm& gemm = get_arguments();
  const u32 row = get_term_row(tile), column = get_term_column(tile);
  EpilogueTerms terms{scale_format == SCALE_FORMAT_ROW || launch.adds_bias};
  if (scale_format == SCALE_FORMAT_ROW) {
    if (launch.scale_access != ANY_LAYOUT) {
      terms.x_scale = launch.x_scale_value, terms.w_scale = launch.w_scale_value;
      const u32 x_offset = row * launch.x_scale_row_bytes, w_offset = column * launch.w_scale_row_bytes;
      if (launch.x_scale.address) terms.x_scale = read_memory<float>(launch.x_scale + x_offset);
      if (launch.w_scale.address) terms.w_scale = read_memory<float>(launch.w_scale + w_offset);
    } else {
      const RawFloat x_scale = load_raw_scale(launch.x_scale, launch.x_scale_value, gemm.x_scales, tile.group, row);
      const RawFloat w_scale = load_raw_scale(launch.w_scale, launch.w_scale_value, gemm.w_scales, tile.group, column);
      terms.x_scale = x_scale.convert(), terms.w_scale = w_scale.convert();
    }
  }
  if (launch.adds_bias) {
    const i64 index = tile.group * gemm.bias_group_stride + column * gemm.bias_stride;
    // Converting waits for the load. A block-scale kernel defers that, because it has yet to load its first scales.
    if (scale_format == SCALE_FORMAT_BLOCK) terms.bias = load_raw_bias(launch.bias, index, gemm.bias_type);
    else terms.bias = {float_as_bits(load_float(launch.bias, index, gemm.bias_type))};
  }
  return terms;
}

// The only code that applies per-tensor scales, per-row scales and bias to accumulators.
DEVICE Quad apply_scales_and_bias(Quad accumulators, float x_scale, Quad w_scale, Quad bias) {
  return accumulators * x_scale * w_scale + bias;
}
