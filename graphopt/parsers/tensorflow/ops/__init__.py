"""Each TensorFlow operator in ONNX's terms, one family a file."""

from graphopt.parsers.tensorflow.ops import (  # noqa: F401  (Importing a family registers it.)
    control,
    convolutions,
    detection,
    elementwise,
    images,
    indexing,
    lists,
    loops,
    network,
    pooling,
    reductions,
    segments,
    shapes,
    signals,
    sources,
)
