"""A request's life from admission to its last token, independent of any wire dialect."""
