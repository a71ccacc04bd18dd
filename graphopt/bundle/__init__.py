"""Bundles: `.gopt` files with a model's weights, and its compiled kernels for several GPUs."""
