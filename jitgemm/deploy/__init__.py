"""Ahead-of-time compilation: shape sources, required kernels, autotuning and diagnostics."""
