"""Reads quantized safetensors checkpoints: FP8, integers and 4-bit floats.

A matrix's own tensors say which format it has, so ignore lists and mixed precision need no matching
of names. The config supplies what tensors can't show, such as the size of a group.
"""
