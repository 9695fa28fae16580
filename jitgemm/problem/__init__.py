"""Plain values that describe a GEMM, a kernel and a launch. Needs no torch, GPU or compiler."""
