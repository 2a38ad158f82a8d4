"""Training and ranking with CUDA kernels, through CuPy."""
