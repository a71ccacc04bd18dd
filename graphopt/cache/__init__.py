"""Keeps optimized graphs and their kernels on disk, so that a second start is quick."""
