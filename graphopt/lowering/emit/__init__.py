"""Triton source for a fused loop nest. No text from the model reaches it."""
