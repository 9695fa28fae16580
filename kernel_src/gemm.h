// The common prefix of every GEMM kernel's arguments. Mirrors GemmOperands and GemmIntegers in
// jitgemm/problem/arguments.py.
// Scale types and strides, bias and output type are run-time values, so they need no separate binaries.
#include "portable.h"

enum Mode { DENSE, BATCHED, GROUPED, MASKED };  // MASKED is BATCHED with group_sizes[g] rows in matrix g

struct ScaleLayout {
  i64 row_stride, column_stride, group_stride;
  i64 row_shift;  // log2 of the rows that share a scale
  i64 type;       // a FloatType

  DEVICE i64 get_offset(i64 group, i64 row, i64 k_block) const {
    return group * group_stride + (row >> row_shift) * row_stride + k_block * column_stride;
  }

  DEVICE const void* get_address(const void* scales, i64 group, i64 row, i64 k_block) const {
    return static_cast<const u8*>(scales) + (get_offset(group, row, k_block) << get_size_shift(type));
  }

  DEVICE float load(const void* scales, i64 group, i64 row, i64 k_block) const {
    return load_scale(scales, get_offset(group, row, k_block), type);
  }
};

// Strides are in elements. The group strides of x, x_scale and out are nonzero only for a batched GEMM.
struct Gemm {
  const u8 *x, *w;
  const void *x_scale, *w_scale;  // null for a scale passed by value
  const void* bias;               // may be null
  void* out;
  const void* group_sizes;
  float* workspace;
  float x_scale_value, w_scale_value;

  i64 m, n, k, mode, groups, group_sizes_bytes;
  i64 x_row_stride, x_group_stride, w_row_stride, w_group_stride;
  i64 out_row_stride, out_column_stride, out_group_stride, out_type;
  i64 bias_stride, bias_group_stride, bias_type;
  ScaleLayout x_scales, w_scales;

  DEVICE float load_x_scale(i64 group, i64 row, i64 k_block = 0) const {
    return x_scale ? x_scales.load(x_scale, group, row, k_block) : x_scale_value;
  }

  DEVICE float load_w_scale(i64 group, i64 column, i64 k_block = 0) const {
    return w_scale ? w_scales.load(w_scale, group, column, k_block) : w_scale_value;
  }

  DEVICE float load_bias(i64 group, i64 column) const {
    return bias ? load_float(bias, group * bias_group_stride + column * bias_stride, bias_type) : 0.0f;
  }

  DEVICE i64 get_out_offset(i64 group, i64 row, i64 column) const {
    return group * out_group_stride + row * out_row_stride + column * out_column_stride;
  }

  // group_sizes[group], clamped to [0, m]. Callers must also clamp the prefix sum to m.
  DEVICE int load_group_size(int group) const {
    const i64 size = group_sizes_bytes == 8 ? static_cast<const i64*>(group_sizes)[group]
                                            : static_cast<const int*>(group_sizes)[group];
    return size < 0 ? 0 : size > m ? m : size;
  }
};
