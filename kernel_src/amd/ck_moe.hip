// One projection of a MoE layer, for a plain weight.
#include "amd/ck_block_pipeline.h"
#include "amd/ck_moe_kernel.h"
