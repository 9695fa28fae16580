// `linear` in one launch, with per-row scales of x and a preshuffled weight.
#include "amd/ck_row_preshuffled_pipeline.h"
#include "amd/ck_fused_kernel.h"
