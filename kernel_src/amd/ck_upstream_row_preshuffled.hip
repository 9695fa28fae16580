// Upstream CK's GEMM with row scales and a preshuffled weight. See upstream.h.
#include "amd/clang_versions.h"

#include <ck/tensor_operation/gpu/device/impl/device_gemm_multiple_d_xdl_cshuffle_v3_b_preshuffle.hpp>

#include "amd/upstream.h"

using StoreWidths = Sequence<STORE_WIDTH, STORE_WIDTH, 1>;
using Operation = ck::tensor_operation::device::DeviceGemmMultiD_Xdl_CShuffle_V3_BPreshuffle<
    /*x, w, scales, out*/ Row, Column, ck::Tuple<Row, Column>, Row, Fp8, Fp8, ck::Tuple<float, float>, ck::bhalf_t,
    /*accumulator, shuffle*/ float, float, PassThrough, PassThrough,
    ck::tensor_operation::element_wise::MultiplyMultiply, NO_PADDING, THREADS, TILE_ARGUMENTS(StoreWidths)>;

float KERNEL_NAME(const Operation::Argument& argument) { return Operation::MakeInvoker().Run(argument); }
