"""Model families, their shapes, and the one forward pass that they share."""
