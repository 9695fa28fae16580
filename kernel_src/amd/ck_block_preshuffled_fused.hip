// `linear` in one launch, with group scales of x and a preshuffled weight.
#define QUANTIZES_GROUPS
#include "amd/ck_block_preshuffled_pipeline.h"
#include "amd/ck_fused_kernel.h"
