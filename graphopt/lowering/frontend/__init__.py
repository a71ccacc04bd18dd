"""Takes a graph into the loop IR, and sets aside the nodes that have no kernel."""
