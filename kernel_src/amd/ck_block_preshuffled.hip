// A GEMM with group and block scales, for a preshuffled weight.
#include "amd/ck_block_preshuffled_pipeline.h"
#include "amd/ck_block_kernel.h"
