"""The TensorFlow reader, which needs no TensorFlow."""
