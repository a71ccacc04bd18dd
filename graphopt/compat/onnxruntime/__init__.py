"""ONNX Runtime's Python interface, on graphopt's optimizer and kernels."""
