"""Turns fused groups into a launch plan: layouts, kernels for each size, and the arena."""
