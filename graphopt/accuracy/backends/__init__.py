"""The ways to run a model in a check."""
