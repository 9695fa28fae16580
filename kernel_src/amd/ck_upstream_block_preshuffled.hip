// Upstream CK's GEMM with block scales and a preshuffled weight. See upstream.h.
#include "amd/clang_versions.h"

#include <ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3_blockscale_bpreshuffle.hpp>

#include "amd/upstream.h"

using Operation = ck::tensor_operation::device::DeviceGemmMultiD_BlockScale_Xdl_CShuffle_V3_BPreshuffle<
    /*x, w, out*/ Row, Column, ck::Tuple<>, Row, /*x, its scales*/ Fp8, float, /*w, its scales*/ Fp8, float,
    ck::Tuple<>, ck::bhalf_t, /*accumulator, shuffle*/ float, float, PassThrough, PassThrough, PassThrough, NO_PADDING,
    THREADS, /*a block's M, N, K*/ 1, 128, 128, TILE_ARGUMENTS(Sequence<STORE_WIDTH>)>;

float KERNEL_NAME(const Operation::Argument& argument) { return Operation::MakeInvoker().Run(argument); }
