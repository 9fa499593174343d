"""Moves KV blocks from the worker that computed a prompt to the one that decodes it."""
