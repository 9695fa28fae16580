// Feature tests for the Composable Kernel version. A CK source tree has no version macro.

// CK added this header after gfx950's MFMA instructions and after the block-scale pipelines' current signature.
#if __has_include(<ck/tensor_operation/gpu/block/blockwise_gemm_pipeline_xdlops_blockscale_b_preshuffle_v1.hpp>)
#elif defined(__gfx950__)
#error "jitgemm: this Composable Kernel is too old for gfx950"
#elif defined(PRESHUFFLED_WEIGHT)
#error "jitgemm: this Composable Kernel is too old for preshuffled weights"
#elif defined(BLOCK_SCALES)
#error "jitgemm: this Composable Kernel is too old for block scales"
#endif

// Older pipeline headers require the caller to include these.
#include <ck/utility/common_header.hpp>
#include <ck/tensor_description/tensor_descriptor_helper.hpp>
