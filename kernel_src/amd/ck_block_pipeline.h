// CK's AB-scale pipelines scale the partial sum of each 128-element K block in the mainloop.
#define BLOCK_SCALES
#include "amd/ck_pipeline.h"
#include "amd/ck_scale_copy.h"

#include <ck/tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops_v1_ab_scale.hpp>
#include <ck/tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops_v3_ab_scale.hpp>

using Shared = SharedMemory<SWIZZLED>;
using Pipeline = ck::conditional_t<PIPELINE == 1,
                                   ck::BlockwiseGemmXdlops_pipeline_v1_ab_scale<PIPELINE_ARGUMENTS(Shared)>,
                                   ck::BlockwiseGemmXdlops_pipeline_v3_ab_scale<PIPELINE_ARGUMENTS(Shared)>>;
constexpr auto TAIL = !HAS_TAIL ? NO_TAIL : PIPELINE == 1 ? ck::TailNumber::Odd : ck::TailNumber::Full;
constexpr int ITERATIONS_OMITTED = PIPELINE == 1 ? 2 : 1;  // what CK subtracts from its K tile count

DEVICE TileCopy<TILE_N> make_w_copy(u32 row_stride, const WorkTile& tile) { return {make_w_operand(row_stride, tile)}; }

template <class XCopy, class Scales = BlockScales>
DEVICE void run_block_pipeline(const WorkTile& tile, XCopy& x_copy, TileCopy<TILE_N>& w_copy, Scales scales,
                               Shared& shared, Accumulators& accumulators) {
  scales.x.prefetch(), scales.w.prefetch();
  // Scale window steps in K blocks: after each row, after a K tile that ends inside a block, and after any other tile.
  const auto x_scale_steps = ck::make_tuple(0, 0, BLOCKS_PER_TILE);
  auto x_buffer = shared.x.make_ck_buffer();
  auto w_buffer = shared.w.make_ck_buffer();
  Pipeline pipeline;
  auto ck_accumulators = pipeline.GetCThreadBuffer();
  pipeline.Run<HAS_LOOP, /*K tiles in a block*/ 1, TAIL>(
      Unused{}, &shared.x, x_copy, Unused{}, x_buffer, Unused{},
      Unused{}, &shared.w, w_copy, Unused{}, w_buffer, Unused{},
      register_layout<BLOCKS_PER_TILE, REPEATS_M, 1>, ck_accumulators,
      Unused{}, register_layout<REPEATS_M, BLOCKS_PER_TILE>, scales.x, Unused{}, x_scale_steps,
      Unused{}, register_layout<1, BLOCKS_PER_TILE>, scales.w, Unused{}, BLOCKS_PER_TILE,
      count_loop_iterations(tile) + ITERATIONS_OMITTED);
  copy_accumulators(ck_accumulators, accumulators);
}
