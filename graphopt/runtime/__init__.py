"""Runs models: launch plans on a GPU or in the interpreter, and graphs in ONNX Runtime."""
