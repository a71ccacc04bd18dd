"""The evaluation of nodes whose inputs are all constants."""
