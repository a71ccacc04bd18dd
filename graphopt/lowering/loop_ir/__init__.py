"""The loop IR: a tensor is a shape, and an expression for the element at an index."""
