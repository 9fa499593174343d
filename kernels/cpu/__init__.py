"""Native CPU kernels, and the tape that replays them."""
