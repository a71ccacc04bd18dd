"""Operators -> loop IR -> fusion -> tiling -> Triton source and a launch plan."""
