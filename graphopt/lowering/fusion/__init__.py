"""Decides what shares a kernel: first along the flow of data, then across it."""
