"""The kinds of layer. Each module holds all that one kind needs, from its names to its kernels."""
