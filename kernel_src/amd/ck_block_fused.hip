// `linear` in one launch, with group scales of x and a plain weight.
#define QUANTIZES_GROUPS
#include "amd/ck_block_pipeline.h"
#include "amd/ck_fused_kernel.h"
