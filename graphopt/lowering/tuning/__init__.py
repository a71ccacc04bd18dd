"""Tile sizes and splits, chosen by a roofline model of each kernel on one GPU."""
