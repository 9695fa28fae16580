"""The AMD backend: Composable Kernel, hipcc and hip-python."""
