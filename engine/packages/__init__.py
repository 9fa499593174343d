"""Reads and writes packages: hash-verified, trellis-coded models (see docs/packages.md)."""
