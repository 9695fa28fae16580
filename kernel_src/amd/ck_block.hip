// A GEMM with group and block scales, for a plain weight.
#include "amd/ck_block_pipeline.h"
#include "amd/ck_block_kernel.h"
