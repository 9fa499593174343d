"""The sampling parameters of a request."""
