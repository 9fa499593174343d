"""Speculative decoding: drafts tokens for decode steps, which then verify them."""
