"""How a rank's needs pass through each family of operators."""
