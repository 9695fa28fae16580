// Split-K reduction across a cluster, through distributed shared memory.
#include "hopper/epilogue_direct.h"

// The tile's fragments are assigned round-robin to the CTAs that split K. Each CTA reduces the partials of the
// fragments that it owns in K order, so the result is deterministic. `split_k_partials` is written only once, because
// a split-K cluster computes a single tile.
class SplitKReduction {
 public:
  DEVICE SplitKReduction(SharedStorage& shared, const ClusterCoord& cluster, int warp)
      : shared(shared), cluster(cluster), warp(warp) {
    if (cluster.split_count == 1 || (QUANTIZES_X && warp >= CONSUMER_WARPS)) return;
    const u32 split_count = cluster.split_count;
    first_round = warp * FRAGMENTS / split_count, first_owner = warp * FRAGMENTS - first_round * split_count;
    const int first_owned = cluster.split_index - first_owner + (cluster.split_index < first_owner ? split_count : 0);
    const int owned_count = (FRAGMENTS - first_owned + split_count - 1) / split_count;
    if (elect_one_sync())
      shared.split_k_full[warp].arrive_and_expect_tx(owned_count * (split_count - 1) *
                                                     sizeof(shared.split_k_partials[0]));
  }

  DEVICE void scatter_partials(const Accumulators& accumulators) const {
    const u32 mbarrier = get_shared_address(&shared.split_k_full[warp]);
    float4* slot = &shared.split_k_partials[first_round * cluster.split_count + cluster.split_index][get_lane_index()];
    int owner = first_owner;
#pragma unroll
    for (int j = 0; j < FRAGMENTS; ++j) {
      // st.async moves only 16 bytes per cycle, even within a CTA, so local partials use an ordinary store.
      if (owner == cluster.split_index) *slot = get_fragment(accumulators, j);
      else store_to_cluster_async(map_to_cta(get_shared_address(slot), owner), map_to_cta(mbarrier, owner),
                                  get_fragment(accumulators, j));
      if (++owner == cluster.split_count) owner = 0, slot += 32 * cluster.split_count;
    }
  }

  DEVICE void reduce_partials(const DirectEpilogue& epilogue) const {
    constexpr int UNROLL = FRAGMENTS > 4 ? 2 : 1;
    const int split_count = cluster.split_count, skipped_rounds = cluster.split_index < first_owner;
    const float4* source = &shared.split_k_partials[(first_round + skipped_rounds) * split_count][get_lane_index()];
    shared.split_k_full[warp].wait(0);
#pragma unroll 1
    for (int j = cluster.split_index - first_owner + skipped_rounds * split_count; j < FRAGMENTS;
         j += UNROLL * split_count) {
      float4 totals[UNROLL] = {};
#pragma unroll 1
      for (int first_split = 0; first_split < split_count; first_split += 4) {
        float4 partials[4][UNROLL] = {};
#pragma unroll
        for (int i = 0; i < 4 * UNROLL; ++i)
          if (const int split = first_split + i % 4, f = i / 4; split < split_count && j + f * split_count < FRAGMENTS)
            partials[i % 4][f] = source[32 * (f * split_count + split)];
#pragma unroll
        for (int i = 0; i < 4 * UNROLL; ++i) {
          const float4 total = totals[i / 4], partial = partials[i % 4][i / 4];
          totals[i / 4] = {total.x + partial.x, total.y + partial.y, total.z + partial.z, total.w + partial.w};
        }
      }
      source += 32 * UNROLL * split_count;
      epilogue.store_fragments(totals, j, split_count);
    }
  }

 private:
  SharedStorage& shared;
  const ClusterCoord& cluster;
  const int warp;
  int first_round, first_owner;  // round-robin position of this warp's fragment 0
};
