"""Sealed, trellis-coded models. docs/packages.md specifies their format."""
