"""Rendering kernel source and running a compiler process with a timeout."""
