"""Finds the node, rewrite or kernel that makes two results differ."""
