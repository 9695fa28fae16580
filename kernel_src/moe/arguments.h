// The arguments of the MoE kernels. Mirrors jitgemm/problem/moe_launches.py.
//
// A pair is one (token, slot) entry of topk_ids. Routing sorts the pairs by expert, and gives each one a row of the
// intermediate matrices. A field named *_offset is the byte offset of a buffer in the workspace.
#include "gemm.h"

enum Projection { GATE_UP, DOWN };

constexpr int GROUP_SIZE = 128;  // activations are quantized per 1×128 group, and their rows are zero-padded to it

// The prefix of every MoE kernel's arguments. Arrays are indexed by Projection.
struct MoeOperands {
  const void* x;
  const u8* w[2];
  const void* w_scale[2];   // null for a scale passed by value
  const void *topk_weights, *topk_ids;
  const void* bias[2];      // may be null
  const void* expert_map;   // may be null
  void* out;
  u8* workspace;
  float w_scale_value[2];

  template <class T>
  DEVICE T* get_buffer(i64 offset) const {
    return reinterpret_cast<T*>(workspace + offset);
  }
};

// At offset 0 of the workspace.
struct RoutingSummary {
  int row_count;
  int row_tile_count[2];
  u32 claimed_tile_count[2];  // the counter of Hopper's dynamic tile scheduler
  float unit_scale;           // 1: what AMD's mainloop loads as the block scale of a weight that has none
};

// One entry per row tile of a projection. It describes the tile's expert, so it is the same for all of its row tiles.
struct alignas(16) RowTile {
  int expert, row_begin, row_end, first_row_tile;
};

// FP8 rows with their group scales.
struct QuantizedRows {
  i64 values_offset, scales_offset;
  i64 group_count, scale_row_stride;  // per row

  DEVICE u32 get_row_stride() const { return u32(group_count) * GROUP_SIZE; }
};

// A GEMM's output in the workspace, as one matrix per K split. Strides are in elements, and multiples of 8.
struct Partials {
  i64 offset, row_stride, split_stride, split_count;
  i64 type;  // FLOAT32, or BFLOAT16 if split_count is 1
};

struct MoeGemm : MoeOperands {
  i64 projection, n, k;
  QuantizedRows input;
  i64 row_tokens_offset;  // the input row of each row, for GATE_UP
  i64 row_tiles_offset, row_tile_capacity;
  i64 column_tile_count, k_per_split;
  i64 w_row_stride, w_group_stride, has_block_scales;
  ScaleLayout w_scales;
  i64 bias_stride, bias_group_stride, bias_type;
  Partials output;  // not written if the epilogue applies the activation and writes `activated`
  i64 activation;
  QuantizedRows activated;

  // Selects, because a run-time index would move an AMD kernel's arguments to scratch memory.
  DEVICE const u8* get_w() const { return projection == DOWN ? w[DOWN] : w[GATE_UP]; }
  DEVICE const void* get_w_scale() const { return projection == DOWN ? w_scale[DOWN] : w_scale[GATE_UP]; }
  DEVICE const void* get_bias() const { return projection == DOWN ? bias[DOWN] : bias[GATE_UP]; }

  DEVICE bool has_column_terms() const { return !has_block_scales || get_bias(); }

  // The input row that a tile's row offsets count from, so that they fit in 31 bits.
  DEVICE u64 get_base_row(int tile_row) const { return projection == GATE_UP ? 0 : tile_row; }

  // The scale that the epilogue applies. The mainloop applies block scales.
  DEVICE float load_column_scale(int expert, int column) const {
    if (has_block_scales) return 1.0f;
    if (get_w_scale()) return w_scales.load(get_w_scale(), expert, column, 0);
    return projection == DOWN ? w_scale_value[DOWN] : w_scale_value[GATE_UP];
  }

  DEVICE float load_column_bias(int expert, int column, int split) const {
    if (!get_bias() || split) return 0.0f;
    return load_float(get_bias(), expert * bias_group_stride + column * bias_stride, bias_type);
  }
};
