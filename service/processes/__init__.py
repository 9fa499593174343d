"""The engine in a process of its own, behind one or more front ends."""
