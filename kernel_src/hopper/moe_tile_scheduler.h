// The persistent tile schedulers of the MoE GEMM. One thread runs either.
#include "hopper/moe_layout.h"
#include "moe/tile_order.h"

DEVICE WorkTile make_work_tile(const Arguments& args, RowTile entry, u32 linear_index) {
  const MoeTileCoord coord = compute_tile_coord(args, entry, linear_index, TILE_M);
  const int k_begin = coord.split * int(args.k_per_split), k_count = min(int(args.k_per_split), int(args.k) - k_begin);
  return {entry.expert, coord.row, min(TILE_M, entry.row_end - coord.row), coord.column_tile * OUTPUT_COLUMNS,
          coord.split, k_begin / BLOCK_K, (k_count + TILE_K - 1) / TILE_K};
}

// Visits the row tiles that the routing kernel listed. They differ in cost, so after its first tile a CTA claims each
// from an atomic counter. That and the table lookup are dependent global accesses, so each is issued well before its
// use.
class SortedTileScheduler {
 public:
  DEVICE SortedTileScheduler(const Arguments& args, SharedStorage&)
      : args(args), summary(args.get_buffer<RoutingSummary>(0)), linear_index(blockIdx.x),
        claims_one_tile_early(min(args.k, args.k_per_split) < CLAIM_DISTANCE * TILE_K) {
    load_row_tile();
    tile_count = load_from_l2(&summary->row_tile_count[args.projection]) * get_tiles_per_row_tile(args);
  }

  // Called after the loads of each K tile have been issued.
  DEVICE void advance_lookahead(int remaining_k_tiles, int k_tile_count) {
    if (remaining_k_tiles == min(CLAIM_DISTANCE, k_tile_count) && !has_claim) claim_tile();
    if (remaining_k_tiles != min(LOOKUP_DISTANCE, k_tile_count)) return;
    linear_index = gridDim.x + claimed_count, has_claim = false;
    load_row_tile();
    if (claims_one_tile_early) claim_tile();
  }

  DEVICE WorkTile get_tile() const {
    if (linear_index >= tile_count) return {.expert = -1};
    return make_work_tile(args, {entry.x, entry.y, entry.z, entry.w}, linear_index);
  }

 private:
  static constexpr int CLAIM_DISTANCE = 8, LOOKUP_DISTANCE = 4;  // in K tiles before the end of a tile
  const Arguments& args;
  RoutingSummary* const summary;
  u32 linear_index, tile_count, claimed_count;
  const bool claims_one_tile_early;
  bool has_claim = false;
  int4 entry;

  DEVICE void claim_tile() {
    claimed_count = atomicAdd(&summary->claimed_tile_count[args.projection], 1), has_claim = true;
  }

  DEVICE void load_row_tile() {
    const u32 index = min(linear_index / get_tiles_per_row_tile(args), u32(args.row_tile_capacity) - 1);
    entry = load_from_l2(args.get_buffer<int4>(args.row_tiles_offset) + index);
  }
};

// Each pair with a local expert is a row tile of one row. Tiles are assigned round-robin.
class UnsortedTileScheduler {
 public:
  // All lanes of the scheduler's warp call this first. Lane i reads pair i.
  static DEVICE void list_local_pairs(const Arguments& args, SharedStorage& shared) {
    const int pair = get_lane_index(), expert = args.routing.load_expert(args, pair);
    const u32 local_mask = __ballot_sync(ALL_LANES, expert >= 0);
    if (expert >= 0) shared.local_pairs[__popc(local_mask & ((1u << pair) - 1))] = {pair, expert};
    if (pair == 0) shared.local_pair_count = __popc(local_mask);
    __syncwarp();
  }

  DEVICE UnsortedTileScheduler(const Arguments& args, SharedStorage& shared) : args(args), shared(shared) {}

  DEVICE void advance_lookahead(int remaining_k_tiles, int) {
    if (remaining_k_tiles == 1) linear_index += gridDim.x;
  }

  DEVICE WorkTile get_tile() const {
    const int row_tile = linear_index / get_tiles_per_row_tile(args);
    if (row_tile >= shared.local_pair_count) return {.expert = -1};
    const auto [pair, expert] = shared.local_pairs[row_tile];
    return make_work_tile(args, {expert, pair, pair + 1, row_tile}, linear_index);
  }

 private:
  const Arguments& args;
  const SharedStorage& shared;
  u32 linear_index = blockIdx.x;
};
