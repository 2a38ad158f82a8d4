"""CUDA sources, compiled at run time by `embedgpu.backends.gpu`."""
