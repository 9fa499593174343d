"""Handles a request from admission to its last token, independent of any API dialect."""
