"""Reads the packages of QSRT, a trellis codec for experts: `qsrt_atoms_v1`, Fruit schema."""
