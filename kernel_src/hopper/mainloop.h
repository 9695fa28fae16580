// The wgmma mainloop of the consumer warpgroups.
#include "hopper/pipeline.h"
#include "hopper/wgmma.h"

// The tensor cores accumulate FP8 products with only about 14 bits of precision. So each K block accumulates from zero
// in `BlockAccumulators`, which are then promoted into the fp32 `Accumulators`. A wide tile divides operand B into
// PARTS, so that both sets fit in registers.
constexpr int WGMMA_N = TILE_B / PARTS;
using BlockAccumulators = float[WGMMA_N / 2];

// The block scales that one thread needs for one K block.
struct ScaleFragment {
  float x[SWAPPED ? TILE_M / 4 : 2], w[W_SCALES];

  // If SWAPPED, a thread holds two output columns, whose scales are `w_scale_stride` (0 or 1) apart.
  DEVICE void load_scales(const float* x_scales, const float* w_scales, int w_scale_stride) {
#pragma unroll
    for (int i = 0; i < sizeof(x) / 4; ++i) x[i] = x_scales[(SWAPPED ? i / 2 * 8 + i % 2 : 8 * i) * X_SCALE_PITCH];
#pragma unroll
    for (int i = 0; i < W_SCALES; ++i)
      w[i] = SWAPPED ? w_scales[i * w_scale_stride]
                     : static_cast<const float*>(__builtin_assume_aligned(w_scales, 16))[i];
  }

  // The combined scale of accumulator `index`.
  DEVICE float get_scale(int index) const {
    return SWAPPED ? x[index / 4 * 2 + index % 2] * w[index % 4 / 2]
                   : x[index % 4 / 2] * w[index / (SCALE_COLUMNS / 2)];
  }
};

DEVICE void promote_accumulators(Accumulators& accumulators, int part, BlockAccumulators& block_accumulators,
                                 const ScaleFragment& scales) {
  fence_operands(block_accumulators);
#pragma unroll
  for (int i = 0; i < WGMMA_N / 2; ++i) {
    const int index = part * WGMMA_N / 2 + i;
    accumulators[index] = BLOCK_SCALED ? fmaf(block_accumulators[i], scales.get_scale(index), accumulators[index])
                                       : accumulators[index] + block_accumulators[i];
  }
}

// One warpgroup's promotion overlaps another's wgmma, and the tensor cores stall if it takes longer. So an iteration
// ends with the wait for the next stage, with no branch before it: ptxas then interleaves the wait with the promotion.
// Any other instruction in the inner loop adds measurable time, so the scale pipeline advances in an outer loop.
template <class Storage>
class Mainloop {
 public:
  DEVICE Mainloop(Storage& shared, int multicast_count, int warp, u32 quantized_x_pitch = 0)
      : shared(shared), warp(warp),
        b_block_stride((QUANTIZES_X ? quantized_x_pitch : TILE_B * BLOCK_K) / DESCRIPTOR_UNIT) {
    // To release a stage, lane i arrives on the empty mbarrier of CTA i of the cluster, which multicasts into it.
    const int lane = get_lane_index();
    is_signaling_lane = lane < multicast_count;
    const u32 target_rank = is_signaling_lane && multicast_count > 1 ? lane : get_cluster_rank();
    empty_mbarrier_base = map_to_cta(get_shared_address(shared.stage_empty), target_rank);
    const OperandStage& first_stage = shared.stages[0];
    a_descriptor = a_descriptor_base = make_warp_uniform(
        make_wgmma_descriptor((SWAPPED ? first_stage.w[0] : first_stage.x[0]) + warp / 4 * 64 * BLOCK_K));
    b_descriptor = b_descriptor_base =
        make_warp_uniform(make_wgmma_descriptor(SWAPPED ? first_stage.x[0] : first_stage.w[0]));
  }

  // A warpgroup whose rows are all out of bounds (`has_rows` is false) only releases the stages.
  DEVICE void accumulate_tile(Accumulators& accumulators, int k_tile_count, int tile_column, bool has_rows) {
    if (k_tile_count == 0) return;
    if constexpr (QUANTIZES_X) segment = 0, b_descriptor = make_warp_uniform(make_wgmma_descriptor(shared.quantized_x));
    if constexpr (SWAPPED && BLOCK_SCALED) compute_w_scale_offsets(tile_column);
    if (has_rows) for_each_k_tile(k_tile_count, [&] { consume_stage(accumulators); });
    else for_each_k_tile(k_tile_count, [&] { __syncwarp(), release_stage(); });
  }

 private:
  Storage& shared;
  const int warp;
  const u32 b_block_stride;  // between K blocks, in descriptor units
  bool is_signaling_lane;
  u32 empty_mbarrier_base, a_descriptor_base, b_descriptor_base;  // of stage 0
  u32 a_descriptor, b_descriptor;                                 // of the current stage
  PipelineState<STAGES> stage_state;
  PipelineState<2> scale_state;
  const float *x_scales, *w_scales;  // for the next K block
  int segment = 0;                   // the next one of `quantized_x`
  int w_scale_index = 0, w_scale_stride = 0;

  template <class Body>
  DEVICE void for_each_k_tile(int remaining_k_tiles, Body body) {
    wait_for_stage(true);
#pragma unroll 1
    do {
      const int remaining_after_scale_stage = BLOCK_SCALED ? max(0, remaining_k_tiles - SCALE_K_TILES) : 0;
      if constexpr (BLOCK_SCALED) wait_for_scales();
#pragma unroll 1
      do {
        body();
        wait_for_stage(--remaining_k_tiles > 0);
      } while (remaining_k_tiles > remaining_after_scale_stage);
      if constexpr (BLOCK_SCALED) release_scales();
    } while (remaining_k_tiles > 0);
  }

  DEVICE void compute_w_scale_offsets(int tile_column) {
    const int first_column = tile_column % SCALE_COLUMNS + 16 * warp + get_lane_index() / 4;
    w_scale_index = first_column / SCALE_COLUMNS, w_scale_stride = (first_column + 8) / SCALE_COLUMNS - w_scale_index;
  }

  // Branch-free: if `predicate` is false, waits on the extra mbarrier, which returns immediately.
  DEVICE void wait_for_stage(bool predicate) {
    shared.stage_full[predicate ? stage_state.index : STAGES].wait(predicate ? stage_state.phase : 1);
  }

  DEVICE void release_stage() {
    if (is_signaling_lane) arrive_on_cluster_mbarrier(empty_mbarrier_base + stage_state.index * sizeof(Mbarrier));
    stage_state.advance();
    const u32 offset = stage_state.index * (sizeof(OperandStage) / DESCRIPTOR_UNIT);
    a_descriptor = a_descriptor_base + offset;
    b_descriptor = QUANTIZES_X ? b_descriptor + STAGE_K_BLOCKS * b_block_stride : b_descriptor_base + offset;
  }

  DEVICE void wait_for_scales() {
    const int row = SWAPPED ? get_lane_index() % 4 * 2 : 16 * warp + get_lane_index() / 4;
    const int k_block = scale_state.index * SCALE_K_BLOCKS;
    x_scales = &shared.scales.x[row][QUANTIZES_X ? segment++ * SCALE_K_BLOCKS : k_block];
    w_scales = &shared.scales.w[k_block][w_scale_index];
    shared.scales_full[scale_state.index].wait(scale_state.phase);
  }

  DEVICE void release_scales() {
    __syncwarp();
    if (elect_one_sync()) shared.scales_empty[scale_state.index].arrive();
    scale_state.advance();
  }

  // A batch is one wgmma commit group: one part of one K block.
  DEVICE void issue_wgmma_batch(BlockAccumulators& block_accumulators, int batch) {
    const int k_block = batch / PARTS, part = batch % PARTS;
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32)
      wgmma_async(block_accumulators, a_descriptor + (k_block * TILE_A * BLOCK_K + k) / DESCRIPTOR_UNIT,
                  b_descriptor + k_block * b_block_stride + (part * WGMMA_N * BLOCK_K + k) / DESCRIPTOR_UNIT, k > 0);
    wgmma_commit();
  }

  // Tiles with several K blocks per stage are narrow, so they have the registers for several sets of block
  // accumulators: one batch is promoted while the next LOOKAHEAD batches are in flight.
  DEVICE void consume_stage(Accumulators& accumulators) {
    constexpr int BATCHES = STAGE_K_BLOCKS * PARTS, LOOKAHEAD = STAGE_K_BLOCKS < 4 ? STAGE_K_BLOCKS - 1 : 3;
    BlockAccumulators block_accumulators[1 + LOOKAHEAD];
    ScaleFragment scales[STAGE_K_BLOCKS];
    if constexpr (BLOCK_SCALED) {
#pragma unroll
      for (int i = 0; i < STAGE_K_BLOCKS; ++i, x_scales += 1, w_scales += W_SCALE_PITCH)
        scales[i].load_scales(x_scales, w_scales, w_scale_stride);
    }
#pragma unroll
    for (int batch = 0; batch < LOOKAHEAD; ++batch) issue_wgmma_batch(block_accumulators[batch], batch);
#pragma unroll
    for (int batch = 0; batch < BATCHES; ++batch) {
      if (batch + LOOKAHEAD < BATCHES) {
        issue_wgmma_batch(block_accumulators[(batch + LOOKAHEAD) % (1 + LOOKAHEAD)], batch + LOOKAHEAD);
        wgmma_wait<LOOKAHEAD>();
      } else {
        wgmma_wait<0>();
      }
      if (batch == BATCHES - 1) release_stage();
      promote_accumulators(accumulators, batch % PARTS, block_accumulators[batch % (1 + LOOKAHEAD)],
                           scales[batch / PARTS]);
    }
  }
};
