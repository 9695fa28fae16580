// The first kernel of a MoE layer. Its workgroups have three independent jobs: sort the pairs by expert, prefetch
// weights into L2, and quantize x.
#include "moe/routing.h"
#include "moe/vectors.h"

constexpr int MAX_EXPERTS = 1024, EXPERTS_PER_THREAD = MAX_EXPERTS / THREADS, WARPS = THREADS / WARP_SIZE;

struct Arguments : MoeOperands {
  i64 token_count, hidden_size, x_row_stride, x_type;
  QuantizedRows quantized;
  Routing routing;
  i64 pair_rows_offset, row_tokens_offset, row_tiles_offset[2], tile_height_shift[2];
  i64 sort_block_count, pairs_per_block;
  // The prefetch covers the start of each K split of each row of w_gate_up, for the experts of the first pairs.
  i64 prefetch_block_count, prefetch_pair_count, prefetch_bytes, split_count, k_per_split;
  i64 w_row_count, w_row_stride, w_group_stride;
};

// Calls `visit(pair, expert)` for this thread's pairs of the range.
template <int UNROLL, class Visitor>
DEVICE void for_each_pair(const Arguments& args, int begin, int end, Visitor visit) {
#pragma unroll 1
  for (int first_pair = begin + get_thread_index(); first_pair < end; first_pair += UNROLL * THREADS) {
    int experts[UNROLL];
    args.routing.load_experts(args, first_pair, THREADS, experts);
#pragma unroll
    for (int i = 0; i < UNROLL; ++i)
      if (first_pair + i * THREADS < end) visit(first_pair + i * THREADS, experts[i]);
  }
}

// A count of rows, and of each projection's row tiles.
struct Counts {
  u32 rows, row_tiles[2];

  DEVICE Counts operator+(Counts other) const {
    return {rows + other.rows, {row_tiles[0] + other.row_tiles[0], row_tiles[1] + other.row_tiles[1]}};
  }

  DEVICE Counts read_lane(int lane) const {
    return {shuffle_from_lane(rows, lane),
            {shuffle_from_lane(row_tiles[0], lane), shuffle_from_lane(row_tiles[1], lane)}};
  }
};

DEVICE Counts count_row_tiles(const Arguments& args, u32 row_count) {
  const auto count_tiles = [&](int shift) { return (row_count + (1 << shift) - 1) >> shift; };
  return {row_count, {count_tiles(args.tile_height_shift[GATE_UP]), count_tiles(args.tile_height_shift[DOWN])}};
}

// The sum over the workgroup's lower threads.
DEVICE Counts compute_exclusive_prefix_sum(Counts counts) {
  SHARED Counts warp_totals[WARPS];
  const int lane = get_thread_index() % WARP_SIZE, warp = get_thread_index() / WARP_SIZE;
#pragma unroll
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    const Counts lower = counts.read_lane((lane - distance) & (WARP_SIZE - 1));
    if (lane >= distance) counts = counts + lower;
  }
  if (lane == WARP_SIZE - 1) warp_totals[warp] = counts;
  counts = counts.read_lane((lane - 1) & (WARP_SIZE - 1));
  if (lane == 0) counts = {};
  sync_block();
#pragma unroll
  for (int i = 0; i < WARPS - 1; ++i)
    if (i < warp) counts = counts + warp_totals[i];
  return counts;
}

DEVICE void store_row_tiles(const Arguments& args, int expert, Counts begin, Counts end) {
#pragma unroll
  for (int projection = 0; projection < 2; ++projection) {
    const RowTile entry{expert, int(begin.rows), int(end.rows), int(begin.row_tiles[projection])};
#pragma unroll 1
    for (u32 i = begin.row_tiles[projection]; i < end.row_tiles[projection]; ++i)
      args.get_buffer<RowTile>(args.row_tiles_offset[projection])[i] = entry;
  }
}

DEVICE void store_summary(const Arguments& args, Counts total) {
  *args.get_buffer<RoutingSummary>(0) = {
      int(total.rows), {int(total.row_tiles[0]), int(total.row_tiles[1])}, {0, 0}, 1.0f};
}

// `row` is -1 for a pair without a local expert.
DEVICE void store_pair_row(const Arguments& args, u32 pair, int row) {
  args.get_buffer<int>(args.pair_rows_offset)[pair] = row;
  if (row >= 0) args.get_buffer<u32>(args.row_tokens_offset)[row] = pair / u32(args.routing.top_k);
}

// A counting sort. Each workgroup counts all pairs and assigns the rows of its own, so workgroups do not communicate.
// The order of an expert's rows varies between runs, but no result depends on the index of its row.
DEVICE void sort_pairs(const Arguments& args) {
  SHARED u32 counters[2][MAX_EXPERTS];  // of the pairs before `begin`, and of the others
  const int first_expert = get_thread_index() * EXPERTS_PER_THREAD, pair_count = args.routing.pair_count;
  const int begin = get_block_index() * args.pairs_per_block;
  const int end = begin + args.pairs_per_block < pair_count ? begin + args.pairs_per_block : pair_count;
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_THREAD; ++i) counters[0][first_expert + i] = counters[1][first_expert + i] = 0;
  sync_block();
  wait_for_prior_grid();
  for_each_pair<8>(args, 0, pair_count, [&](int pair, int expert) {
    if (expert >= 0) add_to_shared_counter(&counters[pair >= begin][expert]);
  });
  sync_block();

  Counts expert_counts[EXPERTS_PER_THREAD], thread_total = {};
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_THREAD; ++i) {
    expert_counts[i] = count_row_tiles(args, counters[0][first_expert + i] + counters[1][first_expert + i]);
    thread_total = thread_total + expert_counts[i];
  }
  Counts prefix = compute_exclusive_prefix_sum(thread_total);
#pragma unroll
  for (int i = 0; i < EXPERTS_PER_THREAD; ++i) {
    counters[0][first_expert + i] += prefix.rows;  // from here on, the next row of this workgroup
    if (get_block_index() == 0) store_row_tiles(args, first_expert + i, prefix, prefix + expert_counts[i]);
    prefix = prefix + expert_counts[i];
  }
  if (get_block_index() == 0 && get_thread_index() == THREADS - 1) store_summary(args, prefix);
  sync_block();
  for_each_pair<2>(args, begin, end, [&](int pair, int expert) {
    store_pair_row(args, pair, expert < 0 ? -1 : int(add_to_shared_counter(&counters[0][expert])));
  });
}

// DRAM would otherwise be idle until the first GEMM has read the routing.
DEVICE void prefetch_weights(const Arguments& args, u32 block) {
  const u32 index = block * THREADS + get_thread_index(), row_index = index / u32(args.split_count);
  const u32 pair = row_index / u32(args.w_row_count), row = row_index - pair * u32(args.w_row_count);
  const i64 k = (index - row_index * u32(args.split_count)) * args.k_per_split;
  const i64 byte_count =
      args.hidden_size - k < args.prefetch_bytes ? (args.hidden_size - k) / 16 * 16 : args.prefetch_bytes;
  wait_for_prior_grid();
  if (pair >= args.prefetch_pair_count || byte_count <= 0) return;
  if (const int expert = args.routing.load_expert(args, pair); expert >= 0)
    prefetch_to_l2(args.w[GATE_UP] + expert * args.w_group_stride + row * args.w_row_stride + k, byte_count);
}

// x's rows are 16-byte aligned and padded to a multiple of VECTOR_SIZE.
DEVICE void quantize_tokens(const Arguments& args, u32 block) {
  const u32 vectors_per_row = args.quantized.get_row_stride() / VECTOR_SIZE;
  u32 tokens[VECTORS_PER_THREAD], vector_indices[VECTORS_PER_THREAD];
  HalfVector vectors[VECTORS_PER_THREAD] = {};
#pragma unroll
  for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
    const u32 index = (block * VECTORS_PER_THREAD + i) * THREADS + get_thread_index();
    tokens[i] = index / vectors_per_row, vector_indices[i] = index - tokens[i] * vectors_per_row;
  }
  wait_for_prior_grid();
#pragma unroll
  for (int i = 0; i < VECTORS_PER_THREAD; ++i)
    if (tokens[i] < args.token_count && vector_indices[i] * VECTOR_SIZE < args.hidden_size)
      vectors[i] =
          static_cast<const HalfVector*>(args.x)[tokens[i] * (args.x_row_stride / VECTOR_SIZE) + vector_indices[i]];
#pragma unroll
  for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
    if ((block * VECTORS_PER_THREAD + i) * THREADS >= u32(args.token_count) * vectors_per_row) break;
    quantize_and_store(args, args.quantized, tokens[i], vector_indices[i], vectors[i].convert_to_float(args.x_type),
                       tokens[i] < args.token_count);
  }
}

KERNEL(THREADS, 3)(const Arguments args) {
  launch_dependent_grids();
  const int prefetch_block = get_block_index() - args.sort_block_count;
  const int quantize_block = prefetch_block - args.prefetch_block_count;
  if (quantize_block >= 0) quantize_tokens(args, quantize_block);
  else if (prefetch_block >= 0) prefetch_weights(args, prefetch_block);
  else sort_pairs(args);
}
