"""Model families, their checkpoints, and the one forward pass that they share."""
