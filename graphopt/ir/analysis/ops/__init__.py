"""The inference of plain operators, one family a file."""
