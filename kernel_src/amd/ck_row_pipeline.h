// Per-tensor and per-row scales: CK's pipeline v3 accumulates unscaled values, and the epilogue applies the scales.
#include "amd/ck_pipeline.h"

#include <ck/tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops_v3.hpp>

#ifdef __gfx950__
using Shared = SharedMemory<PADDED>;  // as in upstream CK for this target
#else
using Shared = SharedMemory<SWIZZLED>;
#endif
TRANSPOSE_ACCUMULATORS(Shared);
using Pipeline = ck::BlockwiseGemmXdlops_pipeline_v3<PIPELINE_ARGUMENTS(Shared)>;
constexpr auto TAIL = HAS_TAIL ? ck::TailNumber::Full : NO_TAIL;

DEVICE TileCopy<TILE_N> make_w_copy(u32 row_stride, const WorkTile& tile) { return {make_w_operand(row_stride, tile)}; }

template <class XCopy>
DEVICE void run_row_pipeline(const WorkTile& tile, XCopy& x_copy, TileCopy<TILE_N>& w_copy, Shared& shared,
                             Accumulators& accumulators) {
  auto x_buffer = shared.x.make_ck_buffer();
  auto w_buffer = shared.w.make_ck_buffer();
  Pipeline pipeline;
  auto ck_accumulators = pipeline.GetCThreadBuffer();
  pipeline.Run<HAS_LOOP, TAIL>(Unused{}, &shared.x, x_copy, Unused{}, x_buffer, Unused{},
                               Unused{}, &shared.w, w_copy, Unused{}, w_buffer, Unused{},
                               ck_accumulators, count_loop_iterations(tile) + 1);
  copy_accumulators(ck_accumulators, accumulators);
}
