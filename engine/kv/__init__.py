"""Accounting for the paged KV cache. The tensors belong to the runner."""
