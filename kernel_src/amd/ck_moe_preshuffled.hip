// One projection of a MoE layer, for a preshuffled weight.
#define MOE_PROJECTION
#include "amd/ck_block_preshuffled_pipeline.h"
#include "amd/ck_moe_kernel.h"
