// The persistent tile scheduler. It is the only code that maps dense, batched, masked and grouped GEMMs to work tiles.
#include "hopper/layout.h"

DEVICE bool has_group_sizes(const Gemm& gemm) { return gemm.mode >= GROUPED; }  // or MASKED

// Assigns cluster tiles (size_m × size_n work tiles) to clusters round-robin. All lanes of a warp call it together.
template <bool MULTICAST>
class TileScheduler {
 public:
  DEVICE TileScheduler(const Arguments& args, const ClusterCoord& cluster)
      : args(args), cluster(cluster), cluster_tiles_n(args.cluster_tiles_n),
        linear_index(divide_by_size_m(blockIdx.x)) {}

  // The first wave of a dense GEMM usually lies in one raster band. Its tiles then need no division.
  DEVICE bool is_first_wave_in_band() const { return u32(args.raster_reciprocal) != 0; }

  DEVICE WorkTile get_first_tile_in_band() {
    WorkTile tile = {.row_end = int(args.gemm.m), .k_tile_count = cluster.k_tile_count};
    const u32 index_n = linear_index * u32(args.raster_reciprocal) >> 16;
    set_position_and_advance(tile, linear_index - index_n * u32(args.raster_height), index_n);
    return tile;
  }

  DEVICE WorkTile get_first_tile() {
    if (__builtin_expect(is_first_wave_in_band(), true)) return get_first_tile_in_band();
    if (has_group_sizes(args.gemm)) wait_for_prior_grid();  // it may still be writing group_sizes
    return get_next_tile();
  }

  DEVICE WorkTile get_next_tile() {
    const Gemm& gemm = args.gemm;
    WorkTile tile = {};
    u32 index;  // of the cluster tile within its group
    if (has_group_sizes(gemm)) {
      index = find_group(tile);
    } else {
      const u32 tiles_per_group = count_cluster_tiles_m(gemm.m) * cluster_tiles_n;
      tile.group = divide_with_early_exit(linear_index, tiles_per_group);
      tile.row = 0;
      tile.row_end = gemm.m;
      index = linear_index - tile.group * tiles_per_group;
      if (tile.group >= gemm.groups) tile.group = -1;
    }
    if (!tile.is_valid()) return tile;

    const u32 cluster_count = divide_by_size_m(gridDim.x);
    const u32 raster_height = args.raster_height;
    const u32 first_m = divide_with_early_exit(index, raster_height * cluster_tiles_n) * raster_height;
    const u32 height = min(raster_height, count_cluster_tiles_m(tile.row_end - tile.row) - first_m);
    index -= first_m * cluster_tiles_n;
    u32 index_n = index, index_m = first_m;
    if (height > 1) {
      index_n = index / height;
      // Each wave rotates the M index by one. Otherwise some clusters could be assigned every partial last tile, and
      // get so far ahead of the others that the w they share would be evicted from L2.
      const u32 offset_m = index - index_n * height;
      const u32 rotated_m = offset_m + divide_with_early_exit(linear_index - offset_m, cluster_count);
      index_m += rotated_m - divide_with_early_exit(rotated_m, height) * height;
    }
    set_position_and_advance(tile, index_m, index_n);
    tile.k_tile_count = tile.group < gemm.groups ? cluster.k_tile_count : 0;
    return tile;
  }

 private:
  const Arguments& args;
  const ClusterCoord& cluster;
  const u32 cluster_tiles_n;
  u32 linear_index;  // of the next cluster tile, over all groups
  // A sliding window of 32 groups, one per lane, with prefix sums of their rows and cluster tiles.
  int window_begin = -32;
  u32 group_row_begin = 0, group_row_end = 0, group_tile_end = 0;

  DEVICE u32 divide_by_size_m(u32 count) const { return MULTICAST ? count >> (cluster.size_m - 1) : count; }

  DEVICE void set_position_and_advance(WorkTile& tile, u32 index_m, u32 index_n) {
    tile.row += (MULTICAST ? index_m * cluster.size_m + cluster.m : index_m) * TILE_M;
    tile.column = (MULTICAST ? index_n * cluster.size_n + cluster.n : index_n) * u32(args.tile_columns);
    tile.column_end = min(tile.column + int(args.tile_columns), int(args.gemm.n));
    linear_index += divide_by_size_m(gridDim.x);
  }

  // An integer division takes over 100 cycles.
  static DEVICE u32 divide_with_early_exit(u32 dividend, u32 divisor) {
    return dividend < divisor ? 0 : dividend / divisor;
  }

  DEVICE u32 count_cluster_tiles_m(u32 row_count) const {
    return divide_by_size_m((row_count + TILE_M - 1) / TILE_M + (MULTICAST ? cluster.size_m - 1 : 0));
  }

  // Inclusive prefix sum over the warp's lanes, saturating at `limit`.
  static DEVICE u32 compute_prefix_sum(u32 value, u32 limit) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 lower_sum = __shfl_up_sync(ALL_LANES, value, distance);
      if (get_lane_index() >= distance) value = min(value + lower_sum, limit);
    }
    return value;
  }

  // In a grouped GEMM, an extra group with index `gemm.groups` covers the rows that belong to no group.
  DEVICE void advance_window() {
    const Gemm& gemm = args.gemm;
    const u32 m = gemm.m, previous_rows = __shfl_sync(ALL_LANES, group_row_end, 31);
    const u32 previous_tiles = __shfl_sync(ALL_LANES, group_tile_end, 31);
    window_begin += 32;
    const int group = window_begin + get_lane_index();
    if (gemm.mode == MASKED) {
      group_row_end = group < gemm.groups ? gemm.load_group_size(group) : 0;
    } else {
      const u32 size = group < gemm.groups ? gemm.load_group_size(group) : m;
      group_row_end = min(previous_rows + compute_prefix_sum(size, m), m);
      group_row_begin = __shfl_up_sync(ALL_LANES, group_row_end, 1);
      if (get_lane_index() == 0) group_row_begin = previous_rows;
    }
    const u32 tiles_in_group = count_cluster_tiles_m(group_row_end - group_row_begin) * cluster_tiles_n;
    group_tile_end = previous_tiles + compute_prefix_sum(tiles_in_group, ~0u);
  }

  // Sets the group and row range of `tile`, and returns the index of the cluster tile within that group.
  DEVICE u32 find_group(WorkTile& tile) {
    u32 candidate_mask;
    while (!(candidate_mask = __ballot_sync(ALL_LANES, linear_index < group_tile_end))) {
      const Gemm& gemm = args.gemm;
      if (gemm.mode == MASKED ? window_begin + 32 >= gemm.groups : __any_sync(ALL_LANES, group_row_end == gemm.m)) {
        tile.group = -1;
        return 0;
      }
      advance_window();
    }
    const int lane = __ffs(candidate_mask) - 1;
    tile.group = make_warp_uniform(window_begin + lane);
    tile.row = __shfl_sync(ALL_LANES, group_row_begin, lane);
    tile.row_end = __shfl_sync(ALL_LANES, group_row_end, lane);
    const u32 tiles_in_group = count_cluster_tiles_m(tile.row_end - tile.row) * cluster_tiles_n;
    return linear_index - (__shfl_sync(ALL_LANES, group_tile_end, lane) - tiles_in_group);
  }
};
