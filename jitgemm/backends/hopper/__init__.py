"""The NVIDIA Hopper backend: compiles kernel_src/hopper with NVRTC and launches it through cuda-bindings."""
