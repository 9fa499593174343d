"""Triton kernels, and the CUDA graphs that replay them."""
