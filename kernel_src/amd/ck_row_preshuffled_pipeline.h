// The counterpart of ck_row_pipeline.h for a preshuffled weight.
#include "amd/ck_preshuffled_pipeline.h"

#include <ck/tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops_b_preshuffle_v1.hpp>
#include <ck/tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops_b_preshuffle_v3.hpp>

TRANSPOSE_ACCUMULATORS(Shared);
using Pipeline = ck::conditional_t<PIPELINE == 1,
                                   ck::BlockwiseGemmXdlops_pipeline_bpreshuffle_v1<PIPELINE_ARGUMENTS(Shared)>,
                                   ck::BlockwiseGemmXdlops_pipeline_bpreshuffle_v3<PIPELINE_ARGUMENTS(Shared)>>;

// Pipeline v3 double-buffers x. With a separate variable, the compiler can prove that the buffers do not alias.
DEVICE auto make_x_buffers(Shared::X& first) {
  SHARED Shared::X second;
  if constexpr (PIPELINE == 1) return first.make_ck_buffer();
  else return ck::make_tuple(first.make_ck_buffer(), second.make_ck_buffer());
}

template <class XCopy>
DEVICE void run_row_pipeline(const WorkTile& tile, XCopy& x_copy, WeightCopy& w_copy, Shared& shared,
                             Accumulators& accumulators) {
  XCopyAdapter<XCopy> x_adapter{x_copy};
  auto x_buffers = make_x_buffers(shared.x);
  Unused w_buffer;
  Pipeline pipeline;
  auto ck_accumulators = pipeline.GetCThreadBuffer();
  pipeline.Run<HAS_LOOP, NO_TAIL>(Unused{}, Unused{}, x_adapter, Unused{}, x_buffers, Unused{},
                                  Unused{}, w_copy, Unused{}, w_buffer, Unused{},
                                  ck_accumulators, count_pipeline_tiles<NO_TAIL>(tile));
  copy_accumulators(ck_accumulators, accumulators);
}
