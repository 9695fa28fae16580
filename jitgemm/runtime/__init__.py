"""Loading, self-testing and launching kernels, and the plan cache that makes a repeated call fast."""
