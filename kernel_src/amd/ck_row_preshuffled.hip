// A GEMM with per-tensor and per-row scales, for a preshuffled weight.
#include "amd/ck_row_preshuffled_pipeline.h"
#include "amd/ck_row_kernel.h"
