"""One model across ranks, on torch.distributed. docs/parallel.md describes it."""
