"""The inputs of a check: made up to suit the graph, or read from files."""
