// The counterpart of ck_block_pipeline.h for a preshuffled weight.
#include "amd/ck_preshuffled_pipeline.h"
#include "amd/ck_scale_copy.h"

#include <ck/tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops_blockscale_b_preshuffle_v1.hpp>

static_assert(PIPELINE == 1);
using Pipeline = ck::BlockwiseGemmXdlops_pipeline_blockscale_bpreshuffle_v1<
    ck::BlockGemmPipelineScheduler::Intrawave, THREADS, /*x, w, compute*/ Fp8, Fp8, Fp8, /*accumulator*/ float,
    Shared::X::Lengths, Shared::W::Lengths, Shared::X::View, Shared::W::View, LOAD_BYTES, LOAD_BYTES, TILE_M, TILE_N,
    TILE_K, /*a block's M, N, K*/ 1, SCALE_BLOCK, SCALE_BLOCK, MFMA, MFMA, REPEATS_M, REPEATS_N, BYTES_PER_MFMA_OPERAND>;

// With a tail, a tile multiplies at least four K tiles. That is more than the K of many experts' down projections.
#ifdef MOE_PROJECTION
constexpr auto TAIL = NO_TAIL;
#else
constexpr auto TAIL = TILE_M == MFMA ? ck::TailNumber::Even : NO_TAIL;  // it saves a tenth of a decode tile's work
#endif

template <class XCopy, class Scales = BlockScales>
DEVICE void run_block_pipeline(const WorkTile& tile, XCopy& x_copy, WeightCopy& w_copy, Scales scales,
                               Shared& shared, Accumulators& accumulators) {
  scales.x.prefetch(), scales.w.prefetch();
  const auto x_scale_steps = ck::make_tuple(0, 0, BLOCKS_PER_TILE);  // as in ck_block_pipeline.h
  XCopyAdapter<XCopy> x_adapter{x_copy};
  auto x_buffer = shared.x.make_ck_buffer();
  Unused w_buffer;
  Pipeline pipeline;
  auto ck_accumulators = pipeline.GetCThreadBuffer();
  pipeline.Run<HAS_LOOP, /*K tiles in a block*/ 1, TAIL>(
      Unused{}, Unused{}, x_adapter, Unused{}, x_buffer, Unused{},
      Unused{}, Unused{}, w_copy, Unused{}, w_buffer, Unused{},
      register_layout<BLOCKS_PER_TILE, REPEATS_M, 1>, ck_accumulators,
      Unused{}, register_layout<REPEATS_M, BLOCKS_PER_TILE>, scales.x, Unused{}, x_scale_steps,
      Unused{}, register_layout<1, BLOCKS_PER_TILE>, scales.w, Unused{}, BLOCKS_PER_TILE,
      count_pipeline_tiles<TAIL>(tile));
  copy_accumulators(ck_accumulators, accumulators);
}
