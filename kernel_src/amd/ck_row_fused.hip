// `linear` in one launch, with per-row scales of x and a plain weight.
#include "amd/ck_row_pipeline.h"
#include "amd/ck_fused_kernel.h"
