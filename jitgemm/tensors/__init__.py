"""From torch tensors to a GemmProblem: devices, dtypes, scales, validation and the reference implementation."""
