"""Tensor and expert parallelism, on torch.distributed. docs/parallel.md describes them."""
