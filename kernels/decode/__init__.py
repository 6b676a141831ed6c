"""Kernels for one token in each of a few rows, where the memory's rate is the limit."""
