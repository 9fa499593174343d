"""Benchmarks and load tests. They drive a server over HTTP, and never import the engine."""
