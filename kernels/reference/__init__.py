"""The kernels in plain torch: slow, obvious, and the oracle for the other back ends."""
