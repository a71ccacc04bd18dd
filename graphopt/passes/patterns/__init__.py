"""What rules match with: arithmetic, attention heads, masks and axes."""
