"""Conversion between opsets."""
