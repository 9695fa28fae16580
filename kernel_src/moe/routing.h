// Reads topk_ids and expert_map. Any value of either is safe.
#include "moe/arguments.h"
#include "moe/intrinsics.h"

struct Routing {
  i64 pair_count, top_k, expert_count, id_limit, id_bytes, expert_map_bytes;

  // The local expert of each pair, or -1 if the pair, its id or its entry of expert_map is out of range.
  template <int COUNT>
  DEVICE void load_experts(const MoeOperands& operands, int first_pair, int pair_step, int (&experts)[COUNT]) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      experts[i] = first_pair + i * pair_step < int(pair_count) ? first_pair + i * pair_step : -1;
    look_up(operands.topk_ids, id_bytes, id_limit, experts);
    if (operands.expert_map) look_up(operands.expert_map, expert_map_bytes, expert_count, experts);
  }

  DEVICE int load_expert(const MoeOperands& operands, int pair) const {
    int experts[1];
    load_experts(operands, pair, 0, experts);
    return experts[0];
  }

 private:
  // Replaces each index that is not -1 with its entry of `table`, or with -1 unless that is in [0, limit).
  // Branch-free, so that all the loads are in flight together.
  template <int COUNT>
  static DEVICE void look_up(const void* table, int element_bytes, u32 limit, int (&indices)[COUNT]) {
    const bool is_64_bit = element_bytes == 8;
    u32 low_words[COUNT], high_words[COUNT] = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u32* entry = static_cast<const u32*>(table) + (u32(indices[i] < 0 ? 0 : indices[i]) << is_64_bit);
      low_words[i] = load_from_l2(entry);
      if (is_64_bit) high_words[i] = load_from_l2(entry + 1);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      indices[i] = indices[i] >= 0 && !high_words[i] && low_words[i] < limit ? int(low_words[i]) : -1;
  }
};
