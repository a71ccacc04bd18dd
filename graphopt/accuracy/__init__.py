"""Runs two forms of a model on the same inputs, and compares what comes out."""
