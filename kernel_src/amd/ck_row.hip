// A GEMM with per-tensor and per-row scales, for a plain weight.
#include "amd/ck_row_pipeline.h"
#include "amd/ck_row_kernel.h"
