"""Files in, IR out. Nothing here optimizes."""
