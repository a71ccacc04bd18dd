"""Lazy weights, the protobuf wire format, and saving."""
