"""The passes that work on a whole model."""
