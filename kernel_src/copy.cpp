// Copies a batch of byte matrices with any strides to row-major rows, and optionally converts their FP8 values.
// A thread writes 16 bytes in each of four consecutive rows. A column-major source is transposed in registers.
#include "runs.h"

enum CopyOperation { COPY_BYTES, CONVERT_TO_FN, CONVERT_TO_FNUZ, DEQUANTIZE_FN, DEQUANTIZE_FNUZ };

// These structs mirror the named tuples in jitgemm/problem/copies.py. Strides are in bytes, except those of scales.
struct CopyLayout {
  i64 groups, rows, columns;
  i64 stored_columns;  // those past `columns` are 0
  i64 source_row_stride, source_column_stride, source_group_stride, source_extent;
  i64 destination_row_stride, destination_group_stride;
  i64 tiles_m, tiles_k;  // a tile is one workgroup's if `is_column_major`, and otherwise one thread's
  i64 is_column_major;
};

struct ScaleIndexing {
  i64 row_stride, column_stride, group_stride, row_shift, column_shift, type;
};

struct Arguments {
  const u8* sources[2];  // one launch copies both operands of a GEMM
  u8* destinations[2];
  const void* scales;
  float* converted_scales;
  float scale_value, scale_factor;  // the value is read if `scales` is null; the factor applies to converted scales

  CopyLayout layouts[2];
  i64 first_block_count;  // the other workgroups run the second copy
  i64 operation, destination_type;
  ScaleIndexing scale_indexing;
  i64 converted_scale_count, block_count;
};

constexpr int ROWS = 4;
constexpr u32 EACH_BYTE = 0x01010101, SIGNS = 0x80808080, MAGNITUDES = 0x7f7f7f7f;

// The `find_` functions return the sign bit of each byte that matches.
DEVICE u32 find_negative_zeros(u32 bytes) { return bytes & ~((bytes & MAGNITUDES) + MAGNITUDES) & SIGNS; }
DEVICE u32 find_fn_nans(u32 bytes) { return ((bytes & MAGNITUDES) + EACH_BYTE) & SIGNS; }
DEVICE u32 expand_to_byte_masks(u32 signs) { return signs | (signs - (signs >> 7)); }

// The bits stay, so each value is halved. e4m3fnuz has no -0, and uses its encoding for NaN.
DEVICE u32 convert_to_fnuz(u32 bytes) {
  const u32 nans = find_fn_nans(bytes);
  return (bytes & ~find_negative_zeros(bytes) & ~expand_to_byte_masks(nans)) | nans;
}

// The values stay: the exponent decreases by one, and encodings below 16, which are linear, are halved to even.
DEVICE u32 convert_to_fn(u32 bytes) {
  const u32 magnitudes = bytes & MAGNITUDES, nans = find_negative_zeros(bytes);
  const u32 is_large = expand_to_byte_masks((magnitudes + 0x70 * EACH_BYTE) & SIGNS);
  const u32 large = ((magnitudes | SIGNS) - 8 * EACH_BYTE) & MAGNITUDES;
  const u32 small = (magnitudes + (magnitudes >> 1 & EACH_BYTE)) >> 1 & 0x0f * EACH_BYTE;
  return ((bytes & SIGNS) | (large & is_large) | (small & ~is_large)) ^ expand_to_byte_masks(nans);
}

// Decodes both e4m3 formats on every target: the bits below the sign are those of an fp16 that is 2^8 or 2^7 smaller.
DEVICE void decode_fp8(u32 bytes, bool is_fnuz, float* values) {
#pragma unroll
  for (int parity = 0; parity < 2; ++parity) {
    const u32 high_bytes = parity ? bytes : bytes << 8;
    const u32 halves = (high_bytes & 0x80008000) | (high_bytes >> 1 & 0x3f803f80);
    values[parity] = convert_from_float16(halves) * (is_fnuz ? 128.0f : 256.0f);
    values[parity + 2] = convert_from_float16(halves >> 16) * (is_fnuz ? 128.0f : 256.0f);
  }
  // Flipping the magnitude of e4m3fnuz's NaN gives a byte of ones, and so does setting the sign of e4m3fn's.
  const u32 flipped = is_fnuz ? bytes ^ MAGNITUDES : bytes | SIGNS, nans = find_fn_nans(flipped) & flipped;
  if (__builtin_expect(!nans, true)) return;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (nans >> 8 * i & 0x80) values[i] = bits_as_float(0x7fc00000);
}

DEVICE void transpose_bytes(u32 (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const u32 mask = distance == 1 ? 0x00ff00ff : 0x0000ffff;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const u32 first = words[i], second = words[i + distance];
      words[i] = (first & mask) | (second << 8 * distance & ~mask);
      words[i + distance] = (first >> 8 * distance & mask) | (second & ~mask);
    }
  }
}

// One thread's ROWS × COLUMNS source bytes. Each becomes 16 / COLUMNS bytes of the destination.
template <int COLUMNS>
struct Fragment {
  static constexpr int WORDS = COLUMNS / 4, DESTINATION_BYTES = 16 / COLUMNS;
  const CopyLayout& layout;
  u32 group = 0;
  i64 row, column;
  int row_count, column_count;  // in bounds
  Run<WORDS> runs[ROWS];

  DEVICE Fragment(const CopyLayout& layout, u32 block) : layout(layout) {
    const u32 tile = layout.is_column_major ? block : block * THREADS + get_thread_index();
    u32 tile_m = tile / u32(layout.tiles_k);
    column = tile - tile_m * u32(layout.tiles_k);
    if (layout.groups > 1) group = tile_m / u32(layout.tiles_m), tile_m -= group * u32(layout.tiles_m);
    row = tile_m;
    if (layout.is_column_major) {
      const TransposeCoordinate coordinate(get_thread_index(), 3, TILE_ROWS_SHIFT);
      row = (row << TILE_ROWS_SHIFT) + coordinate.row;
      column = column * (THREADS >> TILE_ROWS_SHIFT) + coordinate.column;
    }
    row *= ROWS, column *= COLUMNS;
    column_count = clamp_count(layout.columns - column, COLUMNS);
    row_count = group < layout.groups && column_count ? clamp_count(layout.rows - row, ROWS) : 0;
  }

  DEVICE void load_rows(const u8* source) {
    const i64 row_stride = layout.source_row_stride, column_stride = layout.source_column_stride;
    const u8* first = source + group * layout.source_group_stride + row * row_stride + column * column_stride;
    const u8* end = source + layout.source_extent;
    if (!layout.is_column_major)
      return load_runs<u8, true>({first, source, end, row_stride, column_stride, row_count, column_count}, runs);
    Run<1> columns[COLUMNS];
    load_runs<u8, true>({first, source, end, column_stride, 1, column_count, row_count}, columns);
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      u32 square[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) square[i] = columns[4 * word + i].words[0];
      transpose_bytes(square);
#pragma unroll
      for (int i = 0; i < ROWS; ++i) runs[i].words[word] = square[i];
    }
  }

  // Stores `convert(i)` in row i.
  template <class Converter>
  DEVICE void store_rows(u8* destination, Converter convert) const {
    destination += group * layout.destination_group_stride + row * layout.destination_row_stride;
    const int byte_count = clamp_count(layout.stored_columns - column, COLUMNS) * DESTINATION_BYTES;
    Run<4> results[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) results[i] = convert(i);
#pragma unroll
    for (int i = 0; i < ROWS; ++i, destination += layout.destination_row_stride)
      if (i < row_count) store_run(destination + column * DESTINATION_BYTES, results[i], byte_count);
  }
};

DEVICE void copy_bytes(const CopyLayout& layout, u32 block, const u8* source, u8* destination, int operation) {
  Fragment<16> fragment(layout, block);
  if (!fragment.row_count) return;
  fragment.load_rows(source);
  const auto update_words = [&](auto update) {
#pragma unroll
    for (Run<4>& run : fragment.runs)
#pragma unroll
      for (int word = 0; word < 4; ++word) run.words[word] = update(run.words[word], word);
  };
  if (operation == CONVERT_TO_FN) update_words([](u32 bytes, int) { return convert_to_fn(bytes); });
  if (operation == CONVERT_TO_FNUZ) update_words([](u32 bytes, int) { return convert_to_fnuz(bytes); });
  if (fragment.column_count < 16)
    update_words([&](u32 bytes, int word) {
      return bytes & u32((u64(1) << 8 * clamp_count(fragment.column_count - 4 * word, 4)) - 1);
    });
  fragment.store_rows(destination, [&](int i) { return fragment.runs[i]; });
}

// The scales of a fragment vary either by row or by column.
template <int COLUMNS>
struct FragmentScales {
  const Arguments& args;
  const bool varies_by_column;
  u32 bits[COLUMNS];

  DEVICE FragmentScales(const Arguments& args, const Fragment<COLUMNS>& fragment)
      : args(args), varies_by_column(args.scale_indexing.column_stride && !args.scale_indexing.column_shift) {
    const ScaleIndexing& indexing = args.scale_indexing;
    const i64 first = fragment.group * indexing.group_stride +
                      (fragment.row >> indexing.row_shift) * indexing.row_stride +
                      (fragment.column >> indexing.column_shift) * indexing.column_stride;
    const i64 stride = varies_by_column ? indexing.column_stride : indexing.row_shift ? 0 : indexing.row_stride;
    const int count = varies_by_column ? fragment.column_count : fragment.row_count;
    const auto load_bits = [&](auto* scales) {
#pragma unroll
      for (int i = 0; i < COLUMNS; ++i) bits[i] = i < count ? scales[first + i * stride] : 0;
    };
    if (!args.scales) {
#pragma unroll
      for (u32& value : bits) value = float_as_bits(args.scale_value);
    } else if (indexing.type == FLOAT32) load_bits(static_cast<const u32*>(args.scales));
    else if (indexing.type == FLOAT8_E8M0FNU) load_bits(static_cast<const u8*>(args.scales));
    else load_bits(static_cast<const u16*>(args.scales));
  }

  DEVICE void convert_to_float() {
    if (args.scale_indexing.type == FLOAT32) return;
#pragma unroll
    for (u32& value : bits) value = float_as_bits(convert_narrow_scale(value, args.scale_indexing.type));
  }

  DEVICE float get_scale(int row, int column) const {
    return bits_as_float(varies_by_column ? bits[column] : bits[row]);
  }
};

template <int COLUMNS>
DEVICE void dequantize_fragment(const Arguments& args) {
  Fragment<COLUMNS> fragment(args.layouts[0], get_block_index());
  if (!fragment.row_count) return;
  FragmentScales<COLUMNS> scales(args, fragment);
  fragment.load_rows(args.sources[0]);
  scales.convert_to_float();
  fragment.store_rows(args.destinations[0], [&](int row) {
    float values[COLUMNS];
#pragma unroll
    for (int i = 0; i < COLUMNS; i += 4)
      decode_fp8(fragment.runs[row].words[i / 4], args.operation == DEQUANTIZE_FNUZ, values + i);
#pragma unroll
    for (int i = 0; i < COLUMNS; ++i) values[i] *= scales.get_scale(row, i);
    Run<4> result;
    const auto pack_words = [&](auto convert) {
#pragma unroll
      for (int i = 0; i < 4; ++i) result.words[i] = convert(values + i * COLUMNS / 4);
    };
    if constexpr (COLUMNS == 4) pack_words([](float* value) { return float_as_bits(*value); });
    else if (args.destination_type == BFLOAT16)
      pack_words([](float* pair) { return convert_to_bfloat16(pair[0]) | u32(convert_to_bfloat16(pair[1])) << 16; });
    else pack_words([](float* pair) { return convert_to_float16(pair[0]) | u32(convert_to_float16(pair[1])) << 16; });
    return result;
  });
}

KERNEL(THREADS, 1024 / THREADS)(const Arguments args) {
  launch_dependent_grids();
  wait_for_prior_grid();
  if (args.operation >= DEQUANTIZE_FN)
    return args.destination_type == FLOAT32 ? dequantize_fragment<4>(args) : dequantize_fragment<8>(args);

  const u32 block = get_block_index(), index = block >= args.first_block_count;
  copy_bytes(args.layouts[index], block - index * args.first_block_count, args.sources[index], args.destinations[index],
             args.operation);
#pragma unroll 1
  for (i64 i = block * THREADS + get_thread_index(); i < args.converted_scale_count; i += args.block_count * THREADS) {
    const float scale = args.scales ? load_scale(args.scales, i, args.scale_indexing.type) : args.scale_value;
    args.converted_scales[i] = scale * args.scale_factor;
  }
}
