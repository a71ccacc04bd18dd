"""What a composite is, the targets, and the parts that several composites share."""
