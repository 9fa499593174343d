"""Finds a checkpoint, checks that it fits, and reads its weights into a decoder."""
