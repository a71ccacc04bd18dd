"""What is known about each value, and the inference that finds it out."""
