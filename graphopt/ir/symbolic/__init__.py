"""Symbolic sizes: integer polynomials over symbols, and the functions of them that shapes need."""
