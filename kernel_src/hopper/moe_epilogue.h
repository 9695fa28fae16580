// The epilogue of the MoE GEMM. It writes to the workspace, whose rows are aligned and padded to 8 columns.
#include "hopper/epilogue.h"
#include "hopper/moe_layout.h"
#include "moe/activation.h"

// The row and column, within the tile, of this thread's accumulator `index`.
DEVICE int2 get_accumulator_coord(int warp, int index) {
  const int a = 16 * warp + get_lane_index() / 4 + index % 4 / 2 * 8,
            b = get_lane_index() % 4 * 2 + index / 4 * 8 + index % 2;
  return SWAPPED ? int2{b, a} : int2{a, b};
}

DEVICE void apply_column_terms(const TileContext& context, int warp, Accumulators& accumulators) {
#pragma unroll
  for (int i = 0; i < 4 * FRAGMENTS; ++i) {
    const int column = get_accumulator_coord(warp, i).y;
    accumulators[i] =
        apply_scales_and_bias<APPLY_SCALE_AND_BIAS>(accumulators[i], {context.w_scale[column], context.bias[column]});
  }
}

template <class T>
DEVICE T* get_output_address(const Arguments& args, const WorkTile& tile, int row, int column) {
  return args.get_buffer<T>(args.output.offset) + tile.split * args.output.split_stride +
         (tile.row + row) * args.output.row_stride + tile.column + column;
}

// Stores from registers. T is u32 for fp32 output and u16 for bf16.
template <class T>
DEVICE void store_accumulators(const Arguments& args, const WorkTile& tile, int warp,
                               const Accumulators& accumulators) {
  const int2 first = get_accumulator_coord(warp, 0);
  const int remaining_rows = tile.row_count - first.x, remaining_columns = int(args.n) - tile.column - first.y;
  T* const base = get_output_address<T>(args, tile, first.x, first.y);
#pragma unroll
  for (int i = 0; i < 4 * FRAGMENTS; ++i) {
    const int a = i % 4 / 2 * 8, b = i / 4 * 8 + i % 2, row = SWAPPED ? b : a, column = SWAPPED ? a : b;
    if (SWAPPED && i % 4 == 0 && b >= tile.row_count) break;
    const T bits = sizeof(T) == 4 ? float_as_bits(accumulators[i]) : pack_pair(accumulators[i], 0, true);
    store_if(row < remaining_rows && column < remaining_columns, base + row * u32(args.output.row_stride) + column,
             bits);
  }
}

// A warp's 16 rows pass through shared memory, and lane i stores row i by TMA. So the stores overlap the next tile's
// mainloop, and end exactly at the expert's last row.
template <class Writer>
DEVICE void store_through_staging(SharedStorage& shared, const WorkTile& tile, int warp, void* row_destination,
                                  int row_bytes, Writer write_to_staging) {
  const int row = 16 * warp + get_lane_index();
  tma_store_wait();
  __syncwarp();
  write_to_staging();
  fence_async_proxy();
  __syncwarp();
  if (get_lane_index() < 16 && row < tile.row_count)
    tma_store_bytes(row_destination, get_shared_address(shared.staging[row]), row_bytes);
}

DEVICE void store_as_bfloat16(const Arguments& args, SharedStorage& shared, const WorkTile& tile, int warp,
                              const Accumulators& accumulators) {
  const int lane = get_lane_index(), row_bytes = 2 * min(TILE_N, int(args.output.row_stride) - tile.column);
  store_through_staging(shared, tile, warp, get_output_address<u16>(args, tile, 16 * warp + lane, 0), row_bytes, [&] {
    const u32 address = get_shared_address(shared.staging[16 * warp + lane % 16]) + lane / 16 * 16;
#pragma unroll
    for (int j = 0; j < FRAGMENTS; j += 2) {
      u32 packed[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        packed[i] = pack_pair(accumulators[4 * j + 2 * i], accumulators[4 * j + 2 * i + 1], true);
      store_matrices<false>(address + 16 * j, packed);
    }
  });
}

// A thread holds the gate and up values of the same two rows and columns, and four lanes hold a row's group.
DEVICE void activate_and_quantize(const Arguments& args, SharedStorage& shared, const WorkTile& tile, int warp,
                                  Accumulators& accumulators) {
  constexpr int COUNT = 2 * FRAGMENTS;
  apply_activation_in_place<COUNT>(args.activation, accumulators, accumulators + COUNT);
  const QuantizedRows& activated = args.activated;
  float reciprocals[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float amax = 0.0f;
#pragma unroll
    for (int i = 0; i < COUNT / 2; ++i)
      amax = max_ignoring_nan(amax, absolute_value(accumulators[i / 2 * 4 + 2 * half + i % 2]));
    const float scale = compute_group_scale<4>(amax);
    const int row = get_accumulator_coord(warp, 2 * half).x;
    float* destination =
        args.get_buffer<float>(activated.scales_offset) + (tile.row + row) * activated.scale_row_stride;
    store_if(row < tile.row_count && get_lane_index() % 4 == 0, destination + tile.column / GROUP_SIZE,
             float_as_bits(scale));
    reciprocals[half] = approximate_reciprocal(scale);
  }
  u8* destination = args.get_buffer<u8>(activated.values_offset) + tile.column +
                    u64(tile.row + 16 * warp + get_lane_index()) * activated.get_row_stride();
  store_through_staging(shared, tile, warp, destination, GROUP_SIZE, [&] {
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      const int2 coord = get_accumulator_coord(warp, i);
      const float reciprocal = reciprocals[i % 4 / 2];
      *reinterpret_cast<u16*>(&shared.staging[coord.x][coord.y]) =
          convert_to_native_fp8(accumulators[i] * reciprocal, accumulators[i + 1] * reciprocal, FP8_LIMIT);
    }
  });
}

DEVICE void run_epilogue(const Arguments& args, SharedStorage& shared, const TileContext& context, int warp,
                         Accumulators& accumulators) {
  const WorkTile tile = context.tile;
  if (!SWAPPED && 16 * warp >= tile.row_count) return;
  if (args.has_column_terms()) apply_column_terms(context, warp, accumulators);
  if constexpr (FUSES_ACTIVATION) activate_and_quantize(args, shared, tile, warp, accumulators);
  else if (args.output.type == FLOAT32) store_accumulators<u32>(args, tile, warp, accumulators);
  else if constexpr (SWAPPED) store_accumulators<u16>(args, tile, warp, accumulators);
  else store_as_bfloat16(args, shared, tile, warp, accumulators);
}
