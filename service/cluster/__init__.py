"""Prefill workers, decode workers, and the router in front of them."""
