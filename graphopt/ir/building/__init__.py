"""Making new nodes, and editing a graph so that it stays valid."""
