"""One module for each command. Its `main` puts the outcome into words and into JSON."""
