"""Drafts tokens for decode steps, which then verify them."""
