"""Benchmarks that speak HTTP and import no engine."""
