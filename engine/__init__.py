"""Batching, caching and running a model. Speaks token ids only."""
