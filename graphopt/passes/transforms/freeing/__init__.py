"""Frees the sizes that an exporter wrote into a graph, when an input's fixed size changes."""
