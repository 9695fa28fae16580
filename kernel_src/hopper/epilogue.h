// The arithmetic that all epilogues share.
#include "portable.h"

// A template parameter, because NVRTC still emits an fmaf whose scale is 1 or whose bias is -0.
enum EpilogueOp { APPLY_SCALE, ADD_BIAS, APPLY_SCALE_AND_BIAS };

struct EpilogueTerms {
  float scale, bias;
};

// The only code that applies per-tensor scales, per-row scales and bias to an accumulator. Both epilogues of gemm.cu
// apply the product of the two scales and then add the bias, so they give the same bits; the intrinsics prevent
// contraction. Block scales vary along K, so `promote_accumulators` applies them in the mainloop.
template <EpilogueOp OP>
DEVICE float apply_scales_and_bias(float accumulator, EpilogueTerms terms) {
  if constexpr (OP == APPLY_SCALE) return __fmul_rn(accumulator, terms.scale);
  else if constexpr (OP == ADD_BIAS) return __fadd_rn(accumulator, terms.bias);
  else return fmaf(accumulator, terms.scale, terms.bias);
}
