"""What the templates share: their base classes, the cost model and the choice of tiles."""
